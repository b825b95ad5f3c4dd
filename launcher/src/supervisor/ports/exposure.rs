//! Decides which guest ports are forwarded to the host, and who can reach them there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use slipway_guest::protocol::Listener;

use crate::config::values::Name;
use crate::engine::Forward;
use crate::model::ports::{Exposure, MAX_PORTS, Protocol};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Registry,
    Engine,
    Cluster(Name),
    Listeners,
}

/// The forwards for a listener in the guest. Only wildcard and loopback listeners are forwarded.
pub fn of_listener(Listener { address, is_udp }: Listener) -> Vec<Forward> {
    let port =
        Forward::as_in_the_guest(address, if is_udp { Protocol::Udp } else { Protocol::Tcp });
    match address.ip() {
        // A listener on `::` accepts IPv4 too. The agent dials `::1`, since another program may
        // have 127.0.0.1.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
            let mut twin = Forward::as_in_the_guest(
                (Ipv4Addr::UNSPECIFIED, address.port()).into(),
                port.protocol,
            );
            (twin.in_guest, twin.route.for_the_agent) = (address, port.route.for_the_agent);
            vec![twin, port]
        }
        ip if ip.is_unspecified() || ip.is_loopback() => vec![port],
        _ => Vec::new(),
    }
}

/// Merges all sources. The engine and the registry also appear as listeners, and their explicit
/// forwards take precedence.
pub fn merged(exposure: Exposure, wanted: &BTreeMap<Source, Vec<Forward>>) -> BTreeSet<Forward> {
    let placed = |port: &Forward, is_listener| {
        let exposure = if port.is_slipways { exposure.max(Exposure::Loopback) } else { exposure };
        Some(Forward { on_host: exposure.on_host(port.on_host, is_listener)?, ..*port })
    };
    let key = |port: &Forward| (port.in_guest.port(), port.protocol);
    let asked = wanted.range(..Source::Listeners).flat_map(|(_, ports)| ports);
    let taken: BTreeSet<_> =
        asked.clone().filter(|port| port.route.process.is_none()).map(key).collect();
    let heard = wanted.get(&Source::Listeners).into_iter().flatten();
    let heard =
        heard.filter(|port| !taken.contains(&key(port))).filter_map(|port| placed(port, true));
    // If two listeners map to one host address, the one with the same address family wins.
    let mut by_address = BTreeMap::new();
    for port in heard {
        let first = by_address.entry((port.on_host, port.protocol)).or_insert(port);
        *first = port.min(*first);
    }
    let asked = asked.filter_map(|port| placed(port, false));
    asked.chain(by_address.into_values()).take(MAX_PORTS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ports::{Exposure, Protocol};

    fn forwarded(exposure: Exposure) -> String {
        let heard = ["0.0.0.0:5001", "[::]:80", "127.0.0.1:80", "172.17.0.1:53", "0.0.0.0:81"]
            .map(|address| Listener { address: address.parse().unwrap(), is_udp: false });
        let published = Forward::as_in_the_guest("0.0.0.0:82".parse().unwrap(), Protocol::Tcp);
        let wanted = BTreeMap::from([
            (Source::Registry, vec![crate::engine::registry::published(5001)]),
            (Source::Engine, vec![published]),
            (Source::Listeners, heard.into_iter().flat_map(of_listener).collect()),
        ]);
        let shown = |port: &Forward| match port.on_host == port.route.for_the_agent {
            true => port.on_host.to_string(),
            false => format!("{}>{}", port.on_host, port.route.for_the_agent),
        };
        merged(exposure, &wanted).iter().map(shown).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_what_is_published_is_open_to_the_lan_unless_the_settings_say_otherwise() {
        let local = "127.0.0.1:80 127.0.0.1:81";
        assert_eq!(
            forwarded(Exposure::usual()),
            format!("0.0.0.0:82>127.0.0.1:82 {local} 127.0.0.1:5001 [::1]:80")
        );
        assert_eq!(
            forwarded(Exposure::Loopback),
            format!("{local} 127.0.0.1:82 127.0.0.1:5001 [::1]:80")
        );
        assert_eq!(forwarded(Exposure::None), "127.0.0.1:5001");
        assert!(
            forwarded(Exposure::Open).starts_with("0.0.0.0:80>[::1]:80 0.0.0.0:81>127.0.0.1:81 ")
        );
    }
}

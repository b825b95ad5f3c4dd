//! The egress policy, and its decision for one address.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use smoltcp::wire::IpProtocol;

use super::scope::Scope;
use super::{Destination, Event, Site, Verdict};
use crate::GATEWAY;

/// On these ports many sites share one address, so a name allows traffic only if the proxy can read
/// that name in it.
pub const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum EgressPolicy {
    /// The guest can reach whatever the host can.
    #[default]
    Open,
    Restricted(Box<Restrictions>),
    /// The guest can reach nothing, not even the host or a name server.
    Closed,
}

impl EgressPolicy {
    pub fn restrictions(&self) -> Option<&Restrictions> {
        match self {
            Self::Restricted(restrictions) => Some(restrictions),
            Self::Open | Self::Closed => None,
        }
    }
}

/// By default, the guest reaches every public address and no other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    /// Destinations that the guest can reach regardless of the other fields.
    pub openings: Vec<Opening>,
    /// If set, the only public destinations that the guest can reach. This list allows no private
    /// address.
    pub allowed: Option<Vec<Destination>>,
    /// Mirrors, which count as public even at a private address.
    pub mirrors: Vec<Destination>,
    /// HTTP proxies. Through them, the guest can reach only what it could reach directly.
    pub proxies: Vec<Destination>,
    /// Names for which the egress proxy has secrets.
    pub intercepted: Vec<Destination>,
    /// Public addresses of the host and its LAN, which count as private.
    pub own_networks: Vec<Destination>,
    /// Allowed destinations are reported too, not just refused ones.
    pub is_recorded: bool,
    /// The egress proxy adds credentials to the guest's requests to `proxies`.
    #[serde(default)]
    pub has_proxy_login: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    Host,
    HostPort(u16),
    /// Link-local and cloud metadata addresses, which serve credentials.
    LinkLocal,
    /// Every private address.
    Lan,
    /// One destination, public or private.
    To(Destination),
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Dial,
    /// The fields are those of a [`Connection`](super::Connection).
    Proxy {
        names: Option<Vec<String>>,
        is_proxy: bool,
    },
    Refuse,
}

fn covers(list: &[Destination], host: &Site, port: u16) -> bool {
    list.iter().any(|entry| entry.covers(host, port))
}

impl Restrictions {
    fn opened(&self) -> impl Iterator<Item = &Destination> {
        let named = self.openings.iter().filter_map(|opening| match opening {
            Opening::To(destination) => Some(destination),
            _ => None,
        });
        named.chain(&self.proxies)
    }

    fn scope(&self, address: IpAddr) -> Scope {
        match Scope::of(address) {
            Scope::Public if covers(&self.own_networks, &address.into(), 0) => Scope::Private,
            other => other,
        }
    }

    /// Why the guest may not reach `host`, which is a name or an address of that scope.
    fn refusal(&self, scope: Scope, host: &Site, port: u16) -> Option<Verdict> {
        let has = |opening: Opening| self.openings.contains(&opening);
        let is_opened = self.opened().any(|entry| entry.covers(host, port));
        let is_listed = self.allowed.as_ref().is_none_or(|list| covers(list, host, port));
        let (is_allowed, verdict) = match scope {
            Scope::Host => (has(Opening::Host) || has(Opening::HostPort(port)), Verdict::Host),
            Scope::LinkLocal => (has(Opening::LinkLocal), Verdict::LinkLocal),
            Scope::Private if has(Opening::Lan) => return None,
            Scope::Private if !covers(&self.mirrors, host, port) => (is_opened, Verdict::Private),
            Scope::Private | Scope::Public => (is_opened || is_listed, Verdict::NotListed),
            Scope::Nowhere => (false, Verdict::Private),
        };
        (!is_allowed).then_some(verdict)
    }

    /// Why the guest may not reach `host` through an HTTP proxy, which resolves names itself.
    pub fn refusal_by_proxy(&self, host: &Site, port: u16) -> Option<Verdict> {
        let scope = match host {
            Site::Network(address) => self.scope(address.addr()),
            _ => Scope::Public,
        };
        self.refusal(scope, host, port)
    }

    pub(super) fn may_look_up(&self, name: &str) -> bool {
        let name = Site::Name(name.into());
        let Some(allowed) = &self.allowed else { return true };
        allowed.iter().chain(self.opened()).any(|entry| entry.site.covers(&name))
    }

    /// `names` are those that the guest has resolved to the address, the latest first.
    pub(super) fn decide(
        &self,
        protocol: IpProtocol,
        dialled: SocketAddr,
        names: &[String],
    ) -> (Decision, Vec<Event>) {
        let (scope, port) = (self.scope(dialled.ip()), dialled.port());
        // The host has several addresses, and a rule about one holds for all.
        let address = Site::from(if scope == Scope::Host { GATEWAY.into() } else { dialled.ip() });
        let sites: Vec<Site> = names.iter().cloned().map(Site::Name).collect();
        let is_in = |list| sites.iter().chain([&address]).any(|site| covers(list, site, port));
        let event = |site: &Site, verdict| Event {
            destination: Destination::at(site.clone(), port),
            verdict,
        };
        let is_allowed =
            |name: &String| self.refusal(scope, &Site::Name(name.clone()), port).is_none();
        let by_name: Option<Vec<String>> = (self.refusal(scope, &address, port))
            .map(|_| names.iter().filter(|name| is_allowed(name)).cloned().collect());
        if by_name.as_ref().is_some_and(Vec::is_empty) {
            let site = sites.first().unwrap_or(&address);
            let refusal = self.refusal(scope, site, port).map(|verdict| event(site, verdict));
            return (Decision::Refuse, refusal.into_iter().collect());
        }

        let is_proxy = is_in(&self.proxies);
        let reads_requests = self.allowed.is_some()
            || !self.intercepted.is_empty()
            || self.is_recorded
            || self.has_proxy_login;
        let is_read =
            if is_proxy { reads_requests } else { by_name.is_some() || is_in(&self.intercepted) };
        let is_public = scope == Scope::Public || is_in(&self.mirrors);
        let used = match &by_name {
            _ if !self.is_recorded || is_proxy || !is_public => Vec::new(),
            Some(names) => names.iter().cloned().map(Site::Name).collect(),
            None if sites.is_empty() => vec![address.clone()],
            None => sites.clone(),
        };
        let decision = match protocol {
            IpProtocol::Tcp if is_read => Decision::Proxy { names: by_name, is_proxy },
            // The egress proxy cannot read QUIC's server name. Clients fall back to TCP.
            IpProtocol::Udp if is_read && WEB_PORTS.contains(&port) => Decision::Refuse,
            _ => Decision::Dial,
        };
        (decision, used.iter().map(|site| event(site, Verdict::Used)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(entries: &str) -> Vec<Destination> {
        entries.split_whitespace().map(|entry| entry.parse().unwrap()).collect()
    }

    /// `dialled` is a protocol, an address with its port, and the names of that address.
    fn decided(restrictions: &Restrictions, dialled: &str) -> String {
        let words: Vec<String> = dialled.split(' ').map(String::from).collect();
        let protocol = match words[0].as_str() {
            "tcp" => IpProtocol::Tcp,
            "udp" => IpProtocol::Udp,
            _ => IpProtocol::Icmp,
        };
        let (decision, events) =
            restrictions.decide(protocol, words[1].parse().unwrap(), &words[2..]);
        let decision = match decision {
            Decision::Proxy { is_proxy: true, .. } => "Proxy to a proxy".into(),
            Decision::Proxy { names: Some(names), .. } => format!("Proxy for {}", names.join(" ")),
            Decision::Proxy { .. } => "Proxy".into(),
            other => format!("{other:?}"),
        };
        let events =
            events.iter().map(|event| format!(", {:?} {}", event.verdict, event.destination));
        decision + &events.collect::<String>()
    }

    fn check(restrictions: Restrictions, cases: &[(&str, &str)]) {
        for (dialled, expected) in cases {
            assert_eq!(decided(&restrictions, dialled), *expected, "{dialled}");
        }
    }

    #[test]
    fn a_restricted_policy_opens_only_what_is_named() {
        for dialled in [
            "192.168.211.1:5432 192.168.211.1:22 169.254.7.7:80 10.0.0.1:80 203.0.113.1:80",
            "[fd53:4c50:0:1::1]:5432 [fd53:4c50:0:1::1]:22 [fd00:ec2::7]:80 [fd00::7]:80 [2001:db8::1]:80",
            "192.168.211.127:5432 192.168.211.127:22 [64:ff9b::169.254.7.7]:80 [2001:db8:1::1]:80 [64:ff9b::203.0.113.1]:80",
        ] {
            let reached = |opening: Option<Opening>| -> String {
                let restrictions = Restrictions {
                    openings: opening.into_iter().collect(),
                    own_networks: list("2001:db8:1::/64"),
                    ..Restrictions::default()
                };
                let all = dialled.split(' ');
                all.map(|address| decided(&restrictions, &format!("tcp {address}")).remove(0))
                    .collect()
            };
            assert_eq!(reached(None), "RRRRD");
            assert_eq!(reached(Some(Opening::HostPort(5432))), "DRRRD");
            assert_eq!(reached(Some(Opening::Host)), "DDRRD");
            assert_eq!(reached(Some(Opening::LinkLocal)), "RRDRD");
            assert_eq!(reached(Some(Opening::Lan)), "RRRDD");
            assert_eq!(reached(Some(Opening::To("*".parse().unwrap()))), "RRRDD");
        }
    }

    #[test]
    fn a_name_opens_no_other_site_port_or_private_address() {
        let restrictions = Restrictions {
            allowed: Some(list("a.test *.b.test:443 203.0.113.0/24 0.0.0.0/0:7")),
            ..Restrictions::default()
        };
        assert_eq!(["a.test", "c.b.test"].map(|name| restrictions.may_look_up(name)), [true; 2]);
        assert_eq!(["c.a.test", "b.test"].map(|name| restrictions.may_look_up(name)), [false; 2]);
        check(
            restrictions,
            &[
                ("tcp 192.0.2.1:443 other.test c.b.test a.test", "Proxy for c.b.test a.test"),
                ("tcp 192.0.2.1:22 c.b.test", "Refuse, NotListed c.b.test:22"),
                ("tcp 192.0.2.1:443", "Refuse, NotListed 192.0.2.1:443"),
                ("tcp 203.0.113.9:443 a.test", "Dial"),
                ("udp 192.0.2.1:123 a.test", "Dial"),
                ("udp 192.0.2.1:443 a.test", "Refuse"),
                ("ping 192.0.2.1:0 a.test", "Dial"),
                ("ping 192.0.2.1:0 c.b.test", "Refuse, NotListed c.b.test"),
                ("tcp 10.0.0.1:443 a.test", "Refuse, Private a.test:443"),
                ("tcp 10.0.0.1:7", "Refuse, Private 10.0.0.1:7"),
                ("tcp 169.254.7.7:80 a.test", "Refuse, LinkLocal a.test:80"),
                ("tcp 192.168.211.1:80 a.test", "Refuse, Host a.test:80"),
            ],
        );
    }

    #[test]
    fn a_mirror_or_a_proxy_may_be_private_but_is_no_way_round_the_list() {
        let restrictions = Restrictions {
            openings: vec![Opening::HostPort(3128)],
            mirrors: list("mirror.test:443"),
            proxies: list("proxy.test:3128 192.168.211.1:3128"),
            ..Restrictions::default()
        };
        let cases = [
            "tcp 10.0.0.1:443 mirror.test",
            "tcp 10.0.0.1:22 mirror.test",
            "tcp 10.0.0.1:3128 proxy.test",
            "tcp 192.168.211.127:3128",
        ];
        let refusal = "Refuse, Private mirror.test:22";
        assert_eq!(
            cases.map(|dialled| decided(&restrictions, dialled)),
            ["Proxy for mirror.test", refusal, "Dial", "Dial"]
        );
        let listing = Restrictions { allowed: Some(list("a.test")), ..restrictions };
        assert_eq!(
            cases.map(|dialled| decided(&listing, dialled)),
            ["Refuse, NotListed mirror.test:443", refusal, "Proxy to a proxy", "Proxy to a proxy"]
        );
        let by_proxy = |host| listing.refusal_by_proxy(&Site::of_host(host).unwrap(), 443);
        assert_eq!(
            ["a.test", "b.test", "10.0.0.1"].map(by_proxy),
            [None, Some(Verdict::NotListed), Some(Verdict::Private)]
        );
    }

    #[test]
    fn the_hosts_of_secrets_are_read_and_a_recording_names_what_is_used() {
        check(
            Restrictions {
                intercepted: list("a.test:443"),
                is_recorded: true,
                ..Default::default()
            },
            &[
                ("tcp 192.0.2.1:443 a.test", "Proxy, Used a.test:443"),
                ("tcp 192.0.2.1:22 a.test", "Dial, Used a.test:22"),
                ("udp 192.0.2.1:123", "Dial, Used 192.0.2.1:123"),
            ],
        );
    }
}

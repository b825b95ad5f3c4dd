//! The guest's own firewall rules, beside those of the engine.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use slipway_guest::boot::{ADDRESS_FOR_NODES, BootConfig};
use slipway_guest::protocol::RangeRoute;

use crate::tool;

/// Docker creates this chain, and leaves its rules alone.
const DOCKERS_CHAIN: &str = "DOCKER-USER";
/// This chain sends the packets of some bridges on to `RANGES_CHAIN`.
const BRIDGES_CHAIN: &str = "SLIPWAY-BRIDGES";
const RANGES_CHAIN: &str = "SLIPWAY-RANGES";
/// Marks each connection that `RANGES_CHAIN` has translated.
const RANGE_MARK: &str = "0x1000000/0x1000000";

/// The routes that are in place. Locked while any rule is changed.
static RANGES: Mutex<Vec<RangeRoute>> = Mutex::new(Vec::new());

struct Rule {
    table: &'static str,
    chain: &'static str,
    /// The rule as `iptables-save` prints it.
    text: String,
    /// The rule must come before those of the engine and of the user.
    is_first: bool,
}

fn rule(table: &'static str, chain: &'static str, text: String) -> Rule {
    Rule { table, chain, text, is_first: false }
}

fn first(table: &'static str, chain: &'static str, text: String) -> Rule {
    Rule { table, chain, text, is_first: true }
}

fn rules_for_the_host(host_loopback: Ipv4Addr) -> [Rule; 6] {
    let local = format!("-s {host_loopback}/32 -i eth0");
    [
        // Docker would drop a packet for the loopback, or for a container's own address.
        first("raw", "PREROUTING", "-i eth0 -j ACCEPT".into()),
        // As on Linux, a container sees a client of the loopback as its network's gateway.
        rule("nat", "POSTROUTING", format!("-s {host_loopback}/32 -j MASQUERADE")),
        rule("nat", "INPUT", format!("{local} -j SNAT --to-source 127.0.0.1")),
        // Docker has no rules for the port ranges that the host forwards.
        rule(
            "filter",
            DOCKERS_CHAIN,
            "-i eth0 -m conntrack ! --ctstate DNAT --ctdir ORIGINAL -j ACCEPT".into(),
        ),
        // A user's rules for eth0 are not meant for clients of the loopback.
        first("filter", DOCKERS_CHAIN, format!("{local} -j ACCEPT")),
        first("filter", "INPUT", format!("{local} -j ACCEPT")),
    ]
}

fn rules_for_ranges() -> [Rule; 4] {
    let jump = |chain: &str| format!("-m addrtype --dst-type LOCAL -j {chain}");
    let marked = format!("-m connmark --mark {RANGE_MARK}");
    [
        rule("nat", "PREROUTING", jump(BRIDGES_CHAIN)),
        rule("nat", "OUTPUT", jump(RANGES_CHAIN)),
        // As with Docker's userland proxy, a connection from another container appears to come from
        // the network's gateway.
        rule(
            "nat",
            "POSTROUTING",
            format!("{marked} -m addrtype ! --src-type LOCAL -j MASQUERADE"),
        ),
        rule("filter", DOCKERS_CHAIN, format!("{marked} -j ACCEPT")),
    ]
}

/// The input for `iptables-restore` that replaces the two chains, and adds the rules that use them.
fn script_for_ranges(routes: &[RangeRoute], saved: &str) -> String {
    let mut script = format!("*nat\n:{BRIDGES_CHAIN} - [0:0]\n:{RANGES_CHAIN} - [0:0]\n");
    // Docker has such a rule for each bridge that may reach its userland proxies. An internal
    // network has none.
    let bridges = saved
        .lines()
        .filter_map(|line| line.strip_prefix("-A DOCKER -i ")?.strip_suffix(" -j RETURN"));
    for bridge in bridges {
        script += &format!("-A {BRIDGES_CHAIN} -i {bridge} -j {RANGES_CHAIN}\n");
    }
    // Loopback addresses lead to the host's ports, and Slipway's servers listen on the address for
    // nodes.
    for spared in ["-d 127.0.0.0/8", &format!("-d {ADDRESS_FOR_NODES}")] {
        script += &format!("-A {RANGES_CHAIN} {spared} -j RETURN\n");
    }
    for RangeRoute { is_udp, first_port, last_port, target } in routes {
        let protocol = if *is_udp { "udp" } else { "tcp" };
        let matches = format!("-A {RANGES_CHAIN} -p {protocol} --dport {first_port}:{last_port}");
        let last_target = target.port().saturating_add(last_port.saturating_sub(*first_port));
        script += &format!("{matches} -j CONNMARK --set-xmark {RANGE_MARK}\n");
        script +=
            &format!("{matches} -j DNAT --to-destination {target}-{last_target}/{first_port}\n");
    }
    script + "COMMIT\n" + &corrections(saved, rules_for_ranges())
}

/// The input for `iptables-restore` that puts each rule in place, given what `iptables-save` has
/// printed.
fn corrections(saved: &str, rules: impl IntoIterator<Item = Rule>) -> String {
    let mut script = String::new();
    for Rule { table, chain, text, is_first } in rules {
        let of_table = saved.split('*').find(|section| section.starts_with(&format!("{table}\n")));
        let of_table = of_table.unwrap_or_default();
        let start = format!("-A {chain} ");
        let mut present = of_table.lines().filter_map(|line| line.strip_prefix(&start));
        let changes = match present.position(|rule| rule == text) {
            None if chain == DOCKERS_CHAIN && !of_table.contains(&format!(":{chain} ")) => continue,
            None => format!("-I {chain} {text}"),
            Some(1..) if is_first => format!("-D {chain} {text}\n-I {chain} {text}"),
            Some(_) => continue,
        };
        script += &format!("*{table}\n{changes}\nCOMMIT\n");
    }
    script
}

fn restore(script: &str) -> Result<()> {
    if !script.is_empty() {
        tool::feed(&["iptables-restore", "--noflush", "--wait"], script)?;
    }
    Ok(())
}

/// Accepts the host's clients on eth0. Only the host's network stack sends to that device, and it
/// opens a connection only for a forwarded port.
pub fn admit_clients(host_loopback: Ipv4Addr) -> Result<()> {
    let routes = RANGES.lock().unwrap_or_else(PoisonError::into_inner);
    fs::write("/proc/sys/net/ipv4/conf/eth0/route_localnet", "1")
        .context("cannot route the loopback")?;
    let saved = tool::run(&["iptables-save"])?;
    let mut script = corrections(&saved, rules_for_the_host(host_loopback));
    if !routes.is_empty() {
        script += &script_for_ranges(&routes, &saved);
    }
    restore(&script)
}

/// Lets containers reach, at their gateway's address, the port ranges that the engine does not
/// know.
pub fn route_ranges(routes: Vec<RangeRoute>) -> Result<()> {
    let mut in_place = RANGES.lock().unwrap_or_else(PoisonError::into_inner);
    restore(&script_for_ranges(&routes, &tool::run(&["iptables-save"])?))?;
    *in_place = routes;
    Ok(())
}

/// Whether a reply to `client` would be routed to the host. A container network may overlap the
/// client's address.
pub fn leads_to_the_host(client: IpAddr, boot: &BootConfig) -> bool {
    let network = &boot.networks[usize::from(client.is_ipv6())];
    let source = || {
        let any: IpAddr = if client.is_ipv6() { [0_u16; 8].into() } else { [0_u8; 4].into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((client, 9))?;
        socket.local_addr()
    };
    !network.subnet().contains(&client)
        && source().is_ok_and(|source| source.ip() == network.address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_translated_only_for_bridges_that_docker_would_serve() {
        let target = "10.0.0.2:80".parse().unwrap();
        let route = RangeRoute { is_udp: true, first_port: 7000, last_port: 7015, target };
        let saved =
            "*nat\n-A DOCKER -i open -j RETURN\n*filter\n-A DOCKER-FORWARD -i inner -j DROP\n";
        let script = script_for_ranges(&[route], saved);
        let translation = "-p udp --dport 7000:7015 -j DNAT --to-destination 10.0.0.2:80-95/7000";
        assert!(script.contains(translation), "{script}");
        assert!(script.contains("-i open ") && !script.contains("inner"), "{script}");
    }

    #[test]
    fn a_rule_is_added_to_a_chain_that_exists_and_moved_before_the_users() {
        let corrections =
            |saved: &str| corrections(saved, rules_for_the_host(Ipv4Addr::new(192, 0, 2, 1)));
        let added = |saved: &str| corrections(saved).matches("-I ").count();
        assert_eq!([added(""), added("*filter\n:DOCKER-USER - [0:0]\n")], [4, 6]);
        let ours = "-A PREROUTING -i eth0 -j ACCEPT";
        assert!(!corrections(&format!("*raw\n{ours}\n-A PREROUTING -j DROP\n")).contains("*raw"));
        assert!(
            corrections(&format!("*raw\n-A PREROUTING -j DROP\n{ours}\n"))
                .contains("-D PREROUTING")
        );
    }
}

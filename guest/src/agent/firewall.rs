//! Lets the host's clients in by the network device. Only the host's network stack sends on that, and it
//! opens a connection only for a forwarded port.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use slipway_guest::boot::BootConfig;

use crate::tool;

/// Docker makes it, and leaves its rules alone.
const DOCKERS_CHAIN: &str = "DOCKER-USER";

struct Rule {
    table: &'static str,
    chain: &'static str,
    /// As `iptables-save` prints it.
    text: String,
    /// It must come before the rules of the engine and of the user.
    is_first: bool,
}

fn rules(host_loopback: Ipv4Addr) -> [Rule; 6] {
    let rule = |table, chain, text: String| Rule { table, chain, text, is_first: false };
    let first = |table, chain, text: String| Rule { table, chain, text, is_first: true };
    let local = format!("-s {host_loopback}/32 -i eth0");
    [
        // Docker would drop a packet for the loopback, or for a container's own address.
        first("raw", "PREROUTING", "-i eth0 -j ACCEPT".into()),
        // As on Linux, a container sees a client of the loopback as its network's gateway.
        rule("nat", "POSTROUTING", format!("-s {host_loopback}/32 -j MASQUERADE")),
        rule("nat", "INPUT", format!("{local} -j SNAT --to-source 127.0.0.1")),
        // Docker has no rules for the ranges of ports that the host forwards.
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

/// The input for `iptables-restore` that puts each rule in place, given what `iptables-save` has printed.
fn corrections(saved: &str, host_loopback: Ipv4Addr) -> String {
    let mut script = String::new();
    for Rule { table, chain, text, is_first } in rules(host_loopback) {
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

/// It changes nothing if the rules are in place.
pub fn admit_clients(host_loopback: Ipv4Addr) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    fs::write("/proc/sys/net/ipv4/conf/eth0/route_localnet", "1")
        .context("cannot route the loopback")?;
    let script = corrections(&tool::run(&["iptables-save"])?, host_loopback);
    if !script.is_empty() {
        tool::feed(&["iptables-restore", "--noflush", "--wait"], &script)?;
    }
    Ok(())
}

/// Whether an answer to `client` would reach the host. A container's network may have its address.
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
    fn a_rule_is_added_to_a_chain_that_exists_and_moved_before_the_users() {
        let corrections = |saved: &str| corrections(saved, Ipv4Addr::new(192, 0, 2, 1));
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

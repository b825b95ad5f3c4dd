//! Lets the host's clients in by the network device. Only the host's network stack sends on that, and it
//! opens a connection only for a forwarded port.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use slipway_guest::boot::BootConfig;

use crate::tool;

/// Each rule's table, chain, and the rest as `iptables-save` prints it.
fn rules(host_loopback: Ipv4Addr) -> [(&'static str, &'static str, String); 4] {
    let from_the_loopback = format!("-s {host_loopback}/32");
    [
        // Docker would drop a packet for the loopback, or for a container's own address.
        ("raw", "PREROUTING", "-i eth0 -j ACCEPT".into()),
        // As on Linux, a container sees a client of the loopback as its network's gateway.
        ("nat", "POSTROUTING", format!("{from_the_loopback} -j MASQUERADE")),
        ("nat", "INPUT", format!("{from_the_loopback} -j SNAT --to-source 127.0.0.1")),
        // Docker has no rules for the ranges of ports that the host forwards.
        (
            "filter",
            "DOCKER-USER",
            "-i eth0 -m conntrack ! --ctstate DNAT --ctdir ORIGINAL -j ACCEPT".into(),
        ),
    ]
}

/// The input for `iptables-restore` that adds the rules which `saved` lacks.
fn missing_rules(saved: &str, host_loopback: Ipv4Addr) -> String {
    let mut script = String::new();
    for (table, chain, rule) in rules(host_loopback) {
        let has_chain = table != "filter" || saved.contains(&format!(":{chain} "));
        if has_chain && !saved.contains(&format!("-A {chain} {rule}\n")) {
            script += &format!("*{table}\n-I {chain} {rule}\nCOMMIT\n");
        }
    }
    script
}

/// It changes nothing if the rules are there.
pub fn admit_clients(host_loopback: Ipv4Addr) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    fs::write("/proc/sys/net/ipv4/conf/eth0/route_localnet", "1")
        .context("cannot route the loopback")?;
    let script = missing_rules(&tool::run(&["iptables-save"])?, host_loopback);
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
    fn only_a_missing_rule_is_added_and_only_to_a_chain_that_exists() {
        let missing_rules = |saved: &str| missing_rules(saved, Ipv4Addr::new(192, 0, 2, 1));
        assert_eq!(missing_rules("").matches("-I ").count(), 3);
        let with_docker = missing_rules(":DOCKER-USER - [0:0]\n");
        assert_eq!(with_docker.matches("-I ").count(), 4);
        assert_eq!(
            missing_rules(&format!(":DOCKER-USER - [0:0]\n{}", with_docker.replace("-I ", "-A "))),
            ""
        );
    }
}

//! Tells the host of the sockets that listen in the guest's own network.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use slipway_guest::protocol::{self, Listener, Reply};
use socket2::Socket;

use crate::socket_events::SocketEvents;

/// The event of a close comes just before it, so the list is read again after these milliseconds.
const SECOND_LOOKS: [u16; 3] = [2000, 200, 10];
const LISTENING: &str = "0A";
const UNCONNECTED: &str = "07";

/// A line of `/proc/net/tcp` or its like, if the socket is in `state`.
fn address_in(line: &str, state: &str) -> Option<SocketAddr> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    (fields.nth(1)? == state).then_some(())?;
    let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

fn list() -> Result<Vec<Listener>> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let range: Vec<u16> = range.split_whitespace().flat_map(str::parse).collect();
    // A UDP client looks like a server, but for its port.
    let is_a_clients = |port| matches!(range[..], [low, high] if (low..=high).contains(&port));
    let mut found = BTreeSet::new();
    for family in ["", "6"] {
        let lines = |protocol: &str| {
            let table = File::open(format!("/proc/net/{protocol}{family}"));
            table.map(|table| BufReader::new(table).lines().map_while(Result::ok).skip(1))
        };
        // Listeners come first, and the connections after them may be many.
        let tcp = lines("tcp")?.map_while(|line| address_in(&line, LISTENING));
        found.extend(tcp.map(|address| Listener { address, is_udp: false }));
        let udp = lines("udp")?.filter_map(|line| address_in(&line, UNCONNECTED));
        let udp = udp.filter(|address| !is_a_clients(address.port()));
        found.extend(udp.map(|address| Listener { address, is_udp: true }));
    }
    Ok(found.into_iter().collect())
}

/// Returns when the host has gone.
pub fn follow(host: &Socket) -> Result<()> {
    let events = SocketEvents::subscribe().context("cannot follow the guest's sockets")?;
    let mut told = None;
    let mut looks = Vec::new();
    loop {
        events.clear();
        let now = list()?;
        if told.as_ref() != Some(&now) {
            protocol::write(host, &Reply::Listeners(told.insert(now).clone()))?;
        }
        let mut sources =
            [host.as_fd(), events.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::from(looks.pop()))?;
        match sources.map(|source| source.any() == Some(true)) {
            [true, _] => return Ok(()),
            [_, true] => looks = SECOND_LOOKS.to_vec(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_lines_give_addresses() {
        let read = |address: &str, state: &str| {
            let line = format!("   0: {address} 00000000:0000 {state} 00000000:00000000");
            address_in(&line, LISTENING).map(|address| address.to_string())
        };
        assert_eq!(read("0100007F:1F90", "0A").unwrap(), "127.0.0.1:8080");
        assert_eq!(read("00000000000000000000000001000000:0035", "0A").unwrap(), "[::1]:53");
        assert_eq!(read("0000000000000000FFFF00000100007F:0035", "0A").unwrap(), "127.0.0.1:53");
        assert_eq!(read("0100007F:1F90", "01"), None);
    }
}

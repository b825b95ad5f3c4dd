//! Reports to the host the listening sockets of the guest's network namespace, or of a container's.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::FromBufReadSI;
use procfs::net::{TcpNetEntries, TcpState};
use slipway_guest::protocol::{self, Listener, Network, Reply};
use socket2::Socket;

use crate::relay;
use crate::socket_events::SocketEvents;

/// A close event fires just before the socket closes, so the list is read again after these delays
/// in milliseconds.
const SECOND_LOOKS: [u16; 3] = [2000, 200, 10];
/// UDP's tables have the columns and the states of TCP's.
const UNCONNECTED: TcpState = TcpState::Close;

/// Parses a line of `/proc/net/tcp` or a similar table, if the socket is in `state`. Each line is
/// parsed as a separate table, so that the reader can stop early.
fn address_in(line: &str, state: TcpState) -> Option<SocketAddr> {
    let table = format!("heading\n{line}");
    let table = TcpNetEntries::from_buf_read(table.as_bytes(), procfs::current_system_info());
    let address = table.ok()?.0.pop().filter(|socket| socket.state == state)?.local_address;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

fn list() -> Result<Vec<Listener>> {
    let mut found = BTreeSet::new();
    for family in ["", "6"] {
        let lines = |protocol: &str| {
            let table = File::open(format!("/proc/thread-self/net/{protocol}{family}"));
            table.map(|table| BufReader::new(table).lines().map_while(Result::ok).skip(1))
        };
        // Listeners come first, and the connections after them may be many.
        let tcp = lines("tcp")?.map_while(|line| address_in(&line, TcpState::Listen));
        found.extend(tcp.map(|address| Listener { address, is_udp: false }));
        let udp = lines("udp")?.filter_map(|line| address_in(&line, UNCONNECTED));
        found.extend(udp.map(|address| Listener { address, is_udp: true }));
    }
    Ok(found.into_iter().collect())
}

/// The calling thread stays in the network namespace of `pid`.
pub fn network_of(pid: u32) -> Result<Network> {
    relay::enter_network_of(pid)?;
    let ip = |interface: InterfaceAddress| {
        let address = interface.address?;
        let ipv6 = address.as_sockaddr_in6().map(|address| address.ip());
        let ipv6 = ipv6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from);
        ipv6.or(address.as_sockaddr_in().map(|address| address.ip().into()))
    };
    let tcp = list()?.into_iter().filter(|listener| !listener.is_udp);
    Ok(Network {
        addresses: getifaddrs()?.filter_map(ip).filter(|address| !address.is_loopback()).collect(),
        listeners: tcp.map(|listener| listener.address).collect(),
    })
}

/// Returns when the host disconnects.
pub fn follow(host: &Socket) -> Result<()> {
    let events = SocketEvents::subscribe().context("cannot follow the guest's sockets")?;
    let mut told = None;
    let mut looks = Vec::new();
    loop {
        events.clear();
        let now = list()?;
        if told.as_ref() != Some(&now) {
            protocol::write(host, &Reply::Listeners(now.clone()))?;
            told = Some(now);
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
            let line = format!("   0: {address} 00000000:0000 {state} 0:0 00:0 0 0 0 1");
            address_in(&line, TcpState::Listen).map(|address| address.to_string())
        };
        assert_eq!(read("0100007F:1F90", "0A").unwrap(), "127.0.0.1:8080");
        assert_eq!(read("00000000000000000000000001000000:0035", "0A").unwrap(), "[::1]:53");
        assert_eq!(read("0000000000000000FFFF00000100007F:0035", "0A").unwrap(), "127.0.0.1:53");
        assert_eq!(read("0100007F:1F90", "01"), None);
    }
}

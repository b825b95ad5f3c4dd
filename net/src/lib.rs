//! A user-mode network for one guest: no root, and no TAP device.
//!
//! The guest's Ethernet frames end here. Its TCP, UDP and ping go on through ordinary host
//! sockets, and its DNS queries are answered by the host's resolver. The stack has no thread of its
//! own: the owner feeds it frames, calls [`Stack::poll`], and takes the frames that result.

pub mod cable;
mod datagram;
mod dns;
mod fragments;
mod link;
mod stack;
mod tcp;

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use link::Frame;
pub use stack::Stack;

/// The guest's router and name server. Its other ports are those of the host's loopback.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 2);
pub const PREFIX_LENGTH: u8 = 24;
pub const GUEST_MAC: [u8; 6] = [0x02, 0x53, 0x4c, 0x50, 0x00, 0x02];
/// No frame in either direction is longer.
pub const MAX_FRAME_BYTES: usize = 14 + 65_535;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// Asked in place of the host's resolver, if there are any.
    pub name_servers: Vec<SocketAddr>,
    /// The guest then reaches nothing, not even the host or a name server.
    #[serde(default)]
    pub is_offline: bool,
}

/// The host's address for one that the guest has dialled, unless the guest may not go there.
fn host_address(dialled: Ipv4Addr) -> Option<Ipv4Addr> {
    let is_on_the_link =
        dialled.to_bits() >> (32 - PREFIX_LENGTH) == GATEWAY.to_bits() >> (32 - PREFIX_LENGTH);
    let is_not_one_remote_host = dialled.is_loopback()
        || dialled.is_multicast()
        || dialled.is_broadcast()
        || dialled.octets()[0] == 0;
    if dialled == GATEWAY {
        Some(Ipv4Addr::LOCALHOST)
    } else {
        (!is_on_the_link && !is_not_one_remote_host).then_some(dialled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_loopback_is_reached_only_as_the_gateway() {
        assert_eq!(host_address(GATEWAY), Some(Ipv4Addr::LOCALHOST));
        for refused in
            ["127.0.0.1", "127.9.9.9", "0.0.0.0", "224.0.0.1", "255.255.255.255", "192.168.211.7"]
        {
            assert_eq!(host_address(refused.parse().unwrap()), None, "{refused}");
        }
        let elsewhere = Ipv4Addr::new(203, 0, 113, 1);
        assert_eq!(host_address(elsewhere), Some(elsewhere));
    }
}

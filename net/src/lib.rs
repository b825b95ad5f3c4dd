//! A user-mode network for one guest: no root, and no TAP device.
//!
//! The guest's Ethernet frames end here. Its TCP, UDP and ping go on through ordinary host
//! sockets, and its DNS queries are answered by the host's resolver. The stack has no thread of its
//! own: the owner feeds it frames, calls [`Stack::poll`], and takes the frames that result.

// The print macros panic when the log's disk is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod buffers;
pub mod cable;
mod datagram;
mod descriptors;
mod dns;
mod egress;
mod fragments;
mod icmp;
mod inbound;
mod link;
mod name_proxy;
mod neighbours;
mod packet;
mod stack;
mod tcp;
mod watcher;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use buffers::enlarge_buffers;
pub use descriptors::DescriptorReserve;
pub use egress::{
    Connection, Destination, EgressPolicy, Event, MAX_EVENTS, Opening, ProxyMessage, Restrictions,
    Site, Verdict, WEB_PORTS,
};
pub use inbound::{DialRequest, UDP_SOURCE_PORTS, listen_for_dials};
pub use link::Frame;
pub use name_proxy::GuestConnection;
pub use stack::Stack;
pub use tcp::{InboundConnection, KEEP_ALIVE, hand_over};

/// The guest's router, whose ports are those of the host's loopback.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 2);
/// The name server has an address separate from the gateway's, because kind, minikube and k3d
/// redirect port 53 of `host.docker.internal` to Docker's resolver, which would then be its own
/// upstream.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 53);
/// A second address for the host's loopback. It lets the guest recognise connections that were
/// dialled to the guest's own loopback. It is also the source address of clients on the host's
/// loopback.
pub const HOST_LOOPBACK: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 127);
/// The address that names in [`DOMAIN`] resolve to. It reaches the names proxy on the host.
pub const NAME_PROXY: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 80);
pub const DOMAIN: &str = "slipway.localhost";
pub const PREFIX_LENGTH: u8 = 24;
/// Unique local addresses, so that programs prefer IPv4 for a name that has both.
pub const GATEWAY_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd53, 0x4c50, 0, 1, 0, 0, 0, 1);
pub const GUEST_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd53, 0x4c50, 0, 1, 0, 0, 0, 2);
pub const IPV6_PREFIX_LENGTH: u8 = 64;
pub const GUEST_MAC: [u8; 6] = [0x02, 0x53, 0x4c, 0x50, 0x00, 0x02];
/// No frame in either direction is longer.
pub const MAX_FRAME_BYTES: usize = 14 + 65_535;
const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// Upstream name servers. If there are any, they replace the host's resolver.
    pub name_servers: Vec<SocketAddr>,
    /// Maps lower-case names to an address, or to another name as an alias.
    pub hosts: BTreeMap<String, String>,
    pub egress: EgressPolicy,
    /// The Unix socket that gets each [`ProxyMessage`]. Without it, connections that are allowed
    /// only by name are refused.
    pub egress_proxy: Option<PathBuf>,
    /// The names proxy's port on the host's loopback.
    pub name_proxy_port: Option<u16>,
    /// For each loopback port that the names proxy holds, the Unix socket that takes the guest's
    /// clients. Each stream begins with a [`GuestConnection`].
    #[serde(default)]
    pub name_proxy_sockets: BTreeMap<u16, PathBuf>,
    /// Where the owner of the stack is to [listen](listen_for_dials) for the host's clients.
    pub inbound_socket: Option<PathBuf>,
}

/// The part of the lower-case `name` before [`DOMAIN`]. It is empty for the domain itself.
pub fn within_domain(name: &str) -> Option<&str> {
    let rest = name.strip_suffix(DOMAIN)?;
    rest.strip_suffix('.').or(rest.is_empty().then_some(rest))
}

/// Whether the stack itself answers ARP, ping and DNS at `address`. Saved guests and stored
/// containers may have the gateway for their name server.
fn is_stack_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(ip) => [GATEWAY, NAME_SERVER, HOST_LOOPBACK, NAME_PROXY].contains(&ip),
        IpAddr::V6(ip) => ip == GATEWAY_IPV6,
    }
}

//! Ranges of ports that Slipway forwards to a container by itself. The engine only keeps them, in an
//! annotation, which unlike a label cannot come from an image.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::ports::{MAX_PORTS, Protocol};

/// Stored containers depend on this name, and on the JSON form of the list that it has.
pub const ANNOTATION: &str = "dev.slipway.port-ranges.v1";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortRange {
    /// Not set for all addresses.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
    pub count: u16,
    pub protocol: Protocol,
}

impl PortRange {
    /// Those of a container's `HostConfig`.
    pub fn all_in(host_config: &Value) -> Vec<Self> {
        let text = host_config["Annotations"][ANNOTATION].as_str().unwrap_or_default();
        serde_json::from_str(text).unwrap_or_default()
    }

    /// Each port on the host, with the container's.
    pub fn pairs(&self) -> impl Iterator<Item = (u16, u16)> + use<> {
        (self.host_port..=u16::MAX).zip(self.container_port..=u16::MAX).take(self.count.into())
    }
}

/// Each address on the host, with the container's port and the protocol.
pub fn expanded(ranges: &[PortRange]) -> impl Iterator<Item = (SocketAddr, u16, Protocol)> {
    let of_range = |range: &PortRange| {
        let protocol = range.protocol;
        let all = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let ips = range.host_ip.map_or(all.into(), |ip| vec![ip]);
        let at = move |(port, own)| {
            ips.clone().into_iter().map(move |ip| (SocketAddr::new(ip, port), own, protocol))
        };
        range.pairs().flat_map(at)
    };
    ranges.iter().flat_map(of_range).take(MAX_PORTS)
}

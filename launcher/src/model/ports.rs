//! Ports, and who may reach them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub use slipway_guest::engine_proxy::port_ranges::MAX_PORTS;

use super::scalar::choice;

choice!(/// A port's transport protocol.
#[derive(PartialOrd, Ord)] Protocol, "a protocol", { Tcp = "tcp", Udp = "udp" });

choice!(
    /// The setting `ports`, from the narrowest to the widest.
    #[derive(PartialOrd, Ord)]
    Exposure,
    "a way to forward ports",
    { None = "none", Loopback = "loopback", Published = "published", Open = "open" }
);

impl Exposure {
    /// The default.
    pub const fn usual() -> Self {
        Self::Published
    }

    /// Returns the host address for a guest port at `address`, or `None` if ports are not
    /// forwarded. `is_listener` marks a port that a program listens on but that is not published.
    pub fn on_host(self, address: SocketAddr, is_listener: bool) -> Option<SocketAddr> {
        if self == Self::None {
            return None;
        }
        let needed = if is_listener { Self::Open } else { Self::Published };
        let is_open = self >= needed;
        let ip = match address.ip() {
            ip if is_open || ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        Some(SocketAddr::new(ip, address.port()))
    }
}

//! Ports, and who may reach them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub use slipway_guest::engine_proxy::port_ranges::MAX_PORTS;

use super::scalar::choice;

choice!(/// Of a port.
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

    /// The host's address for a port that is wanted at `address`, by a publishing or by a mere listener.
    pub fn on_host(self, address: SocketAddr, is_listener: bool) -> Option<SocketAddr> {
        let is_open = self >= if is_listener { Self::Open } else { Self::Published };
        let ip = match address.ip() {
            own if is_open || own.is_loopback() => own,
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        (self != Self::None).then(|| SocketAddr::new(ip, address.port()))
    }
}

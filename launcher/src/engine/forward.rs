//! A port that the host forwards, and the route by which its clients reach the guest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

use slipway_guest::engine_proxy::port_ranges::{self, PortRange};
use slipway_guest::protocol::RangeRoute;
use slipway_net::{GUEST, GUEST_IPV6};

use super::{CLUSTER_LABEL, Container, Engine, host_address};
use crate::model::ports::Protocol;

const API_SERVER_PORT: u16 = 6443;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Forward {
    pub on_host: SocketAddr,
    pub protocol: Protocol,
    /// Where the guest has published it.
    pub in_guest: SocketAddr,
    pub route: Route,
    /// Whether this is a cluster's API server or the registry, whose clients Slipway configures.
    pub is_slipways: bool,
}

/// A client goes by the network device if that has an address for it, and otherwise by the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// Where the device takes the clients of the host's loopback.
    pub for_local_clients: Option<SocketAddr>,
    /// Where the device takes all other clients.
    pub for_remote_clients: Option<SocketAddr>,
    /// What the agent dials.
    pub for_the_agent: SocketAddr,
    /// The process from whose network namespace the agent dials. `None` means the guest's.
    pub process: Option<u32>,
}

impl Route {
    pub fn by_agent(address: SocketAddr, process: Option<u32>) -> Self {
        Self { for_local_clients: None, for_remote_clients: None, for_the_agent: address, process }
    }

    /// The route to a socket or a firewall rule at `address`. Linux accepts no packet for `::1`
    /// from a device.
    fn to(address: SocketAddr) -> Self {
        let at = |ip: IpAddr| SocketAddr::new(ip, address.port());
        let (local, remote) = match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (at(Ipv4Addr::LOCALHOST.into()), at(GUEST.into())),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
                (at(Ipv6Addr::LOCALHOST.into()), at(GUEST_IPV6.into()))
            }
            _ => (address, address),
        };
        Self {
            for_local_clients: Some(local).filter(SocketAddr::is_ipv4),
            for_remote_clients: Some(remote).filter(|remote| remote.ip() != Ipv6Addr::LOCALHOST),
            ..Self::by_agent(local, None)
        }
    }
}

impl Forward {
    pub fn as_in_the_guest(address: SocketAddr, protocol: Protocol) -> Self {
        Self {
            on_host: address,
            protocol,
            in_guest: address,
            route: Route::to(address),
            is_slipways: false,
        }
    }

    /// Slipway's own ports move few bytes, and must answer whatever the guest's firewall says.
    pub fn for_slipway(self) -> Self {
        Self { route: Route::by_agent(self.route.for_the_agent, None), is_slipways: true, ..self }
    }
}

impl Container {
    /// Returns the container's port that is published at `in_guest`.
    pub fn port_behind(&self, in_guest: SocketAddr, protocol: Protocol) -> Option<u16> {
        let of_ranges =
            port_ranges::expanded(&self.port_ranges).filter_map(|(address, port, name)| {
                Some((address, port, name.parse::<Protocol>().ok()?))
            });
        let mut all = self.ports.iter().copied().chain(of_ranges);
        let (_, port, _) =
            all.find(|(address, _, kind)| (*address, *kind) == (in_guest, protocol))?;
        Some(port)
    }

    fn forward(
        &self,
        (in_guest, port, protocol): (SocketAddr, u16, Protocol),
        engine: &dyn Engine,
    ) -> Forward {
        let features = engine.features();
        let mut forward = Forward::as_in_the_guest(in_guest, protocol);
        forward.on_host = host_address(in_guest, |key| self.label(key));
        match (&self.ipv4[..], self.ipv6) {
            // Docker's own forwarder drops empty datagrams.
            ([ip], _) if features.publishes_by_proxy && protocol == Protocol::Udp => {
                forward.route.for_the_agent = (*ip, port).into();
            }
            (_, Some(ip)) if features.publishes_by_nat && in_guest.is_ipv6() => {
                forward.route.for_the_agent = (ip, port).into();
            }
            _ => {}
        }
        // Docker takes a client of `::1` to the same place as one of IPv4, if the container has no IPv6.
        let twin = SocketAddr::from((Ipv4Addr::UNSPECIFIED, in_guest.port()));
        if in_guest.ip() == Ipv6Addr::UNSPECIFIED
            && self.ipv6.is_none()
            && self.ports.contains(&(twin, port, protocol))
        {
            forward.route.for_local_clients = Route::to(twin).for_local_clients;
        }
        let is_api_server = port == API_SERVER_PORT && self.label(CLUSTER_LABEL).is_some();
        if is_api_server { forward.for_slipway() } else { forward }
    }

    pub fn published(&self, engine: &dyn Engine) -> impl Iterator<Item = Forward> {
        let ports = self.ports.iter().filter(|(address, ..)| address.port() > 0);
        let of_engine = ports.map(move |port| self.forward(*port, engine));
        let of_ranges =
            port_ranges::expanded(&self.port_ranges).filter_map(|(address, port, protocol)| {
                let route = Route::to((*self.ipv4.first()?, port).into());
                Some(Forward { route, ..Forward::as_in_the_guest(address, protocol.parse().ok()?) })
            });
        of_engine.chain(of_ranges).take_while(|_| self.is_running)
    }

    /// The container's port ranges that other containers reach through their gateway.
    pub fn range_routes(&self) -> impl Iterator<Item = RangeRoute> {
        let is_on_all_addresses =
            |range: &&PortRange| range.host_ip.is_none_or(|ip| ip == Ipv4Addr::UNSPECIFIED);
        let routes = self.port_ranges.iter().filter(is_on_all_addresses).filter_map(|range| {
            Some(RangeRoute {
                is_udp: range.protocol == "udp",
                first_port: range.host_port,
                last_port: range.pairs().last()?.0,
                target: SocketAddrV4::new(*self.ipv4.first()?, range.container_port),
            })
        });
        routes.take_while(|_| self.is_running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine;
    use crate::model::engine::EngineKind::{self, Docker, Podman, PodmanRootless};

    /// The host's address, then where local clients, remote clients and the agent go.
    fn forwarded(engine: EngineKind, address: &str, ipv6: &str) -> String {
        let ports =
            [address, "0.0.0.0:80"].map(|address| (address.parse().unwrap(), 8, Protocol::Tcp));
        let container = Container {
            is_running: true,
            labels: [("dev.slipway.listen.127.0.2.7:80".into(), "192.0.2.7:80".into())].into(),
            ports: ports.into(),
            ipv6: ipv6.parse().ok(),
            ..Container::default()
        };
        let Forward { on_host, route, .. } =
            container.published(engine::of(engine)).next().unwrap();
        let all = [
            Some(on_host),
            route.for_local_clients,
            route.for_remote_clients,
            Some(route.for_the_agent),
        ];
        all.map(|address| address.map_or("-".into(), |address| address.to_string())).join(" ")
    }

    #[test]
    fn a_port_keeps_its_address_on_the_host_and_has_a_route() {
        for (engine, published, ipv6, expected) in [
            (Docker, "0.0.0.0:80", "", "0.0.0.0:80 127.0.0.1:80 192.168.211.2:80 127.0.0.1:80"),
            (Docker, "[::]:80", "", "[::]:80 127.0.0.1:80 [fd53:4c50:0:1::2]:80 [::1]:80"),
            (Docker, "[::]:80", "fc00::2", "[::]:80 - [fd53:4c50:0:1::2]:80 [::1]:80"),
            (Docker, "127.0.2.7:80", "", "192.0.2.7:80 127.0.2.7:80 127.0.2.7:80 127.0.2.7:80"),
            (Podman, "[::1]:80", "fc00::2", "[::1]:80 - - [fc00::2]:8"),
            (PodmanRootless, "[::1]:80", "fc00::2", "[::1]:80 - - [::1]:80"),
        ] {
            assert_eq!(forwarded(engine, published, ipv6), expected);
        }
    }
}

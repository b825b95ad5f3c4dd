//! Gives a sandbox's published port another number on the host, where its own is taken.
//!
//! Sandboxes from one snapshot all want the same ports. A port may move if its container came with a
//! fork, or if the engine chose the number. Any other is a number that the user's command expects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use socket2::Socket;

use crate::engine::port_ranges::PortRange;
use crate::engine::{Container, EngineApi, Published};
use crate::model::ports::{MAX_PORTS, Protocol};
use crate::platform::sockets::TAKEN;

/// From here on, Linux and Docker pick ports for programs that leave the choice to them.
pub const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// A port as the guest has published it, on any address.
pub type GuestPort = (u16, Protocol);

#[derive(Default)]
struct State {
    /// The IDs of the containers that came with the fork.
    inherited: BTreeSet<String>,
    /// By the ID of each other container, the host's ports that it has asked for by number.
    named: BTreeMap<String, BTreeSet<u16>>,
    movable: BTreeSet<GuestPort>,
    /// They outlast a restart of the container, so that its clients find it again.
    substitutes: BTreeMap<GuestPort, u16>,
}

#[derive(Default)]
pub struct MovablePorts(Mutex<State>);

pub fn guest_port(port: &Published) -> GuestPort {
    (port.in_guest.port(), port.protocol)
}

fn named_ports(host_config: &Value) -> BTreeSet<u16> {
    let lists = host_config["PortBindings"].as_object().into_iter().flat_map(|all| all.values());
    let bindings = lists.filter_map(Value::as_array).flatten();
    let mut ports: BTreeSet<u16> =
        bindings.filter_map(|binding| binding["HostPort"].as_str()?.parse().ok()).collect();
    let ranges = PortRange::all_in(host_config);
    ports.extend(ranges.iter().flat_map(PortRange::pairs).take(MAX_PORTS).map(|(port, _)| port));
    ports
}

impl MovablePorts {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn inherit(&self, containers: Vec<Container>) {
        self.state().inherited = containers.into_iter().map(|container| container.id).collect();
    }

    pub fn is_inherited(&self, id: &str) -> bool {
        self.state().inherited.contains(id)
    }

    pub fn has_moved(&self, port: u16) -> bool {
        self.state().substitutes.keys().any(|(moved, _)| *moved == port)
    }

    /// Finds which ports of `containers` may move.
    pub async fn update(&self, api: &EngineApi, containers: &[Container]) {
        let mut known = std::mem::take(&mut self.state().named);
        let mut named = BTreeMap::new();
        let mut movable = BTreeSet::new();
        for container in containers {
            let mut ports: Vec<GuestPort> = (container.published(api.engine))
                .filter(|port| !port.is_slipways)
                .take(MAX_PORTS)
                .map(|port| guest_port(&port))
                .collect();
            if !self.is_inherited(&container.id) {
                ports.retain(|(port, _)| *port >= FIRST_EPHEMERAL_PORT);
                if ports.is_empty() {
                    continue;
                }
                let numbers = match known.remove(&container.id) {
                    Some(numbers) => numbers,
                    None => match api.describe(&container.id).await {
                        Ok(details) => named_ports(&details["HostConfig"]),
                        Err(_) => continue,
                    },
                };
                ports.retain(|(port, _)| !numbers.contains(port));
                named.insert(container.id.clone(), numbers);
            }
            movable.extend(ports);
        }
        let mut state = self.state();
        state.named = named;
        state.movable = movable;
    }

    /// Takes the port on the host, or another if it may move. IPv4 comes first, and IPv6 follows its choice.
    pub fn bind(
        &self,
        port: &Published,
        bind: impl Fn(SocketAddr) -> Result<Socket, String>,
    ) -> Result<Socket, String> {
        let mut state = self.state();
        let key = guest_port(port);
        if port.via.is_some() || !state.movable.contains(&key) {
            return bind(port.on_host);
        }
        let ip = port.on_host.ip();
        let preferred = state.substitutes.get(&key).copied().unwrap_or(port.on_host.port());
        match bind(SocketAddr::new(ip, preferred)) {
            Err(cause) if cause == TAKEN && ip.is_ipv4() => {
                let socket = bind(SocketAddr::new(ip, 0))?;
                let address = socket.local_addr().ok().and_then(|address| address.as_socket());
                state.substitutes.extend(address.map(|address| (key, address.port())));
                Ok(socket)
            }
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use serde_json::json;

    use super::*;
    use crate::platform::sockets;

    #[test]
    fn only_a_movable_port_gets_another_number_and_it_keeps_that() {
        let source = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = Published::as_in_the_guest(source.local_addr().unwrap(), Protocol::Tcp);
        let ports = MovablePorts::default();
        let open = || {
            let socket = ports.bind(&port, |address| sockets::bind(address, Protocol::Tcp));
            socket.map(|socket| socket.local_addr().unwrap().as_socket().unwrap().port())
        };
        assert_eq!(open().unwrap_err(), TAKEN);
        ports.state().movable.insert(guest_port(&port));
        let moved = open().unwrap();
        assert_ne!(moved, port.on_host.port());
        assert_eq!(ports.state().substitutes[&guest_port(&port)], moved);
    }

    #[test]
    fn a_port_that_is_left_to_the_engine_is_not_named() {
        let bindings = json!({ "80/tcp": [{ "HostPort": "" }, { "HostPort": "40000" }] });
        assert_eq!(named_ports(&json!({ "PortBindings": bindings })), BTreeSet::from([40_000]));
    }
}

//! Picks a substitute host port when a published port is in use on the host.
//!
//! A port may move if the engine chose it, since the engine cannot know which host ports are in
//! use. The ports of a container that a fork inherited may move too, since all forks want the same
//! ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use serde_json::Value;
use slipway_guest::engine_proxy::port_ranges::PortRange;

use crate::engine::{Container, Engine, Forward};
use crate::model::ports::Protocol;
use crate::platform::sockets::{BindError, bind, free_port};

/// A port that is free on one address may be in use on another, so several are tried.
const ATTEMPTS: usize = 16;

/// A port as the guest has published it, on any address.
pub type GuestPort = (u16, Protocol);

/// The numbers that a port may have on the host.
#[derive(Debug, PartialEq)]
pub enum Choice {
    Fixed,
    Within(RangeInclusive<u16>),
    Any,
}

#[derive(Default)]
pub struct Substitutes {
    /// The IDs of the containers that came with the fork.
    pub inherited: BTreeSet<String>,
    /// The substitute ports by container ID. An inherited container keeps them across a restart.
    numbers: BTreeMap<String, BTreeMap<GuestPort, u16>>,
}

pub fn guest_port(forward: &Forward) -> GuestPort {
    (forward.in_guest.port(), forward.protocol)
}

impl Choice {
    /// The choice for `port`, which the engine assigned to a container with this `HostConfig`.
    pub fn of(port: u16, host_config: &Value) -> Self {
        let lists =
            host_config["PortBindings"].as_object().into_iter().flat_map(|all| all.values());
        let bindings = lists.filter_map(Value::as_array).flatten();
        let asked: Vec<&str> =
            bindings.filter_map(|binding| binding["HostPort"].as_str()).collect();
        let is_in = |range: &PortRange| {
            port.checked_sub(range.host_port).is_some_and(|step| step < range.count)
        };
        if asked.contains(&port.to_string().as_str())
            || PortRange::all_in(host_config).iter().any(is_in)
        {
            return Self::Fixed;
        }
        let range_in = |text: &str| {
            let (first, last) = text.split_once('-')?;
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        asked
            .into_iter()
            .filter_map(range_in)
            .find(|range| range.contains(&port))
            .map_or(Self::Any, Self::Within)
    }

    /// Picks a host port that is free on each of `addresses`.
    pub fn pick(self, addresses: &[SocketAddr], protocol: Protocol) -> Option<u16> {
        let first = addresses.first()?.ip();
        let is_free = |port: &u16| {
            let is_taken = |address: &SocketAddr| {
                matches!(bind((address.ip(), *port).into(), protocol), Err(BindError::Taken))
            };
            !addresses.iter().any(is_taken)
        };
        match self {
            Self::Fixed => None,
            Self::Within(mut range) => range.find(is_free),
            Self::Any => {
                (0..ATTEMPTS).filter_map(|_| Some(free_port(first, protocol)?.0)).find(is_free)
            }
        }
    }
}

impl Substitutes {
    pub fn set(&mut self, container: &str, port: GuestPort, number: u16) {
        self.numbers.entry(container.into()).or_default().insert(port, number);
    }

    /// The host's number of each port that has moved, by the container's ID.
    pub fn numbers(&self) -> BTreeMap<String, BTreeMap<GuestPort, u16>> {
        self.numbers.clone()
    }

    pub fn has_moved(&self, port: u16) -> bool {
        self.numbers.values().flat_map(BTreeMap::keys).any(|(moved, _)| *moved == port)
    }

    /// Forgets the ports that no container has any more.
    pub fn keep_for(&mut self, containers: &[Container], engine: &dyn Engine) {
        self.numbers.retain(|id, numbers| {
            let Some(container) = containers.iter().find(|container| container.id == *id) else {
                return false;
            };
            if !self.inherited.contains(id) {
                let published: BTreeSet<GuestPort> =
                    container.published(engine).map(|forward| guest_port(&forward)).collect();
                numbers.retain(|port, _| published.contains(port));
            }
            true
        });
    }

    /// The forwards of `container`, with any substitute host ports applied.
    pub fn forwards(
        &self,
        container: &Container,
        engine: &dyn Engine,
    ) -> impl Iterator<Item = Forward> {
        let numbers = self.numbers.get(&container.id);
        container.published(engine).map(move |mut forward| {
            if let Some(number) = numbers.and_then(|numbers| numbers.get(&guest_port(&forward))) {
                forward.on_host.set_port(*number);
            }
            forward
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_port_moves_only_as_far_as_its_binding_allows() {
        let asked = ["", "40000", "8000-8009"].map(|port| json!({ "HostPort": port }));
        let host_config = json!({ "PortBindings": { "80/tcp": asked } });
        assert_eq!(
            [40_000, 8003, 40_001].map(|port| Choice::of(port, &host_config)),
            [Choice::Fixed, Choice::Within(8000..=8009), Choice::Any]
        );
    }

    #[test]
    fn a_number_must_be_free_at_every_address() {
        let other =
            TcpListener::bind("[::1]:0").or_else(|_| TcpListener::bind("127.0.0.1:0")).unwrap();
        let taken = other.local_addr().unwrap();
        let addresses = [([127, 0, 0, 1], taken.port()).into(), taken];
        assert_eq!(
            Choice::Within(taken.port()..=taken.port()).pick(&addresses, Protocol::Tcp),
            None
        );
        assert!(
            Choice::Any.pick(&addresses, Protocol::Tcp).is_some_and(|port| port != taken.port())
        );
    }
}

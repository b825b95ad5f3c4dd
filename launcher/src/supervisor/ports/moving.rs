//! Applies the [substitutes](super::substitutes) to the containers' ports.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::Result;

use super::substitutes::{Choice, GuestPort, guest_port};
use super::{Ports, bind_within_limit};
use crate::engine::{Container, Forward};
use crate::model::ports::MAX_PORTS;
use crate::platform::sockets::BindError;

pub struct MovedPorts {
    /// Keyed by container ID, since the engine may assign a port that is within another container's
    /// range.
    pub of_containers: BTreeMap<String, BTreeMap<GuestPort, u16>>,
    /// The moved ports of API servers and the registry.
    pub of_slipway: BTreeMap<GuestPort, u16>,
}

impl MovedPorts {
    pub fn on_host(&self, container: &str, port: GuestPort) -> Option<u16> {
        let moved = self.of_containers.get(container).and_then(|ports| ports.get(&port));
        moved.or(self.of_slipway.get(&port)).copied()
    }
}

impl Ports {
    /// The containers' forwards, with any substitute host ports applied.
    pub(super) fn published_by(&self, containers: &[Container]) -> Vec<Forward> {
        let substitutes = self.substitutes();
        let all = containers
            .iter()
            .flat_map(|container| substitutes.forwards(container, self.api.engine));
        all.take(MAX_PORTS).collect()
    }

    /// Picks a substitute for each host port that is in use and may move. Returns whether any port
    /// moved.
    pub(super) async fn move_taken_ports(&self, containers: &[Container]) -> bool {
        let is_taken = |outcome: &Result<_, BindError>| matches!(outcome, Err(BindError::Taken));
        let taken: BTreeSet<GuestPort> = (self.forwards().iter())
            .filter(|(forward, outcome)| is_taken(outcome) && forward.route.process.is_none())
            .map(|(forward, _)| guest_port(forward))
            .collect();
        // The sockets stay open, so that no port is picked twice.
        let mut picked = Vec::new();
        for container in containers.iter().filter(|_| !taken.is_empty()) {
            let mut addresses: BTreeMap<GuestPort, Vec<SocketAddr>> = BTreeMap::new();
            for forward in container.published(self.api.engine) {
                if taken.contains(&guest_port(&forward)) && !forward.is_slipways {
                    addresses
                        .entry(guest_port(&forward))
                        .or_default()
                        .extend(self.exposure.on_host(forward.on_host, false));
                }
            }
            if addresses.is_empty() {
                continue;
            }
            let Ok(details) = self.api.describe(&container.id).await else { continue };
            let is_inherited = self.is_inherited(&container.id);
            for ((port, protocol), addresses) in addresses {
                let choice = if is_inherited {
                    Choice::Any
                } else {
                    Choice::of(port, &details["HostConfig"])
                };
                if let Some(number) = choice.pick(&addresses, protocol) {
                    picked.push(bind_within_limit((addresses[0].ip(), number).into(), protocol));
                    self.substitutes().set(&container.id, (port, protocol), number);
                }
            }
        }
        !picked.is_empty()
    }

    /// Lets the ports of all existing containers move. It is called when a fork has just started.
    pub async fn inherit(&self) -> Result<()> {
        let containers = self.api.containers().await?;
        self.substitutes().inherited =
            containers.into_iter().map(|container| container.id).collect();
        self.refresh().await
    }

    pub fn is_inherited(&self, container: &str) -> bool {
        self.substitutes().inherited.contains(container)
    }

    /// The host port of each forward whose guest port is different.
    pub fn moved(&self) -> MovedPorts {
        let of_containers = self.substitutes().numbers();
        let forwards = self.forwards();
        let slipways = forwards.iter().filter(|(forward, _)| forward.is_slipways);
        let moved = slipways.filter_map(|(forward, outcome)| {
            let on_host = outcome.as_ref().ok()?.0.port();
            (on_host != forward.in_guest.port()).then_some((guest_port(forward), on_host))
        });
        MovedPorts { of_containers, of_slipway: moved.collect() }
    }
}

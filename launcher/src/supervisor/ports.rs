//! Mirrors on the host the ports of containers, of clusters' Services, and of the guest itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol::Target;
use socket2::Socket;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use super::exposure::{Source, merged, of_listener};
use super::inbound::{Inbound, InboundPort};
use super::movable_ports::{FIRST_EPHEMERAL_PORT, GuestPort, MovablePorts, guest_port};
use super::retry::{FailureLog, RETRY_PAUSE, forever};
use super::sleep::Sleep;
use super::{datagrams, descriptors, forward, web_ports};
use crate::engine::port_ranges::PortRange;
use crate::engine::{EngineApi, Published, STARTS_AND_STOPS};
use crate::model::ports::{Exposure, MAX_PORTS, Protocol};
use crate::platform::sockets::{Peers, TAKEN, bind};

/// So that they fit in one message, each with an error.
const MAX_PORTS_IN_STATUS: usize = 8192;

/// A port that the guest wants on the host.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PortStatus {
    /// On the host.
    pub address: SocketAddr,
    /// Where the guest has it.
    pub guest_address: SocketAddr,
    /// TCP or UDP.
    pub protocol: Protocol,
    /// Why the host does not have this port.
    pub error: Option<String>,
}

/// Each with the address that the host has given it.
type Forwards = BTreeMap<Published, Result<(SocketAddr, JoinHandle<()>), String>>;

/// By the ID of each container that has any.
pub type RangesByContainer = Arc<BTreeMap<String, Vec<PortRange>>>;

pub struct Ports {
    api: EngineApi,
    inbound: Option<Arc<Inbound>>,
    wanted: tokio::sync::Mutex<BTreeMap<Source, Vec<Published>>>,
    forwards: Mutex<Forwards>,
    /// Not set until the engine has answered.
    ranges: watch::Sender<Option<RangesByContainer>>,
    /// Keeps an older list of the engine's from being applied after a newer one.
    refreshing: tokio::sync::Mutex<()>,
    /// In the guest.
    local_registry: Option<SocketAddr>,
    exposure: Exposure,
    is_sandbox: bool,
    sleep: Sleep,
    /// The first port of a sandbox at which its command would have reached another program.
    conflict: Mutex<Option<SocketAddr>>,
    /// Empty unless it is a sandbox.
    pub movable: MovablePorts,
}

/// A port that another program has, where a sandbox's command would expect the sandbox.
fn first_conflict(
    forwards: &Forwards,
    sources: &BTreeMap<Source, Vec<Published>>,
) -> Option<SocketAddr> {
    let is_ours = |address: SocketAddr| forwards.values().flatten().any(|own| own.0 == address);
    let is_of = |source: Source, port: &Published| {
        sources.get(&source).is_some_and(|all| all.iter().any(|own| own.in_guest == port.in_guest))
    };
    // The engine's own listeners have such ports, the same in each fork, and no client on the host.
    let is_internal = |port: &Published| {
        port.on_host.port() >= FIRST_EPHEMERAL_PORT
            && is_of(Source::Listeners, port)
            && !is_of(Source::Engine, port)
    };
    let conflict = |(port, forward): (&Published, &Result<_, String>)| {
        let is_taken = match forward {
            // An API server's new port is in the kubeconfig, but the registry is known by its name.
            Ok(_) => is_of(Source::Registry, port),
            Err(cause) => cause == TAKEN && !is_internal(port),
        };
        (is_taken && !is_ours(port.on_host)).then_some(port.on_host)
    };
    forwards.iter().find_map(conflict)
}

fn bind_within_limit(address: SocketAddr, protocol: Protocol) -> Result<Socket, String> {
    descriptors::admit(bind(address, protocol)?).map_err(|cause| cause.to_string())
}

impl Ports {
    pub fn new(
        api: EngineApi,
        inbound_socket: Option<std::path::PathBuf>,
        registry: Option<Published>,
        exposure: Exposure,
        is_sandbox: bool,
        sleep: Sleep,
    ) -> Self {
        let wanted = BTreeMap::from([(Source::Registry, Vec::from_iter(registry))]).into();
        Self {
            inbound: inbound_socket.map(|own| Inbound::new(own, api.clone())),
            api,
            wanted,
            forwards: Mutex::default(),
            ranges: watch::Sender::default(),
            refreshing: tokio::sync::Mutex::default(),
            local_registry: registry.map(|own| own.in_guest),
            exposure: if is_sandbox { exposure.min(Exposure::Loopback) } else { exposure },
            is_sandbox,
            sleep,
            conflict: Mutex::default(),
            movable: MovablePorts::default(),
        }
    }

    fn forwards(&self) -> MutexGuard<'_, Forwards> {
        self.forwards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn conflict(&self) -> MutexGuard<'_, Option<SocketAddr>> {
        self.conflict.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Vec<PortStatus> {
        let status = |(port, forward): (&Published, &Result<(SocketAddr, _), String>)| PortStatus {
            address: forward.as_ref().map_or(port.on_host, |forward| forward.0),
            guest_address: port.in_guest,
            protocol: port.protocol,
            error: forward.as_ref().err().cloned(),
        };
        let forwards = self.forwards();
        let mut room = 0..MAX_PORTS_IN_STATUS;
        forwards
            .iter()
            .filter(|(port, _)| port.is_slipways || room.next().is_some())
            .map(status)
            .collect()
    }

    /// Goes on through restarts of the engine and of the guest.
    pub async fn follow(self: Arc<Self>) {
        let changed = Notify::new();
        let apply = async {
            let mut failures = FailureLog::new("list the containers' ports");
            loop {
                changed.notified().await;
                while failures.note(self.refresh().await) {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        };
        let listeners = || {
            self.api.agent.follow_listeners(|listeners| {
                self.set(Source::Listeners, listeners.into_iter().flat_map(of_listener).collect())
            })
        };
        let events = || {
            self.inbound.iter().for_each(|own| own.forget_rules());
            self.api.follow(STARTS_AND_STOPS, &changed)
        };
        tokio::join!(
            forever("follow the engine's events", events),
            forever("follow the guest's listeners", listeners),
            apply
        );
    }

    pub async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let containers = self.api.containers().await?;
        if self.is_sandbox {
            self.movable.update(&self.api, &containers).await;
        }
        let published =
            containers.iter().flat_map(|container| container.published(self.api.engine));
        self.set(Source::Engine, published.take(MAX_PORTS).collect()).await;
        let with_ranges = containers.into_iter().filter(|own| !own.port_ranges.is_empty());
        self.ranges.send_replace(Some(Arc::new(
            with_ranges.map(|own| (own.id, own.port_ranges)).collect(),
        )));
        Ok(())
    }

    /// For a fork that has just started. The ports of all its containers may move from now on.
    pub async fn inherit(&self) -> Result<()> {
        self.movable.inherit(self.api.containers().await?);
        self.refresh().await
    }

    /// The host's number of each port of a container that has got another than it asked for.
    pub fn moved(&self) -> BTreeMap<GuestPort, u16> {
        if !self.is_sandbox {
            return BTreeMap::new();
        }
        let forwards = self.forwards();
        let moved = forwards.iter().filter_map(|(port, forward)| {
            let on_host = forward.as_ref().ok()?.0.port();
            (on_host != port.on_host.port()).then_some((guest_port(port), on_host))
        });
        moved.collect()
    }

    pub async fn ranges(&self) -> RangesByContainer {
        if self.ranges.borrow().is_none() {
            let _ = self.refresh().await;
        }
        self.ranges.borrow().clone().unwrap_or_default()
    }

    /// The first of a container's ports that the host would not give, and why.
    pub fn blocker(&self, wanted: &[(SocketAddr, Protocol)]) -> Option<String> {
        // For these the engine is the judge, since the port's container may have ended just now.
        let ours: BTreeSet<_> = (self.forwards().iter())
            .filter(|(port, forward)| port.via.is_none() && forward.is_ok())
            .map(|(port, _)| (port.on_host.port(), port.protocol))
            .collect();
        // Held to the end, since they must fit within the limit of descriptors all at once.
        let mut trials = Vec::new();
        let mut tried = BTreeSet::new();
        for &(asked, protocol) in wanted {
            let address = self.exposure.on_host(asked, false)?;
            if !ours.contains(&(address.port(), protocol)) && tried.insert((address, protocol)) {
                match bind_within_limit(address, protocol) {
                    Ok(socket) => trials.push(socket),
                    Err(cause) => {
                        return Some(format!("cannot publish {asked}/{protocol}: {cause}"));
                    }
                }
            }
        }
        None
    }

    /// For one that is on the loopback anyway.
    pub fn is_open(&self, port: &Published) -> bool {
        self.forwards().get(port).is_some_and(Result::is_ok)
    }

    /// Replaces the ports of one source, and tries again all that the host would not give.
    pub async fn set(&self, source: Source, ports: Vec<Published>) {
        let mut sources = self.wanted.lock().await;
        sources.insert(source, ports);
        let wanted = merged(self.exposure, &sources);
        let stale: Vec<_> = self
            .forwards()
            .extract_if(.., |port, forward| forward.is_err() || !wanted.contains(port))
            .collect();
        for (_, task) in stale.into_iter().filter_map(|(_, forward)| forward.ok()) {
            task.abort();
            let _ = task.await;
        }
        let is_new = |port: &&Published| port.protocol == Protocol::Tcp && !self.is_open(port);
        web_ports::vacate(wanted.iter().filter(is_new).map(|port| port.on_host.port()).collect())
            .await;
        let mut forwards = self.forwards();
        for port in wanted {
            forwards.entry(port).or_insert_with(|| self.open(port));
        }
        if let Some(inbound) = &self.inbound
            && forwards.keys().any(|port| port.translated.is_some())
        {
            inbound.add_rules();
        }
        // A range would fill the log.
        let mut failed =
            forwards.iter().filter_map(|(port, own)| Some((port, own.as_ref().err()?)));
        if let Some((port, cause)) = failed.next() {
            let count = failed.count();
            tracing::warn!(
                "cannot forward {}/{}, nor {count} more: {cause}",
                port.on_host,
                port.protocol
            );
        }
        if self.is_sandbox
            && let Some(address) = first_conflict(&forwards, &sources)
            // As a container restarts, the engine listens before it lists the port again.
            && !self.movable.has_moved(address.port())
        {
            self.conflict().get_or_insert(address);
        }
    }

    fn open(&self, port: Published) -> Result<(SocketAddr, JoinHandle<()>), String> {
        let take = |address: SocketAddr| bind_within_limit(address, port.protocol);
        let socket = match self.movable.bind(&port, take) {
            // Forks of one snapshot all want the same ports.
            Err(_) if self.is_sandbox && port.is_slipways => {
                bind((port.on_host.ip(), 0).into(), port.protocol)
            }
            outcome => outcome,
        }?;
        let bound = socket.local_addr().ok().and_then(|own| own.as_socket());
        let bound = bound.ok_or("its socket has no address")?;
        let address = SocketAddr::new(port.on_host.ip(), bound.port());
        let peers = Peers::of(port.on_host, bound);
        let agent = self.api.agent.clone();
        let target = match port.protocol {
            Protocol::Tcp => Target::Tcp(port.target),
            Protocol::Udp => Target::Udp(port.target),
        };
        let target =
            port.via.into_iter().fold(target, |own, pid| Target::FromProcess(pid, own.into()));
        let inbound = self.inbound.clone().zip(port.translated);
        let inbound = inbound.map(|(inbound, target)| Arc::new(InboundPort::new(inbound, target)));
        let is_api_server = port.is_slipways && Some(port.in_guest) != self.local_registry;
        let wait_limit = if is_api_server { forward::API_CLIENT_WAIT_LIMIT } else { Duration::MAX };
        match port.protocol {
            Protocol::Tcp => TcpListener::from_std(socket.into()).map(|listener| {
                tokio::spawn(forward::serve_tcp(
                    listener,
                    peers,
                    agent,
                    target,
                    inbound,
                    self.sleep.clone(),
                    wait_limit,
                ))
            }),
            Protocol::Udp => UdpSocket::from_std(socket.into()).map(|socket| {
                tokio::spawn(datagrams::serve(socket, peers, agent, target, self.sleep.clone()))
            }),
        }
        .map(|task| (address, task))
        .map_err(|error| error.to_string())
    }
}

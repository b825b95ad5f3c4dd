//! Forwards the ports of containers, of clusters' Services and of the guest itself to the host.

pub mod balancers;
mod carrier;
mod datagrams;
mod device;
mod exposure;
mod moving;
mod substitutes;
pub mod web_ports;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_guest::engine_proxy::port_ranges::RangesByContainer;
use slipway_guest::protocol::RangeRoute;
use socket2::Socket;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use self::carrier::Carrier;
use self::device::Device;
pub use self::exposure::Source;
use self::exposure::{merged, of_listener};
pub use self::moving::MovedPorts;
pub use self::substitutes::GuestPort;
use self::substitutes::Substitutes;
use super::descriptors;
use super::retry::{FailureLog, RETRY_PAUSE, forever};
use super::sleep::Sleep;
use crate::engine::{Container, EngineApi, Forward, STARTS_AND_STOPS};
use crate::model::ports::{Exposure, Protocol};
use crate::platform::sockets::{self, BindError, Peers, bind};
use crate::store::Policy;

/// Keeps a status within one message, even if every port has an error.
const MAX_PORTS_IN_STATUS: usize = 8192;
/// The limit of ports divided by the length of the shortest range.
const MAX_RANGE_ROUTES: usize = 2048;
/// The start of the range from which Linux and Docker pick ephemeral ports.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
/// How long a client of an API server waits for the machine to wake. Kubernetes' clients give up on
/// a handshake after ten seconds, but repeat a read ten times if its connection is closed.
const API_CLIENT_WAIT_LIMIT: Duration = Duration::from_secs(5);

/// A port forward from the host to the guest, which is either active or has failed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PortStatus {
    /// The address and port on the host.
    pub address: SocketAddr,
    /// The address and port in the guest.
    pub guest_address: SocketAddr,
    /// The transport protocol, TCP or UDP.
    pub protocol: Protocol,
    /// Why the port could not be forwarded, or null if the forward is active.
    pub error: Option<String>,
}

/// Each forward with its bound host address and its task, or its bind error.
type Forwards = BTreeMap<Forward, Result<(SocketAddr, JoinHandle<()>), BindError>>;

type Sources = BTreeMap<Source, Vec<Forward>>;

pub struct Ports {
    api: EngineApi,
    /// Not set on a backend whose network device takes no clients.
    device: Option<Arc<Device>>,
    wanted: tokio::sync::Mutex<Sources>,
    forwards: Mutex<Forwards>,
    /// Not set until the engine has answered.
    ranges: watch::Sender<Option<Arc<RangesByContainer>>>,
    /// Prevents an older container list from being applied after a newer one.
    refreshing: tokio::sync::Mutex<()>,
    /// The local registry's address in the guest.
    local_registry: Option<SocketAddr>,
    exposure: Exposure,
    /// Other forks of the same snapshot want the same ports.
    may_be_a_fork: bool,
    sleep: Sleep,
    /// The first host port at which a sandbox's command would reach another program.
    conflict: Mutex<Option<SocketAddr>>,
    substitutes: Mutex<Substitutes>,
    has_published: AtomicBool,
    has_routed_ranges: AtomicBool,
}

/// Finds a host port that a sandbox's command expects to lead to the sandbox, but that another
/// program holds.
fn first_conflict(forwards: &Forwards, sources: &Sources) -> Option<SocketAddr> {
    let is_ours = |address: SocketAddr| forwards.values().flatten().any(|bound| bound.0 == address);
    let is_of = |source: Source, port: &Forward| {
        sources
            .get(&source)
            .is_some_and(|all| all.iter().any(|forward| forward.in_guest == port.in_guest))
    };
    // The engine's internal listeners use ephemeral ports. These are the same in each fork, and
    // have no client on the host.
    let is_internal = |port: &Forward| {
        port.on_host.port() >= FIRST_EPHEMERAL_PORT
            && is_of(Source::Listeners, port)
            && !is_of(Source::Engine, port)
    };
    let conflict = |(port, forward): (&Forward, &Result<_, BindError>)| {
        let is_taken = match forward {
            // An API server's new port is in the kubeconfig, but the registry is known by its name.
            Ok(_) => is_of(Source::Registry, port),
            Err(cause) => *cause == BindError::Taken && !is_internal(port),
        };
        (is_taken && !is_ours(port.on_host)).then_some(port.on_host)
    };
    forwards.iter().find_map(conflict)
}

fn bind_within_limit(address: SocketAddr, protocol: Protocol) -> Result<Socket, BindError> {
    Ok(descriptors::admit(bind(address, protocol)?)?)
}

impl Ports {
    pub fn new(
        api: EngineApi,
        inbound_socket: Option<std::path::PathBuf>,
        registry: Option<Forward>,
        exposure: Exposure,
        policy: Policy,
        sleep: Sleep,
    ) -> Self {
        let wanted = BTreeMap::from([(Source::Registry, Vec::from_iter(registry))]).into();
        Self {
            device: inbound_socket.map(|socket| Device::new(socket, api.agent.clone()).into()),
            api,
            wanted,
            forwards: Mutex::default(),
            ranges: watch::Sender::default(),
            refreshing: tokio::sync::Mutex::default(),
            local_registry: registry.map(|forward| forward.in_guest),
            exposure: exposure.min(policy.widest_exposure),
            may_be_a_fork: policy.may_be_a_fork,
            sleep,
            conflict: Mutex::default(),
            substitutes: Mutex::default(),
            has_published: false.into(),
            has_routed_ranges: false.into(),
        }
    }

    fn forwards(&self) -> MutexGuard<'_, Forwards> {
        self.forwards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn substitutes(&self) -> MutexGuard<'_, Substitutes> {
        self.substitutes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn conflict(&self) -> MutexGuard<'_, Option<SocketAddr>> {
        self.conflict.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Vec<PortStatus> {
        let status =
            |(port, forward): (&Forward, &Result<(SocketAddr, _), BindError>)| PortStatus {
                address: forward.as_ref().map_or(port.on_host, |forward| forward.0),
                guest_address: port.in_guest,
                protocol: port.protocol,
                error: forward.as_ref().err().map(BindError::to_string),
            };
        let forwards = self.forwards();
        let mut room = 0..MAX_PORTS_IN_STATUS;
        forwards
            .iter()
            .filter(|(port, _)| port.is_slipways || room.next().is_some())
            .map(status)
            .collect()
    }

    /// Keeps the forwards up to date, across restarts of the engine and of the guest.
    pub async fn follow(self: Arc<Self>) {
        let changed = Notify::new();
        let is_new_engine = AtomicBool::new(true);
        let apply = async {
            let mut failures = FailureLog::new("list the containers' ports");
            loop {
                changed.notified().await;
                // Docker creates the chain for our firewall rules only when it starts.
                if is_new_engine.swap(false, Ordering::Relaxed) {
                    self.device.iter().for_each(|device| device.forget_rules());
                }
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
            self.device.iter().for_each(|device| device.forget_rules());
            is_new_engine.store(true, Ordering::Relaxed);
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
        self.substitutes().keep_for(&containers, self.api.engine);
        let published = self.published_by(&containers);
        self.has_published.store(!published.is_empty(), Ordering::Relaxed);
        let mut sources = self.wanted.lock().await;
        sources.insert(Source::Engine, published);
        tokio::join!(self.route_ranges(&containers), self.apply(&sources));
        if self.move_taken_ports(&containers).await {
            sources.insert(Source::Engine, self.published_by(&containers));
            self.apply(&sources).await;
        }
        self.report_failures(&sources);
        let with_ranges =
            containers.into_iter().filter(|container| !container.port_ranges.is_empty());
        let ranges = with_ranges.map(|container| (container.id, container.port_ranges)).collect();
        self.ranges.send_replace(Some(Arc::new(ranges)));
        Ok(())
    }

    /// A failure does not affect the host's clients, so it is only logged.
    async fn route_ranges(&self, containers: &[Container]) {
        let routes = containers.iter().flat_map(Container::range_routes);
        let routes: Vec<RangeRoute> = routes.take(MAX_RANGE_ROUTES).collect();
        let had_ranges = self.has_routed_ranges.swap(!routes.is_empty(), Ordering::Relaxed);
        if (had_ranges || !routes.is_empty())
            && let Err(cause) = self.api.agent.route_ranges(routes).await
        {
            tracing::warn!("containers cannot reach published ranges of ports: {cause:.1000}");
        }
    }

    pub fn has_routed_ranges(&self) -> bool {
        self.has_routed_ranges.load(Ordering::Relaxed)
    }

    /// Whether any container publishes a port.
    pub fn has_published(&self) -> bool {
        self.has_published.load(Ordering::Relaxed)
    }

    pub async fn ranges(&self) -> Arc<RangesByContainer> {
        if self.ranges.borrow().is_none() {
            let _ = self.refresh().await;
        }
        self.ranges.borrow().clone().unwrap_or_default()
    }

    /// Describes the first of a container's ports that cannot be bound on the host, and why.
    pub fn blocker(&self, wanted: &[(SocketAddr, Protocol)]) -> Option<String> {
        // The engine checks the ports that we already forward, since their container may have just
        // exited.
        let ours: BTreeSet<_> = (self.forwards().iter())
            .filter(|(port, outcome)| port.route.process.is_none() && outcome.is_ok())
            .filter(|(port, _)| port.on_host.port() == port.in_guest.port())
            .map(|(port, _)| (port.on_host.port(), port.protocol))
            .collect();
        // The trial sockets stay open, since they must all fit within the file descriptor limit at
        // once.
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

    /// The first of `wanted` on which a program in the guest already listens.
    pub async fn first_with_a_listener(
        &self,
        wanted: &[(SocketAddr, Protocol)],
    ) -> Option<(SocketAddr, Protocol)> {
        let sources = self.wanted.lock().await;
        let listeners = sources.get(&Source::Listeners)?;
        let overlaps = |(address, protocol): &(SocketAddr, Protocol)| {
            listeners.iter().any(|listener| {
                (listener.on_host.port(), listener.protocol) == (address.port(), *protocol)
                    && sockets::overlap(listener.on_host.ip(), address.ip())
            })
        };
        wanted.iter().copied().find(overlaps)
    }

    /// Only valid for a loopback forward, whose address the `ports` setting does not change.
    pub fn is_open(&self, port: &Forward) -> bool {
        self.forwards().get(port).is_some_and(Result::is_ok)
    }

    /// Replaces the ports of one source.
    pub async fn set(&self, source: Source, ports: Vec<Forward>) {
        let mut sources = self.wanted.lock().await;
        sources.insert(source, ports);
        self.apply(&sources).await;
        self.report_failures(&sources);
    }

    /// Opens and closes the host's sockets, and retries every bind that failed.
    async fn apply(&self, sources: &Sources) {
        let wanted = merged(self.exposure, sources);
        let stale: Vec<_> = self
            .forwards()
            .extract_if(.., |port, forward| forward.is_err() || !wanted.contains(port))
            .collect();
        for (_, task) in stale.into_iter().filter_map(|(_, forward)| forward.ok()) {
            task.abort();
            let _ = task.await;
        }
        let is_new = |port: &&Forward| port.protocol == Protocol::Tcp && !self.is_open(port);
        web_ports::vacate(wanted.iter().filter(is_new).map(|port| port.on_host.port()).collect())
            .await;
        let mut forwards = self.forwards();
        for port in wanted {
            forwards.entry(port).or_insert_with(|| self.open(port));
        }
        // Sets up the firewall early, so that the first client does not wait for it.
        if let Some(device) = self.device.clone()
            && forwards.keys().any(|forward| forward.route.for_local_clients.is_some())
        {
            tokio::spawn(async move { device.is_ready().await });
        }
    }

    fn report_failures(&self, sources: &Sources) {
        let forwards = self.forwards();
        // Only the first failure is logged, since a port range would flood the log.
        let mut failed =
            forwards.iter().filter_map(|(port, outcome)| Some((port, outcome.as_ref().err()?)));
        if let Some((port, cause)) = failed.next() {
            let count = failed.count();
            tracing::warn!(
                "cannot forward {}/{}, nor {count} more: {cause}",
                port.on_host,
                port.protocol
            );
        }
        if self.may_be_a_fork
            && let Some(address) = first_conflict(&forwards, sources)
            // As a container restarts, the engine listens before it lists the port again.
            && !self.substitutes().has_moved(address.port())
        {
            self.conflict().get_or_insert(address);
        }
    }

    fn open(&self, port: Forward) -> Result<(SocketAddr, JoinHandle<()>), BindError> {
        let socket = match bind_within_limit(port.on_host, port.protocol) {
            Err(_) if self.may_be_a_fork && port.is_slipways => {
                bind((port.on_host.ip(), 0).into(), port.protocol)
            }
            outcome => outcome,
        }?;
        let bound = socket.local_addr().ok().and_then(|address| address.as_socket());
        let bound = bound.ok_or(BindError::Other("its socket has no address".into()))?;
        let address = SocketAddr::new(port.on_host.ip(), bound.port());
        let peers = Peers::of(port.on_host, bound);
        let carrier = Carrier::new(
            port.route,
            self.device.clone(),
            self.api.agent.clone(),
            self.sleep.clone(),
        );
        let carrier = Arc::new(carrier);
        let is_api_server = port.is_slipways && Some(port.in_guest) != self.local_registry;
        let wait_limit = if is_api_server { API_CLIENT_WAIT_LIMIT } else { Duration::MAX };
        let task = match port.protocol {
            Protocol::Tcp => {
                let listener = TcpListener::from_std(socket.into())?;
                tokio::spawn(carrier.serve_tcp(listener, peers, wait_limit))
            }
            Protocol::Udp => {
                let socket = UdpSocket::from_std(socket.into())?;
                tokio::spawn(datagrams::serve(socket, peers, carrier))
            }
        };
        Ok((address, task))
    }
}

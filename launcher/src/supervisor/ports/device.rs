//! Passes the host's clients to the guest's network device. They keep their source addresses, and
//! their data bypasses the supervisor and the agent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use slipway_net::{DialRequest, GATEWAY, GATEWAY_IPV6, HOST_LOOPBACK};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::sync::{Mutex, watch};

use crate::agent::Agent;
use crate::engine::Route;
use crate::supervisor::retry::FailureLog;

/// The minimum time between firewall checks after a failure or an unanswered client.
const RECHECK_PAUSE: Duration = Duration::from_secs(10);

pub struct Device {
    /// The socket on which the network stack accepts dial requests.
    socket: PathBuf,
    agent: Agent,
    /// When the agent was last asked for the firewall's rules, and whether it has put them in
    /// place.
    last_check: watch::Sender<Option<(Instant, bool)>>,
    /// Locked while the agent is asked.
    failures: Mutex<FailureLog>,
}

impl Device {
    pub fn new(socket: PathBuf, agent: Agent) -> Self {
        let failures = FailureLog::new("forward ports by the network device").into();
        Self { socket, agent, last_check: watch::Sender::default(), failures }
    }

    /// Call this when the guest or its engine may have restarted.
    pub fn forget_rules(&self) {
        self.last_check.send_replace(None);
    }

    /// `None` if the agent must be asked.
    fn known_readiness(&self, is_in_doubt: bool) -> Option<bool> {
        let (time, is_ready) = (*self.last_check.borrow())?;
        (is_ready && !is_in_doubt || time.elapsed() < RECHECK_PAUSE).then_some(is_ready)
    }

    async fn check(&self, is_in_doubt: bool) -> bool {
        if let Some(is_ready) = self.known_readiness(is_in_doubt) {
            return is_ready;
        }
        let mut failures = self.failures.lock().await;
        // Another client may have asked meanwhile.
        if let Some(is_ready) = self.known_readiness(is_in_doubt) {
            return is_ready;
        }
        let is_ready = !failures.note(self.agent.admit_clients().await);
        self.last_check.send_replace(Some((Instant::now(), is_ready)));
        is_ready
    }

    /// Returns false if the guest's kernel lacks the firewall, or its agent is from an older
    /// snapshot.
    pub async fn is_ready(&self) -> bool {
        self.check(false).await
    }

    /// Call this when a client gets no response. The user may have flushed the rules, or inserted
    /// others before them.
    pub async fn restore_rules(&self) {
        self.check(true).await;
    }

    /// The client's source address as the guest sees it. It is the gateway's if the guest could not
    /// reply to the real one.
    async fn source_of(&self, client: SocketAddr, target: SocketAddr) -> SocketAddr {
        if client.ip().is_loopback() {
            return (HOST_LOOPBACK, 0).into();
        }
        let is_of_the_family = client.is_ipv4() == target.is_ipv4();
        if is_of_the_family && self.agent.leads_to_the_host(client.ip()).await.unwrap_or(false) {
            return client;
        }
        let gateway: IpAddr = if target.is_ipv4() { GATEWAY.into() } else { GATEWAY_IPV6.into() };
        (gateway, 0).into()
    }

    /// `None` if the agent must carry this client.
    pub async fn request_for(&self, route: &Route, client: SocketAddr) -> Option<DialRequest> {
        let is_local = client.ip().is_loopback();
        let target = if is_local { route.for_local_clients } else { route.for_remote_clients }?;
        if !self.is_ready().await {
            return None;
        }
        Some(DialRequest { source: self.source_of(client, target).await, target })
    }

    /// Returns once the guest has accepted. The stream then takes the client's socket.
    pub async fn dial(&self, request: DialRequest) -> io::Result<UnixStream> {
        let mut stack = UnixStream::connect(&self.socket).await?;
        stack.write_all(&request.to_bytes()).await?;
        stack.read_u8().await.map(|_| stack)
    }

    /// Returns a socket that exchanges datagrams with the guest.
    pub async fn converse(&self, request: DialRequest) -> io::Result<UnixDatagram> {
        let (ours, theirs) = UnixDatagram::pair()?;
        request.send_with(UnixStream::connect(&self.socket).await?, theirs).map(|()| ours)
    }
}

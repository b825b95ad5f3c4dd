//! Gives the host's clients to the guest's network device, so that they keep their addresses, and their
//! bytes pass neither the supervisor nor the agent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use slipway_net::{DialRequest, GATEWAY, GATEWAY_IPV6, HOST_LOOPBACK};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::sync::Mutex;

use crate::agent::Agent;
use crate::engine::Route;
use crate::supervisor::retry::FailureLog;

pub struct Device {
    /// Where the network stack takes requests.
    socket: PathBuf,
    agent: Agent,
    /// The guest's firewall has the rules for our clients.
    admits_clients: AtomicBool,
    /// Locked while the agent is asked for those.
    failures: Mutex<FailureLog>,
}

impl Device {
    pub fn new(socket: PathBuf, agent: Agent) -> Self {
        let failures = FailureLog::new("forward ports by the network device").into();
        Self { socket, agent, admits_clients: false.into(), failures }
    }

    /// For when the guest or its engine may have started again.
    pub fn forget_rules(&self) {
        self.admits_clients.store(false, Ordering::Relaxed);
    }

    /// It is not if the guest's kernel lacks the firewall, or its agent is from an older snapshot.
    pub async fn is_ready(&self) -> bool {
        if !self.admits_clients.load(Ordering::Relaxed) {
            let mut failures = self.failures.lock().await;
            if !self.admits_clients.load(Ordering::Relaxed) {
                let has_failed = failures.note(self.agent.admit_clients().await);
                self.admits_clients.store(!has_failed, Ordering::Relaxed);
                return !has_failed;
            }
        }
        true
    }

    /// The address that the guest sees a client come from. It is the gateway's if the guest could not
    /// answer the client's own.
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
        self.is_ready().await.then_some(())?;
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

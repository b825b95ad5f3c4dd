//! Connects each client of one forwarded port to the guest, along the port's route.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_guest::protocol::Target;
use slipway_net::{DialRequest, KEEP_ALIVE};
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::device::Device;
use crate::agent::Agent;
use crate::engine::Route;
use crate::model::ports::Protocol;
use crate::platform::sockets::Peers;
use crate::supervisor::sleep::Sleep;
use crate::supervisor::{descriptors, forward};

/// Limits concurrent connects, since a burst would overflow the server's or the agent's backlog.
const DIALS_AT_ONCE: usize = 32;
/// A dial that a firewall drops must not keep the others waiting.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// The time for which Linux retransmits a SYN.
const DIAL_TIMEOUT: Duration = Duration::from_secs(127);

pub struct Carrier {
    route: Route,
    /// Not set on a backend whose device takes no clients.
    device: Option<Arc<Device>>,
    agent: Agent,
    pub sleep: Sleep,
    turns: Semaphore,
}

impl Carrier {
    pub fn new(route: Route, device: Option<Arc<Device>>, agent: Agent, sleep: Sleep) -> Self {
        Self { route, device, agent, sleep, turns: Semaphore::new(DIALS_AT_ONCE) }
    }

    /// `None` if the agent carries this client.
    pub async fn by_device(&self, client: SocketAddr) -> Option<(&Device, DialRequest)> {
        let device = self.device.as_deref()?;
        Some((device, device.request_for(&self.route, client).await?))
    }

    pub async fn by_agent(&self, client: SocketAddr, protocol: Protocol) -> Result<UnixStream> {
        let mut target = match protocol {
            Protocol::Tcp => Target::Tcp(self.route.for_the_agent),
            Protocol::Udp => Target::Udp(self.route.for_the_agent),
        };
        if let Some(pid) = self.route.process {
            target = Target::FromProcess(pid, target.into());
        }
        if !client.ip().is_loopback() {
            target = Target::ForRemoteClient(target.into());
        }
        descriptors::check_room()?;
        self.agent.connect(target).await
    }

    /// Returns when the connection has ended.
    async fn carry(&self, client: TcpStream, address: SocketAddr) -> Result<()> {
        let turn = self.turns.acquire().await?;
        let Some((device, request)) = self.by_device(address).await else {
            let guest = self.by_agent(address, Protocol::Tcp).await?;
            drop(turn);
            forward::join(client.into_split(), guest).await;
            return Ok(());
        };
        let mut dial = pin!(device.dial(request));
        let mut outcome = timeout(LONGEST_TURN, &mut dial).await;
        drop(turn);
        let start = Instant::now();
        while outcome.is_err() && start.elapsed() < DIAL_TIMEOUT {
            device.restore_rules().await;
            outcome = timeout(LONGEST_TURN, &mut dial).await;
        }
        let mut stack = outcome??;
        let _ = SockRef::from(&client).set_tcp_keepalive(&KEEP_ALIVE);
        slipway_net::hand_over(&stack, client)?;
        let _ = stack.read_u8().await;
        Ok(())
    }

    /// A client waits for the machine to wake for no longer than `wait_limit`.
    pub async fn serve_tcp(
        self: Arc<Self>,
        listener: TcpListener,
        peers: Peers,
        wait_limit: Duration,
    ) {
        loop {
            let (client, address) = forward::persistently(|| listener.accept()).await;
            let _ = client.set_nodelay(true);
            if peers.include(address) && descriptors::check_room().is_ok() {
                let carrier = Arc::clone(&self);
                let work = async move {
                    if let Err(cause) = carrier.carry(client, address).await {
                        tracing::debug!("a client is turned away: {cause:#}");
                    }
                };
                tokio::spawn(forward::while_awake(self.sleep.clone(), wait_limit, work));
            }
        }
    }
}

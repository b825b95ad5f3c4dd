//! Gives the clients of Docker's published ports to the guest's network card, so that their bytes pass
//! neither the supervisor nor the agent. A client that the card does not take goes by vsock.

use std::io;
use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use slipway_net::{HOST_LOOPBACK, KEEP_ALIVE};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;

use crate::engine::EngineApi;

/// Docker's own rule leads such a packet to the container. Of ours, one keeps Docker from dropping it for
/// its loopback address, and one has it come from the network's gateway, as a client of Docker's proxy does.
const ADD_RULES: &str = r#"ensure() { iptables -w -C "$@" 2>/dev/null || iptables -w -I "$@"; }
    iptables -w -C PREROUTING -t nat -m addrtype --dst-type LOCAL -j DOCKER
    ensure PREROUTING -t raw -i eth0 -s "$1" -j ACCEPT
    ensure POSTROUTING -t nat -s "$1" -j MASQUERADE
    echo added"#;
/// Or the last of a burst would seem to get no answer.
const DIALS_AT_ONCE: usize = 32;
/// A firewall of the user's may drop the packets without a word.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Rules {
    Unknown,
    /// They are being added, or cannot be.
    Absent,
    Present,
}

pub struct Inbound {
    socket: PathBuf,
    api: EngineApi,
    rules: Mutex<Rules>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Inbound {
    pub fn new(socket: PathBuf, api: EngineApi) -> Arc<Self> {
        Arc::new(Self { socket, api, rules: Mutex::new(Rules::Unknown) })
    }

    /// For when the guest or its engine may have started again.
    pub fn forget_rules(&self) {
        *lock(&self.rules) = Rules::Unknown;
    }

    /// Returns at once.
    pub fn add_rules(self: &Arc<Self>) {
        let mut rules = lock(&self.rules);
        if *rules != Rules::Unknown {
            return;
        }
        *rules = Rules::Absent;
        let this = Arc::clone(self);
        tokio::spawn(async move {
            let script = this.api.engine.script(ADD_RULES, &[&HOST_LOOPBACK.to_string()]);
            match this.api.agent.run(script).await {
                Ok(said) if said.trim() == "added" => {
                    tracing::info!("published ports go by the network card");
                    *lock(&this.rules) = Rules::Present;
                }
                other => tracing::info!("published ports go by vsock: {other:.500?}"),
            }
        });
    }
}

/// One published port.
pub struct InboundPort {
    inbound: Arc<Inbound>,
    target: SocketAddrV4,
    turns: Semaphore,
    last_silence: Mutex<Option<Instant>>,
}

impl InboundPort {
    pub fn new(inbound: Arc<Inbound>, target: SocketAddrV4) -> Self {
        Self {
            inbound,
            target,
            turns: Semaphore::new(DIALS_AT_ONCE),
            last_silence: Mutex::default(),
        }
    }

    /// Returns once the container has accepted.
    async fn dial(&self) -> io::Result<UnixStream> {
        let mut stack = UnixStream::connect(&self.inbound.socket).await?;
        stack.write_all(&slipway_net::dial_request(self.target)).await?;
        stack.read_u8().await.map(|_| stack)
    }

    fn is_silent(&self) -> bool {
        lock(&self.last_silence).is_some_and(|own| own.elapsed() < PAUSE_AFTER_SILENCE)
    }

    async fn hand_over(&self, client: &TcpStream) -> Option<UnixStream> {
        let _turn = self.turns.acquire().await.ok()?;
        if self.is_silent() || *lock(&self.inbound.rules) != Rules::Present {
            return None;
        }
        let Ok(stack) = tokio::time::timeout(ANSWER_TIMEOUT, self.dial()).await else {
            tracing::debug!("{} does not answer on the network card", self.target);
            if !self.is_silent() {
                *lock(&self.last_silence) = Some(Instant::now());
                // They may have been flushed.
                self.inbound.forget_rules();
                self.inbound.add_rules();
            }
            return None;
        };
        let _ = SockRef::from(client).set_tcp_keepalive(&KEEP_ALIVE);
        stack.and_then(|own| slipway_net::hand_over(&own, client).map(|()| own)).ok()
    }

    /// Returns when the connection has ended, or with the client if that must go by vsock.
    pub async fn carry(&self, client: TcpStream) -> Option<TcpStream> {
        let Some(mut stack) = self.hand_over(&client).await else { return Some(client) };
        drop(client);
        let _ = stack.read_u8().await;
        None
    }
}

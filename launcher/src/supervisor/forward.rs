//! Forwards the host's stream connections into the guest.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use slipway_guest::protocol::Target;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::descriptors;
use super::retry::FailureLog;
use super::sleep::Sleep;
use crate::agent::Agent;
use crate::platform::sockets::BUFFER_BYTES;

const DIALS_AT_ONCE: usize = 32;

/// Retries `attempt` until it succeeds. `accept` fails temporarily when file descriptors run out.
pub async fn persistently<T, F: Future<Output = io::Result<T>>>(
    mut attempt: impl FnMut() -> F,
) -> T {
    let mut failures = FailureLog::new("accept a client");
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(cause) => failures.note(Err(cause.into())),
        };
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Connects to one socket in the guest. It limits concurrent connects, since vsock resets a stream
/// when the agent's backlog is full.
pub struct Dialer {
    agent: Agent,
    target: Target,
    turns: Semaphore,
}

impl Dialer {
    pub fn new(agent: Agent, target: Target) -> Self {
        Self { agent, target, turns: Semaphore::new(DIALS_AT_ONCE) }
    }

    pub async fn dial(&self) -> Result<UnixStream> {
        let _turn = self.turns.acquire().await?;
        descriptors::check_room()?;
        self.agent.connect(self.target.clone()).await
    }
}

pub async fn serve_unix(listener: UnixListener, agent: Agent, target: Target, sleep: Sleep) {
    let dialer = Arc::new(Dialer::new(agent, target));
    loop {
        let (client, _) = persistently(|| listener.accept()).await;
        if descriptors::check_room().is_ok() {
            let work = relay(client.into_split(), Arc::clone(&dialer));
            tokio::spawn(while_awake(sleep.clone(), Duration::MAX, work));
        }
    }
}

/// Runs `work` with a lease. Drops it, and so its client, if waking takes longer than `wait_limit`.
pub(super) async fn while_awake(
    sleep: Sleep,
    wait_limit: Duration,
    work: impl Future<Output = ()>,
) {
    let mut waking = pin!(sleep.lease());
    let Ok(_lease) = tokio::time::timeout(wait_limit, &mut waking).await else {
        drop(work);
        return drop(waking.await);
    };
    work.await
}

async fn relay(client: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin), dialer: Arc<Dialer>) {
    match dialer.dial().await {
        Ok(guest) => join(client, guest).await,
        Err(cause) => tracing::debug!("a client is turned away: {cause:#}"),
    }
}

pub async fn join(host: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin), guest: UnixStream) {
    let (from_guest, to_guest) = guest.into_split();
    // A server may respond and stop reading, so each direction runs until its own end.
    tokio::join!(pump(host.0, to_guest), pump(from_guest, host.1));
}

pub async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let mut buffer = Vec::new();
    while refill(&mut buffer, &mut from).await.is_ok_and(|count| count > 0)
        && to.write_all(&buffer).await.is_ok()
    {}
    let _ = to.shutdown().await;
}

/// Frees the buffer while there is nothing to read, so that an idle connection holds none.
async fn refill(buffer: &mut Vec<u8>, from: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
    buffer.clear();
    poll_fn(|context| {
        buffer.reserve_exact(BUFFER_BYTES);
        let read = pin!(from.read_buf(buffer)).poll(context);
        if read.is_pending() {
            *buffer = Vec::new();
        }
        read
    })
    .await
}

#[cfg(test)]
mod tests {
    use slipway_guest::protocol::{self, Reply};

    use super::*;

    #[tokio::test]
    async fn a_connection_holds_no_buffer_while_it_waits() {
        let (mut client, mut ours) = tokio::io::duplex(64);
        let mut buffer = Vec::new();
        for _ in 0..2 {
            client.write_all(b"some").await.unwrap();
            refill(&mut buffer, &mut ours).await.unwrap();
            assert_eq!(buffer, b"some");
            let more = refill(&mut buffer, &mut ours);
            assert!(tokio::time::timeout(Duration::ZERO, more).await.is_err());
            assert_eq!(buffer.capacity(), 0);
        }
    }

    #[tokio::test]
    async fn a_client_that_cannot_wait_is_let_go_and_the_machine_is_still_wanted() {
        let sleep = Sleep::new(Some(Duration::ZERO));
        assert!(sleep.begin());
        let (mut client, ours) = UnixStream::pair().unwrap();
        let dialer = Dialer::new(Agent { socket: "absent".into() }, Target::Unix("/engine".into()));
        let limit = Duration::from_millis(1);
        let relay = tokio::spawn(while_awake(
            sleep.clone(),
            limit,
            relay(ours.into_split(), dialer.into()),
        ));
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        assert!(sleep.has_leases());
        sleep.end();
        relay.await.unwrap();
        assert!(!sleep.has_leases());
    }

    #[tokio::test]
    async fn a_burst_reaches_the_agent_a_few_at_a_time() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("agent");
        let listener = UnixListener::bind(&socket).unwrap();
        let dialer = Arc::new(Dialer::new(Agent { socket }, Target::Unix("/engine".into())));
        let mut dials = tokio::task::JoinSet::new();
        for dialer in vec![dialer; 3 * DIALS_AT_ONCE] {
            dials.spawn(async move { dialer.dial().await.is_ok() });
        }
        let mut streams = Vec::new();
        for round in 0..3 {
            for _ in 0..DIALS_AT_ONCE {
                streams.push(listener.accept().await.unwrap().0);
            }
            let one_more = listener.accept();
            assert!(tokio::time::timeout(Duration::from_millis(50), one_more).await.is_err());
            for stream in &mut streams[round * DIALS_AT_ONCE..] {
                stream.write_all(&protocol::encode(&Reply::Connected).unwrap()).await.unwrap();
            }
        }
        assert_eq!(dials.join_all().await, [true; 3 * DIALS_AT_ONCE]);
    }
}

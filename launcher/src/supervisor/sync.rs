//! Keeps the guest in step with the host: its clock, its time zone, its view of the shares, and the
//! host's sockets.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use slipway_guest::protocol::{Command, Request};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Semaphore, watch};

use super::phase::Phase;
use super::retry::{FailureLog, forever};
use super::{blocking, descriptors, forward};
use crate::agent::{Agent, Input};
use crate::platform::host;

const CLOCK_INTERVAL: Duration = Duration::from_secs(10);
/// A clock that was wrong may keep drifting.
const DRIFTING_CLOCK_INTERVAL: Duration = Duration::from_secs(2);
/// In microseconds. A smaller error is not worth a jump.
const CLOCK_TOLERANCE: i64 = 100_000;
/// The limit of concurrent clients per host socket. Further clients wait.
const MAX_CLIENTS: usize = 256;

/// The smallest offset by which the guest's clock is behind, given the host's time before and after
/// reading it.
fn clock_error(before: i64, guest: i64, after: i64) -> i64 {
    guest.clamp(before, after.max(before)).saturating_sub(guest)
}

/// A guest's clock stands still while the host sleeps, and while the guest is saved.
pub struct Clock {
    /// The lock keeps one error from being corrected twice.
    agent: Mutex<Agent>,
}

impl Clock {
    pub fn new(agent: Agent) -> Self {
        Self { agent: agent.into() }
    }

    /// Corrects the guest's clock, and returns whether it was wrong.
    pub async fn set(&self) -> Result<bool> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let agent = self.agent.lock().await;
        let error = clock_error(now(), agent.clock(0).await?, now());
        let is_wrong = error.saturating_abs() > CLOCK_TOLERANCE;
        if is_wrong {
            agent.clock(error).await?;
        }
        Ok(is_wrong)
    }

    pub async fn keep(self: Arc<Self>) {
        forever("set the guest's clock", || async {
            loop {
                let interval =
                    if self.set().await? { DRIFTING_CLOCK_INTERVAL } else { CLOCK_INTERVAL };
                tokio::time::sleep(interval).await;
            }
        })
        .await;
    }
}

/// `known` is the time zone that the guest boots with, or `None` for a resumed guest.
pub async fn keep_time_zone(
    agent: Agent,
    mut known: Option<Vec<u8>>,
    mut phases: watch::Receiver<Phase>,
) {
    let mut failures = FailureLog::new("set the guest's time zone");
    let mut has_run = false;
    while !matches!(tokio::time::timeout(CLOCK_INTERVAL, phases.changed()).await, Ok(Err(_))) {
        let phase = *phases.borrow_and_update();
        // A reboot brings back the zone of the initramfs, which may be out of date.
        if phase == Phase::Starting && has_run {
            known = None;
        }
        if phase != Phase::Running {
            continue;
        }
        has_run = true;
        let zone = blocking::look_up(host::time_zone).await.flatten();
        if let Some(zone) = zone.filter(|zone| Some(zone) != known.as_ref()) {
            let script = "cat >/etc/localtime.new && mv /etc/localtime.new /etc/localtime";
            let argv = ["sh", "-c", script].map(String::from).into();
            let set = agent.feed(Command { argv, ..Command::default() }, Input::bytes(&zone)).await;
            let has_failed = failures.note(set.map(drop));
            known = if has_failed { None } else { Some(zone) };
        }
    }
}

pub async fn replay_changes(agent: Agent, share: slipway_share::Config) {
    forever("pass on a share's changes", || async {
        let mut guest = agent.open(Request::Replay(share.tag.clone())).await?;
        let changes = UnixStream::connect(&share.changes_socket).await?;
        let (mut from_guest, to_guest) = guest.split();
        tokio::select! {
            () = forward::pump(changes, to_guest) => Ok(()),
            _ = from_guest.read_u8() => Ok(()),
        }
    })
    .await;
}

/// Uses `request` to accept clients in the guest, and connects each to a socket from `dial`.
pub async fn serve_guests_clients<F>(agent: Agent, request: Request, dial: impl Fn() -> F)
where
    F: Future<Output = Option<UnixStream>> + Send + 'static,
{
    let room = Arc::new(Semaphore::new(MAX_CLIENTS));
    let serve = || async {
        loop {
            let turn = Arc::clone(&room).acquire_owned().await?;
            let client = agent.open(request.clone()).await?;
            descriptors::check_room()?;
            let server = dial();
            tokio::spawn(async move {
                if let Some(server) = server.await {
                    forward::join(server.into_split(), client).await;
                }
                drop(turn);
            });
        }
    };
    forever("carry a socket of the host", serve).await;
}

pub async fn forward_ssh_agent(agent: Agent, socket: Option<PathBuf>) {
    let dial = || {
        let socket = socket.clone();
        async move { UnixStream::connect(socket?).await.ok() }
    };
    serve_guests_clients(agent, Request::AwaitSshAgentClient, dial).await;
}

#[cfg(test)]
mod tests {
    use slipway_guest::protocol::{self, Hello, Reply};
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixListener;

    use super::*;
    use crate::agent::read_message;

    #[expect(clippy::print_stderr, reason = "a skipped test says so")]
    #[tokio::test]
    async fn the_time_zone_is_set_again_after_a_reboot() {
        let Some(zone) = host::time_zone() else {
            return eprintln!("SKIPPED: the host has no time zone.");
        };
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("agent");
        let listener = UnixListener::bind(&socket).unwrap();
        let phase = watch::Sender::new(Phase::Starting);
        tokio::spawn(keep_time_zone(Agent { socket }, Some(zone.clone()), phase.subscribe()));
        for next in [Phase::Running, Phase::Starting] {
            phase.send_replace(next);
            let request = tokio::time::timeout(Duration::from_millis(200), listener.accept());
            assert!(request.await.is_err(), "the guest has booted with the host's zone");
        }
        phase.send_replace(Phase::Running);
        let request = tokio::time::timeout(CLOCK_INTERVAL * 3, listener.accept());
        let (mut stream, _) = request.await.unwrap().unwrap();
        let _: Hello = read_message(&mut stream).await.unwrap();
        let mut sent = vec![0; zone.len()];
        stream.read_exact(&mut sent).await.unwrap();
        stream.write_all(&protocol::encode(&Reply::Exited(0)).unwrap()).await.unwrap();
        assert_eq!(sent, zone);
    }

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_clock() {
        assert_eq!(clock_error(1000, 1500, 9000), 0);
        assert_eq!(clock_error(1000, 400, 1010), 600);
        assert_eq!(clock_error(1000, 2000, 1010), -990);
        assert_eq!(clock_error(1000, i64::MIN, 900), i64::MAX);
    }
}

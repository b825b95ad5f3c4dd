//! How commands talk to a supervisor, in the framing of the agent's protocol.
//!
//! A supervisor outlives an upgrade, so these messages only ever gain fields.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

pub use super::phase::{Phase, Stop};
use super::ports::PortStatus;
use super::proxies::names::NamesStatus;
use crate::agent::read_message;
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::driver;
use crate::model::error::{ErrorCode, Failure};
use crate::model::ports::Protocol;
use crate::store::{Machine, Record};

/// The timeout for requests that the supervisor answers without the guest.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const SUPERVISOR_IS_GONE: [ErrorKind; 5] = [
    ErrorKind::NotFound,
    ErrorKind::ConnectionRefused,
    ErrorKind::ConnectionReset,
    ErrorKind::BrokenPipe,
    ErrorKind::UnexpectedEof,
];

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Updates the port forwards before answering, and retries ports that were in use.
    RefreshPorts,
    /// Lets the existing containers' ports move, since the sandbox is a fork and its source may
    /// hold them.
    InheritPorts,
    Stop(Stop),
    /// Reports that a cluster is running or, without credentials, that it is gone.
    Cluster(Name, Option<Credentials>),
    /// Sets the guest's clock and refreshes the ports now, since both may be stale after a restore.
    CatchUp,
    /// Saves the machine into this snapshot's directory.
    Snapshot(PathBuf),
    /// Saves only the disk, without the machine's memory, settings and keys. Fails if a client may
    /// have changed anything in the engine.
    SnapshotUnusedDisk(PathBuf),
    /// Starts a merge after a snapshot was deleted or replaced. The response does not wait for the
    /// merge.
    MergeLayers,
    /// Saves the guest's memory, and stops.
    Suspend,
    /// The response comes once the machine is awake. It stays awake until the client disconnects.
    KeepAwake,
    /// The supervisor sends the [`Phase`] now and at each change.
    FollowPhase,
}

/// The response to every request except [`Request::FollowPhase`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten, with = "phase_fields")]
    pub phase: Phase,
    pub ports: Vec<PortStatus>,
    /// Why the request has failed.
    pub error: Option<String>,
    /// The same error, with its code and hint.
    pub failure: Option<Failure>,
    /// A port of a sandbox that another program has held since the ports were last refreshed.
    pub conflict: Option<SocketAddr>,
    pub names: Option<NamesStatus>,
}

/// A phase as flags, which every release reads and writes.
mod phase_fields {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Phase;

    #[derive(Default, Serialize, Deserialize)]
    #[serde(default)]
    struct Flags {
        is_stopping: bool,
        is_asleep: bool,
        is_saving: bool,
        has_answered: bool,
    }

    pub fn serialize<S: Serializer>(phase: &Phase, to: S) -> Result<S::Ok, S::Error> {
        let flags = Flags {
            is_stopping: phase.is_stopping(),
            is_asleep: phase.is_asleep(),
            is_saving: *phase == Phase::Saving,
            has_answered: *phase != Phase::Starting,
        };
        flags.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Phase, D::Error> {
        Ok(match Flags::deserialize(from)? {
            Flags { is_stopping: true, .. } => Phase::Stopping,
            Flags { is_asleep: true, .. } => Phase::Asleep,
            Flags { is_saving: true, .. } => Phase::Saving,
            Flags { has_answered: true, .. } => Phase::Running,
            _ => Phase::Starting,
        })
    }
}

/// While a command holds this guard, the machine does not sleep and a sandbox does not expire.
pub struct Awake {
    _connection: Option<UnixStream>,
}

async fn send(machine: &Machine, request: &Request) -> std::io::Result<UnixStream> {
    // A cleaner of `/var/tmp` may have removed the link. Without it, the socket's real path is
    // tried.
    let _ = machine.link_sockets();
    let mut stream = UnixStream::connect(machine.control_socket()).await?;
    stream.write_all(&protocol::encode(request)?).await?;
    Ok(stream)
}

async fn exchange(machine: &Machine, request: &Request) -> std::io::Result<(Status, UnixStream)> {
    let mut stream = send(machine, request).await?;
    Ok((read_message(&mut stream).await?, stream))
}

/// The phases of one supervisor, as they change.
pub struct Phases(Option<UnixStream>);

impl Phases {
    pub async fn follow(machine: &Machine) -> Self {
        Self(send(machine, &Request::FollowPhase).await.ok())
    }

    /// The first call gives the current phase. `None` means that the supervisor is gone.
    pub async fn next(&mut self) -> Option<Phase> {
        read_message(self.0.as_mut()?).await.ok()
    }

    /// Returns at the next phase, when the supervisor exits, or after `limit`.
    pub async fn until_change(&mut self, limit: Duration) {
        // A supervisor that is only starting, or that belongs to an older release, sends no phases.
        if let Ok(None) = timeout(limit, self.next()).await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// `None` if the machine has no supervisor. It fails if the supervisor does not answer.
pub async fn status(machine: &Machine) -> Result<Option<Status>> {
    match ask(machine, Request::Status).await {
        Ok(status) => Ok(Some(status)),
        Err(cause) if ErrorCode::of(&cause) == ErrorCode::NotRunning => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// Does nothing if the machine is not running or does not respond. The caller's next request
/// reports that.
pub async fn keep_awake(machine: &Machine) -> Awake {
    let record = Record::load(machine).ok().flatten();
    let record =
        record.filter(|record| machine.policy.is_temporary || record.spec.idle_sleep.0.is_some());
    let Some(record) = record.filter(|_| !machine.is_left_to_sleep) else {
        return Awake { _connection: None };
    };
    let limit = driver::stall_timer(&record).limit;
    match timeout(limit, exchange(machine, &Request::KeepAwake)).await {
        Ok(Ok((_, connection))) => Awake { _connection: Some(connection) },
        _ => Awake { _connection: None },
    }
}

pub async fn ask(machine: &Machine, request: Request) -> Result<Status> {
    let is_quick = matches!(request, Request::Status | Request::Stop(_));
    let limit = if is_quick { ANSWER_TIMEOUT } else { Duration::MAX };
    let Ok(answer) = timeout(limit, exchange(machine, &request)).await else {
        bail!(unresponsive(machine, "the machine's supervisor"));
    };
    let hint = || format!("start it with `{}`", machine.command("up"));
    let not_running = || Failure::new(ErrorCode::NotRunning, "the machine is not running", hint());
    match answer {
        Ok((status, _)) => Ok(status),
        // These errors would only repeat the message.
        Err(cause) if SUPERVISOR_IS_GONE.contains(&cause.kind()) => bail!(not_running()),
        Err(cause) => Err(cause).with_context(not_running),
    }
}

pub fn unresponsive(machine: &Machine, who: &str) -> Failure {
    let hint = machine.hint_for_a_hang();
    Failure::new(ErrorCode::Unresponsive, format!("{who} does not answer"), hint)
}

/// The ID of the process that listens on the control socket. The kernel reports it even if the
/// process hangs.
pub async fn supervisor_process(machine: &Machine) -> Option<Pid> {
    let stream = UnixStream::connect(machine.control_socket()).await.ok()?;
    // The ID is zero for a process in another PID namespace.
    stream.peer_cred().ok()?.pid().filter(|number| *number > 1).map(Pid::from_raw)
}

/// Sends a request to a running supervisor, and returns the request's failure as an error.
pub async fn demand(machine: &Machine, request: Request) -> Result<()> {
    let Ok(status) = ask(machine, request).await else {
        // A supervisor that still answers has not understood the request.
        ask(machine, Request::Status).await?;
        let cause = "the machine is run by an older Slipway";
        let hint = format!("run `{}`", machine.command("restart"));
        bail!(Failure::new(ErrorCode::NeedsRestart, cause, hint));
    };
    if let Some(failure) = status.failure {
        bail!(Failure { hint: machine.qualify_commands(&failure.hint), ..failure });
    }
    status.error.map_or(Ok(()), |cause| bail!(cause))
}

/// The host's address for a TCP address of the guest. `what` names it in an error.
pub async fn forwarded(machine: &Machine, in_guest: SocketAddr, what: &str) -> Result<SocketAddr> {
    let ports = ask(machine, Request::RefreshPorts).await?.ports;
    let port =
        ports.iter().find(|port| port.guest_address == in_guest && port.protocol == Protocol::Tcp);
    let port = port.with_context(|| format!("nothing publishes {what} at {in_guest}"))?;
    match &port.error {
        Some(cause) => {
            let cause = format!("cannot forward {what} to {}: {cause}", port.address);
            bail!(Failure::new(ErrorCode::PortUnavailable, cause, ""))
        }
        None => Ok(port.address),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stop_request_keeps_its_bytes() {
        assert_eq!(
            serde_json::to_string(&Request::Stop(Stop::Cleanly)).unwrap(),
            r#"{"stop":"cleanly"}"#
        );
        assert_eq!(
            serde_json::to_string(&Request::Stop(Stop::AtOnce)).unwrap(),
            r#"{"stop":"at_once"}"#
        );
    }

    #[test]
    fn a_status_keeps_the_fields_of_earlier_releases() {
        let earlier =
            json!({"is_stopping": true, "has_answered": true, "ports": [], "error": "why"});
        let status: Status = serde_json::from_value(earlier.clone()).unwrap();
        assert_eq!((status.phase, status.error.as_deref()), (Phase::Stopping, Some("why")));
        let written = json!(status);
        for (key, value) in earlier.as_object().unwrap() {
            assert_eq!(&written[key], value);
        }
    }
}

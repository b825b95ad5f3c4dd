//! How commands talk to a supervisor, in the framing of the agent's protocol.
//!
//! A newer command must be able to stop an older supervisor, so these messages only ever gain fields.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, watch};

use super::balancers::Balancers;
use super::forward;
use super::names::{NameProxy, NamesStatus};
use super::ports::{PortStatus, Ports};
use super::saving::Saver;
use super::sleep::Sleep;
use super::sync::Clock;
use crate::agent::read_message;
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::driver;
use crate::model::error::{self, ErrorCode, Failure};
use crate::model::ports::Protocol;
use crate::store::{Machine, Record};

/// For a request that the supervisor answers without the guest.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const SUPERVISOR_IS_GONE: [ErrorKind; 5] = [
    ErrorKind::NotFound,
    ErrorKind::ConnectionRefused,
    ErrorKind::ConnectionReset,
    ErrorKind::BrokenPipe,
    ErrorKind::UnexpectedEof,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cleanly,
    AtOnce,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Brings the forwarded ports up to date first, and tries again those that were taken.
    RefreshPorts,
    /// The sandbox is a fork, whose source may have the ports of its containers.
    InheritPorts,
    Stop(Stop),
    /// This cluster is running, or with no credentials is gone.
    Cluster(Name, Option<Credentials>),
    /// Sets the guest's clock and the ports now, as they may be long out of date after a restore.
    CatchUp,
    /// Saves the machine into this snapshot's directory.
    Snapshot(PathBuf),
    /// A snapshot has been deleted or replaced. It is answered before the layers are merged.
    MergeLayers,
    /// Saves the guest's memory, and stops.
    Suspend,
    /// Is answered once the machine is awake, which it stays until the asker hangs up.
    KeepAwake,
}

/// The answer to every request.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub is_stopping: bool,
    /// The guest has answered since it last booted. An older supervisor does not say.
    #[serde(default)]
    pub has_answered: bool,
    pub ports: Vec<PortStatus>,
    /// Why the request has failed.
    pub error: Option<String>,
    /// A port of a sandbox that another program has had, since the ports were last refreshed.
    pub conflict: Option<SocketAddr>,
    #[serde(default)]
    pub is_asleep: bool,
    pub names: Option<NamesStatus>,
}

/// The machine does not sleep, and a sandbox does not expire, while a command has this.
pub struct Awake {
    _connection: Option<UnixStream>,
}

async fn exchange(machine: &Machine, request: &Request) -> std::io::Result<(Status, UnixStream)> {
    let mut stream = UnixStream::connect(machine.control_socket()).await?;
    stream.write_all(&protocol::encode(request)?).await?;
    Ok((read_message(&mut stream).await?, stream))
}

/// Does nothing for a machine that is not running, or does not answer. What comes next will say so.
pub async fn keep_awake(machine: &Machine) -> Awake {
    let record = Record::load(machine).ok().flatten();
    let record = record.filter(|record| machine.is_sandbox || record.spec.idle_sleep.0.is_some());
    let Some(record) = record.filter(|_| !machine.is_left_to_sleep) else {
        return Awake { _connection: None };
    };
    let answer = tokio::time::timeout(
        driver::stall_timer(&record).limit,
        exchange(machine, &Request::KeepAwake),
    );
    Awake { _connection: answer.await.ok().and_then(Result::ok).map(|own| own.1) }
}

pub async fn ask(machine: &Machine, request: Request) -> Result<Status> {
    let is_quick = matches!(request, Request::Status | Request::Stop(_));
    let limit = if is_quick { ANSWER_TIMEOUT } else { Duration::MAX };
    let Ok(answer) = tokio::time::timeout(limit, exchange(machine, &request)).await else {
        bail!(unresponsive(machine, "the machine's supervisor"));
    };
    let hint = || format!("start it with `{}`", machine.command("up"));
    let not_running = || Failure::new(ErrorCode::NotRunning, "the machine is not running", hint());
    match answer {
        Ok((status, _)) => Ok(status),
        // These only say the same again.
        Err(cause) if SUPERVISOR_IS_GONE.contains(&cause.kind()) => bail!(not_running()),
        Err(cause) => Err(cause).with_context(not_running),
    }
}

pub fn unresponsive(machine: &Machine, who: &str) -> Failure {
    let hint = machine.hint_for_a_hang();
    Failure::new(ErrorCode::Unresponsive, format!("{who} does not answer"), hint)
}

/// The system's word for who listens at the control socket, even if that does not answer.
pub async fn supervisor_process(machine: &Machine) -> Option<Pid> {
    let stream = UnixStream::connect(machine.control_socket()).await.ok()?;
    // It is zero for a process of another namespace.
    stream.peer_cred().ok()?.pid().filter(|number| *number > 1).map(Pid::from_raw)
}

/// For a request that can fail, to a supervisor that is running.
pub async fn demand(machine: &Machine, request: Request) -> Result<()> {
    let Ok(status) = ask(machine, request).await else {
        bail!(
            "the machine has stopped, or is run by an older Slipway; `{}` mends both",
            machine.command("restart")
        );
    };
    match status.error {
        None => Ok(()),
        Some(cause) if status.is_stopping => {
            let hint = format!("start it again with `{}`", machine.command("up"));
            bail!(Failure::new(ErrorCode::NotRunning, cause, hint))
        }
        Some(cause) => bail!(cause),
    }
}

/// The host's address for a TCP address of the guest. `what` names it in an error.
pub async fn forwarded(machine: &Machine, in_guest: SocketAddr, what: &str) -> Result<SocketAddr> {
    let ports = ask(machine, Request::RefreshPorts).await?.ports;
    let port =
        ports.iter().find(|port| port.guest_address == in_guest && port.protocol == Protocol::Tcp);
    let port = port.with_context(|| format!("nothing publishes {what} at {in_guest}"))?;
    match &port.error {
        Some(cause) => bail!("cannot forward {what} to {}: {cause}", port.address),
        None => Ok(port.address),
    }
}

/// A firmer request is never softened by a later one.
pub(super) fn ask_to_stop(stop: &watch::Sender<Option<Stop>>, how: Stop) {
    stop.send_modify(|wanted| *wanted = (*wanted).max(Some(how)));
}

/// All that requests act on.
pub(super) struct Controls {
    pub ports: Arc<Ports>,
    pub balancers: Arc<Balancers>,
    pub clock: Arc<Clock>,
    pub saver: Arc<Saver>,
    pub merge_wanted: Arc<Notify>,
    pub sleep: Sleep,
    pub names: Option<Arc<NameProxy>>,
    pub stop: watch::Sender<Option<Stop>>,
}

impl Controls {
    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let (stream, _) = forward::persistently(|| listener.accept()).await;
            tokio::spawn(Arc::clone(&self).answer(stream));
        }
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> Result<()> {
        let request = read_message(&mut stream).await?;
        let suspends = matches!(request, Request::Suspend);
        let lease = match request {
            Request::KeepAwake => Some(self.sleep.lease().await),
            _ => None,
        };
        let failure = self.obey(request).await.err();
        let must_stop = suspends && failure.is_none();
        let has_lost_guest = failure.as_ref().is_some_and(|own| own.is::<driver::Stopped>());
        let status = Status {
            is_stopping: has_lost_guest || self.stop.borrow().is_some(),
            has_answered: self.clock.has_been_read.load(Ordering::Relaxed),
            ports: self.ports.status(),
            error: failure.as_ref().map(error::describe),
            conflict: *self.ports.conflict(),
            is_asleep: self.sleep.is_asleep(),
            names: self.names.as_ref().map(|own| own.status()),
        };
        let answered = async { stream.write_all(&protocol::encode(&status)?).await }.await;
        if must_stop {
            ask_to_stop(&self.stop, Stop::AtOnce);
        }
        if lease.is_some() {
            let _ = stream.read_u8().await;
        }
        Ok(answered?)
    }

    async fn obey(&self, request: Request) -> Result<()> {
        match request {
            Request::Status | Request::KeepAwake => {}
            Request::RefreshPorts => {
                *self.ports.conflict() = None;
                let _ = self.ports.refresh().await;
            }
            Request::InheritPorts => self.ports.inherit().await?,
            Request::Stop(how) => ask_to_stop(&self.stop, how),
            Request::Cluster(name, credentials) => self.balancers.set(name, credentials).await,
            Request::CatchUp => {
                tokio::try_join!(self.clock.set(), self.ports.refresh()).map(drop)?
            }
            Request::Snapshot(target) => self.saver.snapshot(target).await?,
            Request::MergeLayers => self.merge_wanted.notify_one(),
            Request::Suspend => self.saver.suspend().await?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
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
}

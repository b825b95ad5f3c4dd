//! How commands talk to a supervisor, in the framing of the agent's protocol.
//!
//! A newer command must be able to stop an older supervisor, so these messages only ever gain fields.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use slipway_guest::protocol;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::balancers::Balancers;
use super::forward;
use super::ports::{PortStatus, Ports, Protocol};
use crate::agent::read_message;
use crate::cluster::Credentials;
use crate::config::values::Name;
use crate::machine::Machine;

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
    Stop(Stop),
    /// This cluster is running, or with no credentials is gone.
    Cluster(Name, Option<Credentials>),
}

/// The answer to every request.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub is_stopping: bool,
    pub ports: Vec<PortStatus>,
}

pub async fn ask(machine: &Machine, request: Request) -> Result<Status> {
    let exchange = async {
        let mut stream = UnixStream::connect(machine.control_socket()).await?;
        stream.write_all(&protocol::encode(&request)?).await?;
        read_message(&mut stream).await
    };
    exchange.await.with_context(|| {
        format!("the machine is not running; start it with `{}`", machine.command("up"))
    })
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

pub(super) async fn serve(
    listener: UnixListener,
    ports: Arc<Ports>,
    balancers: Arc<Balancers>,
    stop: watch::Sender<Option<Stop>>,
) {
    loop {
        let (mut stream, _) = forward::persistently(|| listener.accept()).await;
        let (ports, balancers, stop) = (Arc::clone(&ports), Arc::clone(&balancers), stop.clone());
        tokio::spawn(async move {
            match read_message(&mut stream).await? {
                Request::Status => {}
                Request::RefreshPorts => drop(ports.refresh().await),
                Request::Stop(how) => ask_to_stop(&stop, how),
                Request::Cluster(name, credentials) => balancers.set(name, credentials).await,
            }
            let status = Status { is_stopping: stop.borrow().is_some(), ports: ports.status() };
            stream.write_all(&protocol::encode(&status)?).await
        });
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

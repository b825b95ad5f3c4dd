//! Mirrors on the host the ports that containers publish, a cluster's API server among them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol::Target;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinHandle;

use super::{datagrams, forward};
use crate::config::values::choice;
use crate::engine_api::{Container, EngineApi};

/// Further ports are not forwarded.
const MAX_PORTS: usize = 4096;

choice!(#[derive(PartialOrd, Ord)] Protocol, "a protocol", { Tcp = "tcp", Udp = "udp" });

type Key = (SocketAddr, Protocol);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// Why the host does not have this port.
    pub error: Option<String>,
}

pub struct Ports {
    api: EngineApi,
    forwards: Mutex<BTreeMap<Key, Result<JoinHandle<()>, String>>>,
    /// Keeps an older list from being applied after a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

fn published(containers: &[Container]) -> BTreeSet<Key> {
    let ports =
        containers.iter().filter(|c| c.state == "running").flat_map(|c| c.ports.iter().flatten());
    let keys = ports.filter_map(|port| {
        Some((
            SocketAddr::new(port.ip(), port.public_port.filter(|n| *n > 0)?),
            port.protocol.parse().ok()?,
        ))
    });
    keys.take(MAX_PORTS).collect()
}

fn explain(error: &io::Error, address: SocketAddr) -> String {
    match error.kind() {
        ErrorKind::AddrInUse => {
            "another program on the host has this port; stop it, or publish another port".into()
        }
        ErrorKind::PermissionDenied => format!(
            "only root may bind this port; publish a higher one, or run `sudo sysctl \
             net.ipv4.ip_unprivileged_port_start={}`",
            address.port()
        ),
        _ => error.to_string(),
    }
}

impl Ports {
    pub fn new(api: EngineApi) -> Self {
        Self { api, forwards: Mutex::default(), refreshing: tokio::sync::Mutex::default() }
    }

    fn forwards(&self) -> MutexGuard<'_, BTreeMap<Key, Result<JoinHandle<()>, String>>> {
        self.forwards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Vec<PortStatus> {
        let status = |(&(address, protocol), forward): (&Key, &Result<_, String>)| PortStatus {
            address,
            protocol,
            error: forward.as_ref().err().cloned(),
        };
        self.forwards().iter().map(status).collect()
    }

    /// Runs for the supervisor's life, through restarts of the engine and of the guest.
    pub async fn follow_engine(self: Arc<Self>) {
        loop {
            if let Ok(mut events) = self.api.container_events().await {
                while self.refresh().await.is_ok()
                    && events.read(&mut [0; 8192]).await.is_ok_and(|count| count > 0)
                {
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let wanted = published(&self.api.containers().await?);
        let stale: Vec<_> = self
            .forwards()
            .extract_if(.., |key, forward| forward.is_err() || !wanted.contains(key))
            .collect();
        for task in stale.into_iter().filter_map(|(_, forward)| forward.ok()) {
            task.abort();
            let _ = task.await;
        }
        let mut forwards = self.forwards();
        for key in wanted {
            forwards
                .entry(key)
                .or_insert_with(|| self.open(key).map_err(|error| explain(&error, key.0)));
        }
        Ok(())
    }

    /// The host listens on the same address as the guest, so loopback stays loopback.
    fn open(&self, (address, protocol): Key) -> io::Result<JoinHandle<()>> {
        let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_reuse_address(protocol == Protocol::Tcp)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;

        let (agent, mut inside) = (self.api.agent.clone(), address);
        if address.ip().is_unspecified() {
            inside.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Ok(match protocol {
            Protocol::Tcp => {
                socket.listen(4096)?;
                tokio::spawn(forward::serve_tcp(
                    TcpListener::from_std(socket.into())?,
                    agent,
                    Target::Tcp(inside),
                ))
            }
            Protocol::Udp => tokio::spawn(datagrams::serve(
                UdpSocket::from_std(socket.into())?,
                agent,
                Target::Udp(inside),
            )),
        })
    }
}

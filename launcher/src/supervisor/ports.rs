//! Mirrors on the host the ports that containers publish, a cluster's API server among them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol::Target;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::{datagrams, forward};
use crate::config::values::choice;
use crate::engine::{EngineApi, Published};

/// Further ports are not forwarded.
const MAX_PORTS: usize = 4096;

choice!(#[derive(PartialOrd, Ord)] Protocol, "a protocol", { Tcp = "tcp", Udp = "udp" });

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub address: SocketAddr,
    pub guest_address: SocketAddr,
    pub protocol: Protocol,
    /// Why the host does not have this port.
    pub error: Option<String>,
}

type Forwards = BTreeMap<Published, Result<JoinHandle<()>, String>>;

pub struct Ports {
    api: EngineApi,
    /// Forwarded whatever the engine says.
    fixed: Option<Published>,
    forwards: Mutex<Forwards>,
    /// Keeps an older list from being applied after a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

/// Takes an address on the host, or gives the cause and the cure.
pub fn bind(address: SocketAddr, protocol: Protocol) -> Result<Socket, String> {
    let attempt = || -> io::Result<Socket> {
        let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_reuse_address(protocol == Protocol::Tcp)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        if protocol == Protocol::Tcp {
            socket.listen(4096)?;
        }
        Ok(socket)
    };
    attempt().map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            "another program on the host has this port; stop it, or choose another port".into()
        }
        ErrorKind::AddrNotAvailable => {
            "the host has no such address; choose one that it has".into()
        }
        ErrorKind::PermissionDenied => format!(
            "only root may bind this port; choose a higher one, or run `sudo sysctl \
             net.ipv4.ip_unprivileged_port_start={}`",
            address.port()
        ),
        _ => error.to_string(),
    })
}

impl Ports {
    pub fn new(api: EngineApi, fixed: Option<Published>) -> Self {
        Self { api, fixed, forwards: Mutex::default(), refreshing: tokio::sync::Mutex::default() }
    }

    fn forwards(&self) -> MutexGuard<'_, Forwards> {
        self.forwards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Vec<PortStatus> {
        let status = |(port, forward): (&Published, &Result<_, String>)| PortStatus {
            address: port.on_host,
            guest_address: port.in_guest,
            protocol: port.protocol,
            error: forward.as_ref().err().cloned(),
        };
        self.forwards().iter().map(status).collect()
    }

    /// Runs for the supervisor's life, through restarts of the engine and of the guest.
    pub async fn follow_engine(self: Arc<Self>) {
        let (changed, pause) = (Notify::new(), || tokio::time::sleep(Duration::from_secs(1)));
        let listen = async {
            loop {
                let _ = self.api.follow(&changed).await;
                pause().await;
            }
        };
        let apply = async {
            loop {
                changed.notified().await;
                while self.refresh().await.is_err() {
                    pause().await;
                }
            }
        };
        tokio::join!(listen, apply);
    }

    pub async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let containers = self.api.containers().await?;
        let published =
            containers.iter().flat_map(|container| container.published(self.api.engine));
        let wanted: BTreeSet<Published> =
            self.fixed.into_iter().chain(published).take(MAX_PORTS).collect();
        let stale: Vec<_> = self
            .forwards()
            .extract_if(.., |port, forward| forward.is_err() || !wanted.contains(port))
            .collect();
        for task in stale.into_iter().filter_map(|(_, forward)| forward.ok()) {
            task.abort();
            let _ = task.await;
        }
        let mut forwards = self.forwards();
        for port in wanted {
            forwards.entry(port).or_insert_with(|| self.open(port));
        }
        Ok(())
    }

    fn open(&self, port: Published) -> Result<JoinHandle<()>, String> {
        let (socket, agent) = (bind(port.on_host, port.protocol)?, self.api.agent.clone());
        match port.protocol {
            Protocol::Tcp => TcpListener::from_std(socket.into()).map(|listener| {
                tokio::spawn(forward::serve_tcp(listener, agent, Target::Tcp(port.target)))
            }),
            Protocol::Udp => UdpSocket::from_std(socket.into()).map(|socket| {
                tokio::spawn(datagrams::serve(socket, agent, Target::Udp(port.target)))
            }),
        }
        .map_err(|error| error.to_string())
    }
}

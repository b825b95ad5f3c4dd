//! Mirrors on the host the ports of containers, of clusters' Services, and of the guest itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_guest::protocol::{Listener, Target};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::{RETRY_PAUSE, datagrams, forever, forward};
use crate::config::values::{Name, choice};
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

/// Each with the address that the host has given it.
type Forwards = BTreeMap<Published, Result<(SocketAddr, JoinHandle<()>), String>>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Registry,
    Engine,
    Cluster(Name),
    Listeners,
}

pub struct Ports {
    api: EngineApi,
    wanted: tokio::sync::Mutex<BTreeMap<Source, Vec<Published>>>,
    forwards: Mutex<Forwards>,
    /// Keeps an older list of the engine's from being applied after a newer one.
    refreshing: tokio::sync::Mutex<()>,
    /// Forks of one snapshot all want the same ports, so a port that is taken gives way to any other.
    takes_any: bool,
}

/// Only those that would be reached from outside the guest, were it the host.
fn of_listener(Listener { address, is_udp }: Listener) -> Vec<Published> {
    let port =
        Published::as_in_the_guest(address, if is_udp { Protocol::Udp } else { Protocol::Tcp });
    match address.ip() {
        // It takes IPv4 too, but 127.0.0.1 may be another program's, meant only for the loopback.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
            vec![
                Published { on_host: (Ipv4Addr::UNSPECIFIED, address.port()).into(), ..port },
                port,
            ]
        }
        ip if ip.is_unspecified() || ip.is_loopback() => vec![port],
        _ => Vec::new(),
    }
}

/// The engine and the registry listen too, and what they ask for overrides that.
fn merged(wanted: &BTreeMap<Source, Vec<Published>>) -> BTreeSet<Published> {
    let key = |port: &Published| (port.in_guest.port(), port.protocol);
    let asked = wanted.range(..Source::Listeners).flat_map(|(_, ports)| ports);
    let taken: BTreeSet<_> = asked.clone().filter(|port| port.via.is_none()).map(key).collect();
    let heard = wanted.get(&Source::Listeners).into_iter().flatten();
    asked.chain(heard.filter(|port| !taken.contains(&key(port)))).copied().take(MAX_PORTS).collect()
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
            "only root may bind this port; choose a higher one, or {}",
            crate::host::privileged_port_cure(address.port())
        ),
        _ => error.to_string(),
    })
}

impl Ports {
    pub fn new(api: EngineApi, registry: Option<Published>, takes_any: bool) -> Self {
        let wanted = BTreeMap::from([(Source::Registry, Vec::from_iter(registry))]).into();
        Self {
            api,
            wanted,
            forwards: Mutex::default(),
            refreshing: tokio::sync::Mutex::default(),
            takes_any,
        }
    }

    fn forwards(&self) -> MutexGuard<'_, Forwards> {
        self.forwards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Vec<PortStatus> {
        let status = |(port, forward): (&Published, &Result<(SocketAddr, _), String>)| PortStatus {
            address: forward.as_ref().map_or(port.on_host, |forward| forward.0),
            guest_address: port.in_guest,
            protocol: port.protocol,
            error: forward.as_ref().err().cloned(),
        };
        self.forwards().iter().map(status).collect()
    }

    /// Runs for the supervisor's life, through restarts of the engine and of the guest.
    pub async fn follow(self: Arc<Self>) {
        let changed = Notify::new();
        let apply = async {
            loop {
                changed.notified().await;
                while self.refresh().await.is_err() {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        };
        let listeners = || {
            self.api.agent.follow_listeners(|listeners| {
                self.set(Source::Listeners, listeners.into_iter().flat_map(of_listener).collect())
            })
        };
        tokio::join!(forever(|| self.api.follow(&changed)), forever(listeners), apply);
    }

    pub async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let containers = self.api.containers().await?;
        let published =
            containers.iter().flat_map(|container| container.published(self.api.engine));
        self.set(Source::Engine, published.collect()).await;
        Ok(())
    }

    /// Why the host could not give a container this port.
    pub fn obstacle(&self, address: SocketAddr, protocol: Protocol) -> Option<String> {
        // Then the engine is the judge, since the port's container may have ended just now.
        let is_ours = self.forwards().iter().any(|(port, forward)| {
            (port.on_host.port(), port.protocol) == (address.port(), protocol)
                && port.via.is_none()
                && forward.is_ok()
        });
        (!is_ours).then(|| bind(address, protocol).err()).flatten()
    }

    pub fn is_open(&self, port: &Published) -> bool {
        self.forwards().get(port).is_some_and(Result::is_ok)
    }

    /// Replaces the ports of one source, and tries again all that the host would not give.
    pub async fn set(&self, source: Source, ports: Vec<Published>) {
        let mut sources = self.wanted.lock().await;
        sources.insert(source, ports);
        let wanted = merged(&sources);
        let stale: Vec<_> = self
            .forwards()
            .extract_if(.., |port, forward| forward.is_err() || !wanted.contains(port))
            .collect();
        for (_, task) in stale.into_iter().filter_map(|(_, forward)| forward.ok()) {
            task.abort();
            let _ = task.await;
        }
        let mut forwards = self.forwards();
        for port in wanted {
            forwards.entry(port).or_insert_with(|| self.open(port));
        }
    }

    fn open(&self, port: Published) -> Result<(SocketAddr, JoinHandle<()>), String> {
        let socket = match bind(port.on_host, port.protocol) {
            Err(_) if self.takes_any => bind((port.on_host.ip(), 0).into(), port.protocol),
            outcome => outcome,
        }?;
        let address =
            socket.local_addr().ok().and_then(|own| own.as_socket()).unwrap_or(port.on_host);
        let agent = self.api.agent.clone();
        let target = match port.protocol {
            Protocol::Tcp => Target::Tcp(port.target),
            Protocol::Udp => Target::Udp(port.target),
        };
        let target =
            port.via.into_iter().fold(target, |own, pid| Target::FromProcess(pid, own.into()));
        match port.protocol {
            Protocol::Tcp => TcpListener::from_std(socket.into())
                .map(|listener| tokio::spawn(forward::serve_tcp(listener, agent, target))),
            Protocol::Udp => UdpSocket::from_std(socket.into())
                .map(|socket| tokio::spawn(datagrams::serve(socket, agent, target))),
        }
        .map(|task| (address, task))
        .map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_no_more_open_on_the_host_than_it_was_meant_to_be() {
        let heard = ["0.0.0.0:5001", "127.0.0.1:80", "172.17.0.1:53", "[::]:81"]
            .map(|address| Listener { address: address.parse().unwrap(), is_udp: false });
        let wanted = BTreeMap::from([
            (Source::Registry, vec![crate::registry::published(5001)]),
            (Source::Listeners, heard.into_iter().flat_map(of_listener).collect()),
        ]);
        let shown = |port: &Published| format!("{} {}", port.on_host, port.target);
        assert_eq!(
            merged(&wanted).iter().map(shown).collect::<Vec<_>>(),
            [
                "0.0.0.0:81 [::1]:81",
                "127.0.0.1:80 127.0.0.1:80",
                "127.0.0.1:5001 127.0.0.1:5001",
                "[::]:81 [::1]:81"
            ]
        );
    }
}

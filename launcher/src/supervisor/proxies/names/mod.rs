//! The name proxy, which listens on the host's loopback and routes host names to containers,
//! Services and ingresses.

mod cross_site;
mod requests;

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_net::DOMAIN;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;

use self::requests::Router;
use crate::config::values::{Host, Name, Names};
use crate::discovery::Discovery;
use crate::engine::EngineApi;
use crate::model::ports::Protocol;
use crate::platform::sockets::{BindError, Peers, bind};
use crate::store::{DEFAULT_PROFILE, Machine};
use crate::supervisor::sleep::Sleep;
use crate::supervisor::{descriptors, forward, web_ports};

const FIRST_PORT: u16 = 7780;
const PORT_COUNT: u16 = 100;

/// The status of the proxy that serves containers and Services by name. To reach a container,
/// prefix the host of either URL with the container's name and a dot.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct NamesStatus {
    /// The base HTTP URL, or null if the proxy is not listening. It has no port if the proxy holds
    /// port 80.
    pub url: Option<String>,
    /// The base HTTPS URL, or null if the proxy is not listening. It has no port if the proxy holds
    /// port 443.
    pub https_url: Option<String>,
    /// The proxy's own port, which accepts both HTTP and HTTPS for as long as the machine runs. It
    /// is null if the proxy is not listening.
    pub port: Option<u16>,
    /// Why the proxy could not listen, or null if it is listening.
    pub error: Option<String>,
}

impl NamesStatus {
    /// Returns `None` unless `host` is a valid name under `.localhost`, since it may come from the
    /// guest.
    pub(crate) fn url_of(&self, host: &str) -> Option<String> {
        let Host(host) =
            host.parse().ok().filter(|parsed: &Host| parsed.0.ends_with(".localhost"))?;
        Some(self.url.as_ref()?.replacen(DOMAIN, &host, 1))
    }
}

pub struct NameProxy {
    pub port: Result<u16, String>,
    /// For each port, the Unix socket to which the network stack passes clients in the guest.
    pub guest_sockets: BTreeMap<u16, PathBuf>,
    web_ports: Mutex<Vec<u16>>,
}

/// The listeners of one port.
struct Listeners {
    for_host: Vec<(TcpListener, Peers)>,
    for_guest: UnixListener,
}

fn guest_socket(machine: &Machine, port: u16) -> PathBuf {
    machine.socket(&format!("http{port}.sock"))
}

/// The machine's last port comes first, so that its URLs stay the same. A profile's first start
/// always tries the same port.
fn candidates(profile: &Name, last_port: Option<u16>) -> impl Iterator<Item = u16> + use<> {
    let hash = u16::from_str_radix(&slipway_images::sha256_of_bytes(profile.0.as_bytes())[..4], 16);
    let first =
        if profile.0 == DEFAULT_PROFILE { 0 } else { 1 + hash.unwrap_or(0) % (PORT_COUNT - 1) };
    let all = (0..PORT_COUNT).map(move |step| FIRST_PORT + (first + step) % PORT_COUNT);
    last_port.into_iter().chain(all)
}

fn last_port(machine: &Machine) -> Option<u16> {
    let port = fs::read_to_string(machine.names_port_file()).ok()?.trim().parse().ok()?;
    (FIRST_PORT..FIRST_PORT + PORT_COUNT).contains(&port).then_some(port)
}

fn listen_on_loopback(port: u16) -> Result<Vec<(TcpListener, Peers)>, BindError> {
    let at = |ip: IpAddr| {
        let asked = SocketAddr::new(ip, port);
        let listener = TcpListener::from_std(bind(asked, Protocol::Tcp)?.into())?;
        let bound = listener.local_addr()?;
        Ok::<_, BindError>((listener, Peers::of(asked, bound)))
    };
    let first = at(Ipv4Addr::LOCALHOST.into())?;
    match at(Ipv6Addr::LOCALHOST.into()) {
        // Browsers would reach the program that holds the port on `::1`.
        Err(BindError::Taken) => Err(BindError::Taken),
        second => Ok([first].into_iter().chain(second).collect()),
    }
}

fn listen(machine: &Machine, port: u16) -> Result<Listeners, String> {
    let for_host = listen_on_loopback(port).map_err(|cause| cause.to_string())?;
    // The machine's directory keeps other users out.
    let path = guest_socket(machine, port);
    let _ = fs::remove_file(&path);
    let for_guest = UnixListener::bind(&path)
        .map_err(|cause| format!("cannot listen at {}: {cause}", path.display()))?;
    slipway_net::enlarge_buffers(&for_guest);
    Ok(Listeners { for_host, for_guest })
}

async fn accept_from_host(router: Arc<Router>, listener: TcpListener, peers: Peers) {
    loop {
        let (client, peer) = forward::persistently(|| listener.accept()).await;
        if peers.include(peer) && descriptors::check_room().is_ok() {
            tokio::spawn(Arc::clone(&router).converse_with_host(client));
        }
    }
}

async fn accept_from_guest(router: Arc<Router>, listener: UnixListener) {
    loop {
        let (client, _) = forward::persistently(|| listener.accept()).await;
        if descriptors::check_room().is_ok() {
            tokio::spawn(Arc::clone(&router).converse_with_guest(client));
        }
    }
}

fn serve(router: &Arc<Router>, ports: Vec<Listeners>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    for Listeners { for_host, for_guest } in ports {
        for (listener, peers) in for_host {
            tasks.spawn(accept_from_host(Arc::clone(router), listener, peers));
        }
        tasks.spawn(accept_from_guest(Arc::clone(router), for_guest));
    }
    tasks
}

impl NameProxy {
    /// `vacating` listens at [`web_ports::SOCKET`].
    pub fn start(
        machine: &Machine,
        api: EngineApi,
        names: Names,
        authority: PathBuf,
        sleep: Sleep,
        vacating: UnixListener,
    ) -> Arc<Self> {
        let router = Arc::new(Router::new(Discovery::new(machine, api), authority, sleep));
        let attempt = |port: u16| listen(machine, port).map(|listeners| (port, listeners));
        let chosen: Result<_, String> = match names {
            Names::Port(port) => attempt(port).map_err(|cause| format!("port {port} of `names`: {cause}")),
            _ => candidates(&machine.profile, last_port(machine)).find_map(|port| attempt(port).ok()).ok_or_else(|| {
                format!("the {PORT_COUNT} ports from {FIRST_PORT} are taken; name another in `names`")
            }),
        };
        let port = chosen.map(|(port, listeners)| {
            serve(&router, vec![listeners]).detach_all();
            // On a full disk the names are served anyway.
            let _ = fs::write(machine.names_port_file(), port.to_string());
            port
        });
        let held = web_ports::PORTS.into_iter().filter(|_| port.is_ok()).flat_map(attempt);
        let (web_ports, listeners): (Vec<u16>, Vec<Listeners>) = held.unzip();
        let mut tasks = serve(&router, listeners);
        let all_ports = port.iter().chain(&web_ports);
        let guest_sockets = all_ports.map(|port| (*port, guest_socket(machine, *port))).collect();
        let proxy = Arc::new(Self { port, guest_sockets, web_ports: web_ports.into() });
        let holder = Arc::clone(&proxy);
        tokio::spawn(async move {
            let _asker = forward::persistently(|| vacating.accept()).await;
            let vacated = std::mem::take(&mut *holder.web_ports());
            tasks.shutdown().await;
            // Only now may the guest's network dial these ports itself.
            for port in vacated {
                if let Some(socket) = holder.guest_sockets.get(&port) {
                    let _ = tokio::fs::remove_file(socket).await;
                }
            }
        });
        proxy
    }

    fn web_ports(&self) -> MutexGuard<'_, Vec<u16>> {
        self.web_ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> NamesStatus {
        let port = self.port.as_ref().ok().copied();
        let url = |scheme: &str, usual: u16| match port? {
            port if port == usual || self.web_ports().contains(&usual) => {
                Some(format!("{scheme}://{DOMAIN}"))
            }
            port => Some(format!("{scheme}://{DOMAIN}:{port}")),
        };
        NamesStatus {
            url: url("http", 80),
            https_url: url("https", 443),
            port,
            error: self.port.clone().err(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn only_a_plain_name_of_the_loopback_becomes_a_link() {
        let names = NamesStatus { url: Some(format!("http://{DOMAIN}:7")), ..Default::default() };
        assert_eq!(names.url_of("Shop.localhost").unwrap(), "http://shop.localhost:7");
        for host in ["example.com", "example.com/.localhost", "a@b.localhost", "*.localhost"] {
            assert_eq!(names.url_of(host), None);
        }
    }

    #[test]
    fn each_profile_has_its_own_first_port_and_then_tries_all() {
        let ports = |profile: &str| candidates(&Name(profile.into()), None).collect::<Vec<_>>();
        assert_eq!(ports("default")[..2], [7780, 7781]);
        assert_ne!(ports("work")[0], 7780);
        assert_eq!(BTreeSet::from_iter(ports("work")), (7780..7880).collect());
        assert_eq!(candidates(&Name("default".into()), Some(7781)).next(), Some(7781));
    }
}

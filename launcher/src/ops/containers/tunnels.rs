//! `forward` and `proxy`: tunnels from a local port to any port of a container, a pod or a Service.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fast_socks5::server::Socks5ServerProtocol;
use fast_socks5::{ReplyError, Socks5Command};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode, Uri};
use slipway_guest::protocol::Target;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::JoinSet;

use crate::config::values::Name;
use crate::discovery::{Discovery, names_of};
use crate::engine::{Container, EngineApi};
use crate::http_relay::{self, HttpRelay, Response, Unreachable, refusal};
use crate::model::error::{self, Failure};
use crate::model::ports::Protocol;
use crate::ops::Slipway;
use crate::ops::clusters::workloads;
use crate::platform::sockets::{Peers, bind};
use crate::supervisor::control::Awake;
use crate::supervisor::{forward, web_ports};

const USUAL_PROXY_PORT: u16 = 1080;
/// The first byte that a SOCKS5 client sends.
const SOCKS_VERSION: u8 = 5;

/// A port of a container, a pod or a Service, written `TARGET:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// A name or an address.
    pub target: String,
    /// A TCP port.
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.rsplit_once(':').map(|(target, port)| (target, port.parse())) {
            Some((target, Ok(port @ 1..))) if !target.is_empty() => {
                Ok(Self { target: target.into(), port })
            }
            _ => Err(format!("`{text}` is not TARGET:PORT; write it like db:5432 or pod/api:9229")),
        }
    }
}

/// Returns `SERVICE.PROJECT` if exactly one Compose project is running a service named `service`.
fn only_compose_service(containers: &[Container], service: &str) -> Result<Option<String>> {
    let mut full_names = BTreeSet::new();
    for container in containers.iter().filter(|container| container.is_running) {
        let label = container.label("com.docker.compose.service");
        if label.is_some_and(|label| label.eq_ignore_ascii_case(service)) {
            // The first name is the container's. A container of `compose run` has no second one.
            full_names.extend(names_of(container).into_iter().skip(1));
        }
    }
    if full_names.len() > 1 {
        let names: Vec<String> = full_names.into_iter().collect();
        bail!(Failure::ambiguous(
            format!("several Compose projects have a service {service}"),
            &names
        ));
    }
    Ok(full_names.pop_first())
}

#[derive(Clone)]
struct Dialer {
    api: EngineApi,
    discovery: Discovery,
    clusters: Vec<Name>,
}

impl Dialer {
    async fn locate(&self, host: &str, port: u16) -> Result<Target> {
        let host = workloads::resolve_workload(&self.discovery, &self.clusters, host).await?;
        self.discovery.socket(&host, port).await
    }

    /// Looks up `host` for each connection, since a container or a pod may have been replaced.
    async fn dial(&self, host: &str, port: u16) -> Result<UnixStream> {
        let target = self.locate(host, port).await?;
        self.discovery.connect(target).await
    }

    async fn dial_for(&self, uri: &Uri) -> Result<UnixStream> {
        self.dial(uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80)).await
    }

    async fn serve_socks(&self, client: TcpStream) -> Result<()> {
        let local_address = client.local_addr()?;
        let (asker, command, address) =
            Socks5ServerProtocol::accept_no_auth(client).await?.read_command().await?;
        let (host, port) = address.into_string_and_port();
        if command != Socks5Command::TCPConnect {
            asker.reply_error(&ReplyError::CommandNotSupported).await?;
            bail!("a SOCKS5 client sent a command other than CONNECT, which is not supported");
        }
        let server = match self.dial(&host, port).await {
            Ok(server) => server,
            Err(cause) => {
                asker.reply_error(&ReplyError::HostUnreachable).await?;
                return Err(cause);
            }
        };
        forward::join(asker.reply_success(local_address).await?.into_split(), server).await;
        Ok(())
    }

    async fn answer(
        &self,
        relay: &HttpRelay,
        request: Request<Incoming>,
    ) -> Result<Response, Unreachable> {
        if request.uri().host().is_none() {
            return Ok(refusal(
                StatusCode::BAD_REQUEST,
                "this is a proxy; name it in the client's settings",
            ));
        }
        if request.method() != Method::CONNECT {
            return relay.pass(request, ()).await;
        }
        let server = self.dial_for(request.uri()).await?;
        tokio::spawn(http_relay::tunnel(hyper::upgrade::on(request), server));
        Ok(http_relay::page(StatusCode::OK, "text/plain", String::new()))
    }
}

/// Listens on `chosen`. Without that, it tries `usual` and then any free port.
async fn listen(chosen: Option<u16>, usual: u16) -> Result<(TcpListener, SocketAddr)> {
    let at = |port| bind((Ipv4Addr::LOCALHOST, port).into(), Protocol::Tcp);
    web_ports::vacate(chosen.into_iter().collect()).await;
    let socket = chosen.map_or_else(|| at(usual).or_else(|_| at(0)), at);
    let socket = socket.map_err(|cause| {
        cause.into_failure(&format!("cannot listen at port {}", chosen.unwrap_or(usual)))
    })?;
    let listener = TcpListener::from_std(socket.into())?;
    let port = listener.local_addr()?.port();
    Ok((listener, (Ipv4Addr::LOCALHOST, port).into()))
}

impl Slipway {
    async fn dialer(&self) -> Result<(Dialer, Awake)> {
        let (record, awake) = crate::ops::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        let discovery = Discovery::new(&self.machine, api.clone());
        let clusters = record.clusters.keys().cloned().collect();
        Ok((Dialer { api, discovery, clusters }, awake))
    }

    /// Checks that `endpoint` exists. A name that is no container, pod or Service may be a Compose
    /// service. That gets its full name here, so that the forward never moves to another project.
    async fn find_endpoint(&self, dialer: &Dialer, endpoint: &Endpoint) -> Result<Endpoint> {
        let Err(cause) = dialer.locate(&endpoint.target, endpoint.port).await else {
            return Ok(endpoint.clone());
        };
        let containers = dialer.api.containers().await?;
        let Some(target) = only_compose_service(&containers, &endpoint.target)? else {
            return Err(cause);
        };
        dialer.locate(&target, endpoint.port).await?;
        self.reporter.say(&format!("Forwarding to the Compose service {target}."));
        Ok(Endpoint { target, port: endpoint.port })
    }

    async fn serve_clients<F>(
        &self,
        listener: TcpListener,
        serve: impl Fn(TcpStream) -> F,
    ) -> Infallible
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut clients = JoinSet::new();
        loop {
            tokio::select! {
                (client, peer) = forward::persistently(|| listener.accept()) => {
                    if Peers::OfTheLoopback.include(peer) && client.set_nodelay(true).is_ok() {
                        clients.spawn(serve(client));
                    }
                }
                Some(ended) = clients.join_next() => if let Ok(Err(cause)) = ended {
                    self.reporter.say(&format!("warning: {}", error::describe(&cause)));
                },
            }
        }
    }

    /// Forwards a local port to `endpoint`, until the future is dropped. Without `port` it uses the
    /// endpoint's port number if that is free. `on_listening` gets the local address.
    pub async fn forward(
        &self,
        endpoint: &Endpoint,
        port: Option<u16>,
        on_listening: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<Infallible> {
        let (dialer, _awake) = self.dialer().await?;
        let found = self.find_endpoint(&dialer, endpoint).await;
        let endpoint = found.context("there is nothing to forward to")?;
        let (listener, address) = listen(port, endpoint.port).await?;
        on_listening(address)?;
        let serve = |client: TcpStream| {
            let (dialer, Endpoint { target, port }) = (dialer.clone(), endpoint.clone());
            async move {
                forward::join(client.into_split(), dialer.dial(&target, port).await?).await;
                Ok(())
            }
        };
        Ok(self.serve_clients(listener, serve).await)
    }

    /// Serves SOCKS5 and HTTP on one port of the host's loopback, until this is dropped.
    pub async fn proxy(
        &self,
        port: Option<u16>,
        on_listening: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<Infallible> {
        let (dialer, _awake) = self.dialer().await?;
        let (listener, address) = listen(port, USUAL_PROXY_PORT).await?;
        on_listening(address)?;
        let for_requests = dialer.clone();
        let relay = Arc::new(HttpRelay::new(move |uri| {
            let dialer = for_requests.clone();
            async move { Ok(dialer.dial_for(&uri).await?) }
        }));
        let serve = |client: TcpStream| {
            let (dialer, relay) = (dialer.clone(), Arc::clone(&relay));
            async move {
                let mut first = [0];
                client.peek(&mut first).await?;
                if first == [SOCKS_VERSION] {
                    return dialer.serve_socks(client).await;
                }
                let answer = move |request| {
                    let (dialer, relay) = (dialer.clone(), Arc::clone(&relay));
                    async move {
                        let outcome = dialer.answer(&relay, request).await;
                        outcome.unwrap_or_else(|cause| refusal(StatusCode::BAD_GATEWAY, cause))
                    }
                };
                http_relay::serve(client, answer).await;
                Ok(())
            }
        };
        Ok(self.serve_clients(listener, serve).await)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replica(project: &str, service: &str, number: u8) -> Container {
        let mut container = Container::default();
        container.labels.insert("com.docker.compose.project".into(), project.into());
        container.labels.insert("com.docker.compose.service".into(), service.into());
        container.name = format!("{project}-{service}-{number}");
        container.is_running = true;
        container
    }

    #[test]
    fn a_compose_service_is_found_by_its_name_only_if_one_project_has_it() {
        let mut containers = vec![replica("shop", "db", 1), replica("shop", "db", 2)];
        assert_eq!(only_compose_service(&containers, "DB").unwrap().as_deref(), Some("db.shop"));
        assert_eq!(only_compose_service(&containers, "web").unwrap(), None);
        containers.push(replica("blog", "db", 1));
        let error = only_compose_service(&containers, "db").unwrap_err();
        assert!(error.to_string().ends_with("db.blog, db.shop"), "{error}");
        containers[2].is_running = false;
        assert_eq!(only_compose_service(&containers, "db").unwrap().as_deref(), Some("db.shop"));
    }
}

//! `forward` and `proxy`: ways from the host's loopback to any port of a container, a pod or a Service.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use fast_socks5::server::Socks5ServerProtocol;
use fast_socks5::{ReplyError, Socks5Command};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode, Uri};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::JoinSet;

use super::Slipway;
use crate::discovery::Discovery;
use crate::engine::EngineApi;
use crate::http_relay::{self, HttpRelay, Response, Unreachable, refusal};
use crate::model::error;
use crate::model::ports::Protocol;
use crate::platform::sockets::{Peers, bind};
use crate::supervisor::control::Awake;
use crate::supervisor::{forward, web_ports};

const USUAL_PROXY_PORT: u16 = 1080;
/// The first byte from a client of SOCKS5.
const SOCKS_VERSION: u8 = 5;

/// A port of a container, a pod or a Service, written `TARGET:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// A name or an address.
    pub target: String,
    /// Of TCP.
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

#[derive(Clone)]
struct Dialer {
    discovery: Discovery,
}

impl Dialer {
    /// Looks each time, since a container or a pod may have been replaced.
    async fn dial(&self, host: &str, port: u16) -> Result<UnixStream> {
        self.discovery.connect(self.discovery.socket(host, port).await?).await
    }

    async fn dial_for(&self, uri: &Uri) -> Result<UnixStream> {
        self.dial(uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80)).await
    }

    async fn serve_socks(&self, client: TcpStream) -> Result<()> {
        let own = client.local_addr()?;
        let (asker, command, address) =
            Socks5ServerProtocol::accept_no_auth(client).await?.read_command().await?;
        let (host, port) = address.into_string_and_port();
        if command != Socks5Command::TCPConnect {
            asker.reply_error(&ReplyError::CommandNotSupported).await?;
            bail!("a client has asked for more than a connection of TCP");
        }
        match self.dial(&host, port).await {
            Ok(server) => forward::join(asker.reply_success(own).await?.into_split(), server).await,
            Err(cause) => {
                return asker
                    .reply_error(&ReplyError::HostUnreachable)
                    .await
                    .map_err(Into::into)
                    .and(Err(cause));
            }
        }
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

/// At `chosen`, else at `usual` or any free port.
async fn listen(chosen: Option<u16>, usual: u16) -> Result<(TcpListener, SocketAddr)> {
    let at = |port| bind((Ipv4Addr::LOCALHOST, port).into(), Protocol::Tcp);
    web_ports::vacate(chosen.into_iter().collect()).await;
    let socket = chosen.map_or_else(|| at(usual).or_else(|_| at(0)), at);
    let socket = socket
        .map_err(|cause| anyhow!("cannot listen at port {}: {cause}", chosen.unwrap_or(usual)))?;
    let listener = TcpListener::from_std(socket.into())?;
    let port = listener.local_addr()?.port();
    Ok((listener, (Ipv4Addr::LOCALHOST, port).into()))
}

impl Slipway {
    async fn dialer(&self) -> Result<(Dialer, Awake)> {
        let (record, awake) = super::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        Ok((Dialer { discovery: Discovery::new(&self.machine, api) }, awake))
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

    /// Leads a port of the host's loopback to `endpoint`, until this is dropped. With no `port` it is the
    /// same one if that is free. `on_listening` gets the address.
    pub async fn forward(
        &self,
        endpoint: &Endpoint,
        port: Option<u16>,
        on_listening: impl FnOnce(SocketAddr) -> Result<()>,
    ) -> Result<Infallible> {
        let (dialer, _awake) = self.dialer().await?;
        dialer
            .discovery
            .socket(&endpoint.target, endpoint.port)
            .await
            .context("there is nothing to forward to")?;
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

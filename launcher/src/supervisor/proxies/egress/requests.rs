//! Checks each HTTP request of a connection, since every one can name another site.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::http::uri::Authority;
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use slipway_net::{Destination, Event, Site, Verdict};

use super::EgressProxy;
use super::masking::{Masked, mask_headers};
use super::upstream::{self, Tunnel, Upstream};
use crate::http_relay::{self, Duplex, HttpRelay, Response, Stream, Unreachable, refusal};
use crate::store::egress_log::Refusal;
use crate::supervisor::forward::pump;

/// The one site that a request names, in its target and in each `Host`.
fn site_of(request: &Request<Incoming>) -> Result<Site, Box<Response>> {
    let headers = request.headers().get_all(HOST).iter();
    let headers = headers.map(|header| Authority::try_from(header.as_bytes()).ok());
    let all = request.uri().authority().cloned().map(Some).into_iter().chain(headers);
    let mut sites = all.map(|authority| {
        Site::of_host(authority.filter(|authority| !authority.as_str().contains('@'))?.host())
    });
    let first = sites.next().flatten();
    (first.filter(|first| sites.all(|site| site.as_ref() == Some(first))))
        .ok_or_else(|| refusal(StatusCode::BAD_REQUEST, "a request must name one host").into())
}

fn forbidden(event: &Event) -> Response {
    let cause = Refusal::of(event, "allow").map(|refusal| refusal.to_string());
    refusal(StatusCode::FORBIDDEN, cause.unwrap_or_default())
}

/// One client's connection, and the server's end of it.
pub(super) struct Session {
    proxy: Arc<EgressProxy>,
    relay: HttpRelay,
    names: Vec<String>,
    port: u16,
    /// The server is verified, and so may get secrets.
    is_secure: bool,
}

impl Session {
    /// Nothing has been sent on `first`, which is a connection to `upstream`.
    pub fn new(
        proxy: Arc<EgressProxy>,
        first: Option<Stream>,
        upstream: Upstream,
        names: Vec<String>,
        is_secure: bool,
    ) -> Arc<Self> {
        let (first, port, for_dials) = (Mutex::new(first), upstream.port(), Arc::clone(&proxy));
        let relay = HttpRelay::by_version(move |uri: Uri, version| {
            let first = first.lock().ok().and_then(|mut connection| connection.take());
            let (proxy, upstream) = (Arc::clone(&for_dials), upstream.clone());
            async move {
                let stream = match first {
                    Some(stream) => stream,
                    None => upstream.dial().await?,
                };
                Ok(match is_secure {
                    true => {
                        proxy.roots.secure(stream, uri.host().unwrap_or_default(), version).await?
                    }
                    false => stream,
                })
            }
        });
        Arc::new(Self { proxy, relay, names, port, is_secure })
    }

    /// Checks the request's site, makes its URL absolute, and returns the host name.
    async fn admit(&self, request: &mut Request<Incoming>) -> Result<String, Box<Response>> {
        let (site, port) = (site_of(request)?, self.port);
        let destination = Destination::at(site.clone(), port);
        let (true, Site::Name(name)) =
            (self.proxy.admits(&self.names, site.clone(), port).await, site)
        else {
            return Err(forbidden(&Event { destination, verdict: Verdict::OtherSite }).into());
        };
        let scheme = if self.is_secure { "https" } else { "http" };
        let path = request.uri().path_and_query().filter(|path| path.as_str().starts_with('/'));
        let url = path
            .filter(|_| request.method() != Method::CONNECT)
            .map(|path| format!("{scheme}://{destination}{path}"));
        *request.uri_mut() = (url.and_then(|url| url.parse().ok()))
            .ok_or_else(|| refusal(StatusCode::BAD_REQUEST, "a request must name a path"))?;
        // After an upgrade to HTTP/2 or TLS, the client could request any site without inspection.
        let is_final = |protocol: &HeaderValue| {
            protocol.as_bytes().eq_ignore_ascii_case(b"websocket") || protocol == "SPDY/3.1"
        };
        if !request.headers().get(UPGRADE).is_some_and(is_final) {
            request.headers_mut().remove(UPGRADE);
        }
        Ok(name)
    }

    /// Also returns the texts to mask in the response body.
    async fn answer(&self, mut request: Request<Incoming>) -> (Response, Vec<String>) {
        let name = match self.admit(&mut request).await {
            Ok(name) => name,
            Err(refusal) => return (*refusal, Vec::new()),
        };
        let mut sent = Vec::new();
        if self.is_secure {
            sent = self.proxy.secrets.fill_in(request.headers_mut(), &name, self.port);
        }
        if !sent.is_empty() {
            // A secret cannot be masked in a compressed response.
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            request.headers_mut().remove("grpc-accept-encoding");
        }
        let outcome = self.relay.pass(request, ()).await;
        let mut response = outcome.unwrap_or_else(|cause| refusal(StatusCode::BAD_GATEWAY, cause));
        mask_headers(response.headers_mut(), &sent);
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        (response, sent)
    }

    pub async fn serve(self: Arc<Self>, client: impl Duplex) {
        let answer = move |request| {
            let session = Arc::clone(&self);
            async move {
                let (response, sent) = session.answer(request).await;
                let is_grpc = http_relay::is_grpc(response.version(), response.headers());
                response.map(|body| Masked::new(body, sent, is_grpc))
            }
        };
        http_relay::serve(client, answer).await;
    }
}

impl EgressProxy {
    /// Serves a guest that has connected to the user's own HTTP proxy at `address`.
    pub(super) async fn serve_client_of_proxy(
        self: Arc<Self>,
        client: impl Duplex,
        address: SocketAddr,
    ) {
        let answer = move |request| {
            let this = Arc::clone(&self);
            async move {
                let mut logins = this.proxy_logins.encoded();
                let outcome = this.pass_to_proxy(request, address).await;
                let mut response = outcome.unwrap_or_else(|cause| {
                    refusal(StatusCode::BAD_GATEWAY, Unreachable::from(cause))
                });
                // A proxy's error page may quote the request. A download must stay as it is.
                if response.status().as_u16() < 400 {
                    logins.clear();
                }
                mask_headers(response.headers_mut(), &logins);
                response.map(|body| Masked::new(body, logins, false))
            }
        };
        http_relay::serve(client, answer).await;
    }

    async fn pass_to_proxy(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        address: SocketAddr,
    ) -> anyhow::Result<Response> {
        let target = request.uri().clone();
        let port = target.port_u16().or((target.scheme_str() == Some("http")).then_some(80));
        let (site, port) = match (site_of(&request), port) {
            (Ok(site), Some(port)) => (site, port),
            (Err(refusal), _) => return Ok(*refusal),
            _ => return Ok(refusal(StatusCode::BAD_REQUEST, "a proxy needs a whole URL")),
        };
        let destination = Destination::at(site.clone(), port);
        if let Some(verdict) = self.restrictions.refusal_by_proxy(&site, port) {
            let event = Event { destination, verdict };
            self.log(event.clone()).await;
            return Ok(forbidden(&event));
        }
        if self.restrictions.is_recorded {
            self.log(Event { destination, verdict: Verdict::Used }).await;
        }
        if let Some(header) = request.headers_mut().get_mut(PROXY_AUTHORIZATION)
            && let Some(login) = self.proxy_logins.real_header(header.to_str().unwrap_or_default())
        {
            *header = login.parse()?;
            if request.method() == Method::TRACE {
                let cause = "a sandbox cannot send TRACE, which would show your proxy's password";
                return Ok(refusal(StatusCode::METHOD_NOT_ALLOWED, cause));
            }
        }
        if request.method() != Method::CONNECT {
            return Ok(upstream::ask_proxy(address, request).await?.map(Either::Left));
        }
        let names = match &site {
            Site::Name(name) if self.restrictions.allowed.is_some() => Some(vec![name.clone()]),
            _ => None,
        };
        let headers = request.headers().clone();
        let upstream = Upstream::through(address, Tunnel { site, port, target, headers });
        let server = match upstream.open().await? {
            Ok(server) => server,
            Err(refusal) => return Ok(refusal.map(Either::Left)),
        };
        let client = hyper::upgrade::on(&mut request);
        tokio::spawn(async move {
            let unread = self.inspect(TokioIo::new(client.await?), server, upstream, names).await?;
            if let Some((client, server)) = unread {
                let [(from_client, to_client), (from_server, to_server)] =
                    [Box::new(client) as Stream, server].map(tokio::io::split);
                tokio::join!(pump(from_client, to_server), pump(from_server, to_client));
            }
            anyhow::Ok(())
        });
        Ok(Response::new(Either::Right("".into())))
    }
}

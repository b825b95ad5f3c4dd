//! Serves one client of the name proxy.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, Uri};
use slipway_net::{DOMAIN, GuestConnection, within_domain};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::cross_site::CrossSite;
use crate::agent::read_message;
use crate::config::values::Host;
use crate::discovery::{Client, Discovery, Forbidden, ORIGINS_LABEL, is_local_name};
use crate::http_relay::{self, HttpRelay, Response, Unreachable, refusal};
use crate::model::error;
use crate::store;
use crate::supervisor::forward;
use crate::supervisor::proxies::tls::{self, Certificates};
use crate::supervisor::sleep::Sleep;

/// The timeout for a client's first bytes, and for each step of its TLS handshake.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Router {
    discovery: Discovery,
    /// All clients on the host have the same rights.
    host_session: Arc<Session>,
    certificates: Certificates,
    sleep: Sleep,
}

fn host_name(text: &str) -> Option<String> {
    let Host(name) = text.trim_matches(['[', ']']).parse().ok()?;
    Some(name)
}

fn misdirected() -> Response {
    let reason =
        "a name must end in .localhost, or be the exact host of an Ingress or an HTTPRoute";
    refusal(StatusCode::MISDIRECTED_REQUEST, reason)
}

/// Every name has been validated as a [`Host`], so it needs no HTML escaping.
fn index(
    scheme: &str,
    asked: &str,
    port: Option<u16>,
    names: impl Iterator<Item = String>,
) -> String {
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let item = |name| format!("<li><a href=\"{scheme}://{name}{port}/\">{name}</a>\n");
    let list: String = names.map(item).collect();
    let first = if asked == DOMAIN {
        String::new()
    } else {
        format!("Nothing that runs is called {asked}. ")
    };
    let second = if list.is_empty() {
        "No container or Service runs."
    } else {
        "These names lead somewhere:"
    };
    format!(
        "<!doctype html>\n<meta name=\"color-scheme\" content=\"light dark\">\n<title>Slipway</title>\n\
         <body style=\"font-family: sans-serif; line-height: 1.6; margin: 3em\">\n<h1>Slipway</h1>\n\
         <p>{first}{second}\n<ul>\n{list}</ul>\n"
    )
}

/// A client with its connections to servers, which no client with other rights may reuse.
struct Session {
    client: Arc<Client>,
    relay: HttpRelay,
}

fn unreachable_because(cause: anyhow::Error) -> Unreachable {
    match cause.is::<Forbidden>() {
        true => Unreachable::Forbidden(error::describe(&cause)),
        false => cause.into(),
    }
}

fn failure(cause: Unreachable) -> Response {
    match cause {
        Unreachable::Unknown => refusal(StatusCode::NOT_FOUND, cause),
        Unreachable::Forbidden(_) => refusal(StatusCode::FORBIDDEN, cause),
        Unreachable::Failed(_) => refusal(StatusCode::BAD_GATEWAY, cause),
    }
}

impl Session {
    fn new(discovery: Discovery, client: Client) -> Arc<Self> {
        let client = Arc::new(client);
        let for_dials = Arc::clone(&client);
        let relay = HttpRelay::new(move |uri: Uri| {
            let (discovery, client) = (discovery.clone(), Arc::clone(&for_dials));
            async move {
                let name = uri.host().and_then(host_name).unwrap_or_default();
                let site = discovery.site(&name, false).await.map_err(unreachable_because)?;
                let site = site.ok_or(Unreachable::Unknown)?;
                discovery.connect_for(&client, &name, &site).await.map_err(unreachable_because)
            }
        });
        Arc::new(Self { client, relay })
    }
}

impl Router {
    pub fn new(discovery: Discovery, authority: PathBuf, sleep: Sleep) -> Self {
        Self {
            host_session: Session::new(discovery.clone(), Client::HOST),
            discovery,
            certificates: Certificates::new(move || store::authority::Authority::open(&authority)),
            sleep,
        }
    }

    pub async fn converse_with_host(self: Arc<Self>, client: TcpStream) {
        let _ = client.set_nodelay(true);
        let (reader, writer) = client.into_split();
        if let Err(cause) = self.take(reader, writer, None).await {
            tracing::debug!("a client of the names is turned away: {cause:#}");
        }
    }

    /// The guest's network begins the stream with the addresses of the connection.
    pub async fn converse_with_guest(self: Arc<Self>, client: UnixStream) {
        let (mut reader, writer) = client.into_split();
        let outcome = async move {
            let connection: GuestConnection =
                timeout(SILENCE_LIMIT, read_message(&mut reader)).await??;
            self.take(reader, writer, Some(connection)).await
        };
        if let Err(cause) = outcome.await {
            tracing::debug!("a client of the names in the guest is turned away: {cause:#}");
        }
    }

    async fn take(
        self: Arc<Self>,
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
        from_guest: Option<GuestConnection>,
    ) -> Result<()> {
        let mut reader = BufReader::new(reader);
        let first = timeout(SILENCE_LIMIT, reader.fill_buf()).await??.first().copied();
        if first.context("it has hung up without a request")? != tls::HANDSHAKE {
            return self.serve(tokio::io::join(reader, writer), "http", from_guest).await;
        }
        let mut hello = Vec::new();
        let name = timeout(SILENCE_LIMIT, tls::read_hello(&mut reader, &mut hello)).await??;
        let reader = Cursor::new(hello).chain(reader);
        let name = name.as_deref().and_then(host_name).context("it has asked for no name")?;
        if within_domain(&name).is_some() {
            let handshake =
                self.certificates.acceptor(&name).await?.accept(tokio::io::join(reader, writer));
            let client = timeout(SILENCE_LIMIT, handshake).await??;
            return self.serve(client, "https", from_guest).await;
        }
        // Our CA cannot sign for this name, so TLS is passed through to the ingress. Only an
        // ingress has such names, and every client may reach it.
        let _lease = self.sleep.lease().await;
        let ingress = self.discovery.site(&name, true).await?.context("there is no ingress")?;
        forward::join((reader, writer), self.discovery.connect(ingress.target()).await?).await;
        Ok(())
    }

    async fn session(&self, from_guest: Option<GuestConnection>) -> Result<Arc<Session>> {
        let Some(connection) = from_guest else { return Ok(Arc::clone(&self.host_session)) };
        let client = self.discovery.identify(connection).await;
        let client = client.context("cannot tell which container has sent this request")?;
        Ok(Session::new(self.discovery.clone(), client))
    }

    async fn serve(
        self: Arc<Self>,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        scheme: &'static str,
        from_guest: Option<GuestConnection>,
    ) -> Result<()> {
        let lease = Arc::new(self.sleep.lease().await);
        let session = self.session(from_guest).await.map_err(Unreachable::from);
        let answer = move |request| {
            let (router, lease, session) = (Arc::clone(&self), Arc::clone(&lease), session.clone());
            async move {
                let session = match session {
                    Ok(session) => session,
                    Err(cause) => return failure(cause),
                };
                let outcome = router.answer(request, scheme, &session, lease).await;
                outcome.unwrap_or_else(|cause| failure(unreachable_because(cause)))
            }
        };
        http_relay::serve(client, answer).await;
        Ok(())
    }

    /// Whether `name` and the page that asks for it are both hosts of an ingress, outside
    /// `.localhost`. Browsers send such a host no Fetch Metadata over plain HTTP.
    async fn is_from_the_ingress(&self, name: &str, request: &CrossSite) -> Result<bool> {
        let page = request.origin.as_deref().and_then(|origin| Uri::try_from(origin).ok());
        match page.as_ref().and_then(Uri::host).and_then(host_name) {
            _ if is_local_name(name) => Ok(false),
            Some(page) => Ok(page == name || self.discovery.site(&page, false).await?.is_some()),
            None => Ok(false),
        }
    }

    async fn check_origin(&self, name: &str, request: CrossSite) -> Result<()> {
        if self.is_from_the_ingress(name, &request).await?
            || request.is_allowed_by(&self.discovery.allowed_origins(name).await?)
        {
            return Ok(());
        }
        let origin = request.origin.as_deref().unwrap_or("*");
        let reason = format!(
            "a page of another site has sent this request; to allow that, give {name} the label or \
             annotation {ORIGINS_LABEL}={origin}"
        );
        Err(Forbidden(reason).into())
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        scheme: &'static str,
        session: &Session,
        held: impl Send + 'static,
    ) -> Result<Response> {
        let of_header = request
            .headers()
            .get(HOST)
            .and_then(|header| Authority::try_from(header.as_bytes()).ok());
        let authority = request.uri().authority().cloned().or(of_header);
        let Some((name, authority)) =
            authority.and_then(|authority| Some((host_name(authority.host())?, authority)))
        else {
            return Ok(misdirected());
        };
        // Each request is checked, because a browser shares a connection between pages.
        let cross_site = CrossSite::of(request.method(), request.headers());
        if let Some(cross_site) = cross_site {
            self.check_origin(&name, cross_site).await?;
        }
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = Uri::builder()
            .scheme("http")
            .authority(authority.clone())
            .path_and_query(path)
            .build()?;
        let host = HeaderValue::from_str(authority.as_str())?;
        let headers = request.headers_mut();
        headers.insert("x-forwarded-host", host);
        headers.insert("x-forwarded-proto", HeaderValue::from_static(scheme));
        headers
            .insert("x-forwarded-for", HeaderValue::from_str(&session.client.address.to_string())?);
        Ok(match session.relay.pass(request, held).await {
            Ok(response) => response,
            Err(Unreachable::Unknown) if !is_local_name(&name) => misdirected(),
            // The list would show a container the names on other networks.
            Err(Unreachable::Unknown) if session.client.is_on_host() => {
                let text = index(
                    scheme,
                    &name,
                    authority.port_u16(),
                    self.discovery.sites().await?.into_iter(),
                );
                let status = if name == DOMAIN { StatusCode::OK } else { StatusCode::NOT_FOUND };
                http_relay::page(status, "text/html; charset=utf-8", text)
            }
            Err(cause) => failure(cause),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_of_the_loopback_are_taken() {
        let local_name = |text: &str| host_name(text).filter(|name| is_local_name(name));
        assert_eq!(local_name("Web.Slipway.Localhost.").unwrap(), "web.slipway.localhost");
        assert_eq!(local_name("[::1]").unwrap(), "::1");
        for other in [
            "example.com",
            "notlocalhost",
            "localhost.example.com",
            "<b>.localhost",
            "192.0.2.1",
            "",
        ] {
            assert_eq!(local_name(other), None, "{other}");
        }
    }
}

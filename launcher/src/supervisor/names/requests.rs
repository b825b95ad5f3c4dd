//! Answers one client of the proxy for names.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode, Uri};
use slipway_net::{DOMAIN, within_domain};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::values::Host;
use crate::discovery::Discovery;
use crate::http_relay::{self, HttpRelay, Response, Unreachable, refusal};
use crate::store;
use crate::supervisor::forward;
use crate::supervisor::sleep::Sleep;
use crate::supervisor::tls::{self, Certificates};

/// For a client to begin.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Router {
    discovery: Discovery,
    relay: HttpRelay,
    certificates: Certificates,
    sleep: Sleep,
}

/// Any other name is that of a page which has been made to resolve to the loopback.
fn local_name(text: &str) -> Option<String> {
    let Host(name) = text.trim_matches(['[', ']']).parse().ok()?;
    let is_local =
        ["localhost", "127.0.0.1", "::1"].contains(&name.as_str()) || name.ends_with(".localhost");
    is_local.then_some(name)
}

/// Every name has passed as a [`Host`], and so holds no markup.
fn index(
    scheme: &str,
    asked: &str,
    port: Option<u16>,
    names: impl Iterator<Item = String>,
) -> String {
    let port = port.map(|own| format!(":{own}")).unwrap_or_default();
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

impl Router {
    pub fn new(discovery: Discovery, authority: PathBuf, sleep: Sleep) -> Self {
        let for_requests = discovery.clone();
        let relay = HttpRelay::new(move |uri: Uri| {
            let discovery = for_requests.clone();
            async move {
                let name = uri.host().and_then(local_name).unwrap_or_default();
                let target = discovery.site(&name, false).await?.ok_or(Unreachable::Unknown)?;
                Ok(discovery.connect(target).await?)
            }
        });
        Self {
            discovery,
            relay,
            certificates: Certificates::new(move || store::authority::Authority::open(&authority)),
            sleep,
        }
    }

    pub async fn converse(self: Arc<Self>, client: TcpStream) {
        if let Err(cause) = self.take(client).await {
            tracing::debug!("a client of the names is turned away: {cause:#}");
        }
    }

    async fn take(self: Arc<Self>, client: TcpStream) -> Result<()> {
        client.set_nodelay(true)?;
        let mut first = [0];
        timeout(SILENCE_LIMIT, client.peek(&mut first)).await??;
        if first != [tls::HANDSHAKE] {
            return self.serve(client, "http").await;
        }
        let (mut reader, writer) = client.into_split();
        let mut hello = Vec::new();
        let name = timeout(SILENCE_LIMIT, tls::read_hello(&mut reader, &mut hello)).await??;
        let reader = Cursor::new(hello).chain(reader);
        let name =
            name.as_deref().and_then(local_name).context("it has asked for no name of ours")?;
        if within_domain(&name).is_some() {
            let handshake =
                self.certificates.acceptor(&name)?.accept(tokio::io::join(reader, writer));
            let client = timeout(SILENCE_LIMIT, handshake).await??;
            return self.serve(client, "https").await;
        }
        // Our authority cannot vouch for this name, so the ingress shows its own certificate.
        let _lease = self.sleep.lease().await;
        let target = self.discovery.site(&name, true).await?.context("there is no ingress")?;
        forward::join((reader, writer), self.discovery.connect(target).await?).await;
        Ok(())
    }

    async fn serve(
        self: Arc<Self>,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        scheme: &'static str,
    ) -> Result<()> {
        let lease = Arc::new(self.sleep.lease().await);
        let answer = move |request| {
            let (router, lease) = (Arc::clone(&self), Arc::clone(&lease));
            async move {
                let outcome = router.answer(request, scheme, lease).await;
                outcome.unwrap_or_else(|cause| {
                    refusal(StatusCode::BAD_GATEWAY, Unreachable::from(cause))
                })
            }
        };
        http_relay::serve(client, answer).await;
        Ok(())
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        scheme: &'static str,
        held: impl Send + 'static,
    ) -> Result<Response> {
        let of_header =
            request.headers().get(HOST).and_then(|own| Authority::try_from(own.as_bytes()).ok());
        let authority = request.uri().authority().cloned().or(of_header);
        let Some((name, authority)) =
            authority.and_then(|own| Some((local_name(own.host())?, own)))
        else {
            return Ok(refusal(
                StatusCode::MISDIRECTED_REQUEST,
                "only names that end in .localhost are served",
            ));
        };
        let path = request.uri().path_and_query().map_or("/", |own| own.as_str());
        *request.uri_mut() = Uri::builder()
            .scheme("http")
            .authority(authority.clone())
            .path_and_query(path)
            .build()?;
        let host = HeaderValue::from_str(authority.as_str())?;
        let headers = request.headers_mut();
        headers.insert("x-forwarded-host", host);
        headers.insert("x-forwarded-proto", HeaderValue::from_static(scheme));
        headers.insert("x-forwarded-for", HeaderValue::from_static("127.0.0.1"));
        Ok(match self.relay.pass(request, held).await {
            Ok(response) => response,
            Err(Unreachable::Unknown) => {
                let text = index(
                    scheme,
                    &name,
                    authority.port_u16(),
                    self.discovery.sites().await?.into_iter(),
                );
                let status = if name == DOMAIN { StatusCode::OK } else { StatusCode::NOT_FOUND };
                http_relay::page(status, "text/html; charset=utf-8", text)
            }
            Err(cause) => refusal(StatusCode::BAD_GATEWAY, cause),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_of_the_loopback_are_taken() {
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

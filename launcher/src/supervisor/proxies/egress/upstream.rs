//! Connections to the server that a guest wants, directly or through the user's HTTP proxy.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http_body_util::Empty;
use hyper::body::{Body, Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{HeaderMap, Method, Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use slipway_net::Site;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;

use crate::config::certificates;
use crate::http_relay::Stream;
use crate::platform::tls_provider;
use crate::supervisor::blocking;

#[derive(Clone)]
pub struct Upstream {
    address: SocketAddr,
    /// Set if `address` is that of an HTTP proxy.
    tunnel: Option<Tunnel>,
}

/// The guest's own `CONNECT`, which is repeated for each connection.
#[derive(Clone)]
pub struct Tunnel {
    pub site: Site,
    pub port: u16,
    pub target: Uri,
    pub headers: HeaderMap,
}

pub async fn connect(address: SocketAddr) -> Result<TcpStream> {
    let stream =
        TcpStream::connect(address).await.with_context(|| format!("cannot reach {address}"))?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&slipway_net::KEEP_ALIVE)?;
    Ok(stream)
}

/// Sends one request, as it is, to the proxy at `address`.
pub async fn ask_proxy<B>(
    address: SocketAddr,
    mut request: Request<B>,
) -> Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    *request.version_mut() = Version::HTTP_11;
    let (mut sender, connection) = http1::handshake(TokioIo::new(connect(address).await?)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.context("the proxy gives no answer")
}

impl Upstream {
    pub fn at(address: SocketAddr) -> Self {
        Self { address, tunnel: None }
    }

    pub fn through(proxy: SocketAddr, tunnel: Tunnel) -> Self {
        Self { address: proxy, tunnel: Some(tunnel) }
    }

    pub fn site(&self) -> Site {
        self.tunnel.as_ref().map_or(self.address.ip().into(), |tunnel| tunnel.site.clone())
    }

    pub fn port(&self) -> u16 {
        self.tunnel.as_ref().map_or(self.address.port(), |tunnel| tunnel.port)
    }

    /// A connection, or the proxy's refusal.
    pub async fn open(&self) -> Result<Result<Stream, Response<Incoming>>> {
        let Some(Tunnel { target, headers, .. }) = self.tunnel.clone() else {
            return Ok(Ok(Box::new(connect(self.address).await?)));
        };
        let mut request = Request::new(Empty::<Bytes>::new());
        (*request.method_mut(), *request.uri_mut()) = (Method::CONNECT, target);
        *request.headers_mut() = headers;
        let response = ask_proxy(self.address, request).await?;
        if !response.status().is_success() {
            return Ok(Err(response));
        }
        Ok(Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?))))
    }

    pub async fn dial(&self) -> Result<Stream> {
        self.open()
            .await?
            .map_err(|refusal| anyhow::anyhow!("the proxy answers {}", refusal.status()))
    }
}

/// The CA certificates of the host and of `ca_certificates`. They are loaded on first use.
pub struct Roots {
    files: Vec<PathBuf>,
    store: OnceCell<Arc<RootCertStore>>,
}

impl Roots {
    pub fn new(files: Vec<PathBuf>) -> Self {
        Self { files, store: OnceCell::new() }
    }

    async fn load(&self) -> Result<Arc<RootCertStore>> {
        let files = self.files.clone();
        let read = move || {
            let mut store = RootCertStore::empty();
            let named = certificates::named(&files).into_iter().flatten().map(Into::into);
            store.add_parsable_certificates(
                named.chain(rustls_native_certs::load_native_certs().certs),
            );
            Arc::new(store)
        };
        blocking::look_up(read).await.context("reading the CA certificates has timed out")
    }

    /// Starts TLS, and succeeds only if the server's certificate is valid for `name`.
    pub async fn secure(&self, stream: Stream, name: &str, version: Version) -> Result<Stream> {
        let store = self.store.get_or_try_init(|| self.load()).await?;
        let mut config = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(Arc::clone(store))
            .with_no_client_auth();
        let protocol: &[u8] = if version == Version::HTTP_2 { b"h2" } else { b"http/1.1" };
        config.alpn_protocols = vec![protocol.into()];
        let handshake =
            TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, stream);
        let stream = handshake.await.with_context(|| {
            format!("{name} gets no secret, since it is not verified (add a private CA certificate to `ca_certificates`)")
        })?;
        let is_agreed = stream.get_ref().1.alpn_protocol() == Some(protocol);
        ensure!(
            is_agreed || version != Version::HTTP_2,
            "{name} does not speak HTTP/2, which gRPC needs"
        );
        Ok(Box::new(stream))
    }
}

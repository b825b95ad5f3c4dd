//! Passes HTTP requests on to servers, with streamed bodies, upgrades and gRPC.

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Result;
use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, StatusCode, Uri, Version};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::model::error;
use crate::platform::sockets::BUFFER_BYTES;

/// How long an idle connection is reused. A name may move to another container while the first
/// still runs.
const REUSE_LIMIT: Duration = Duration::from_secs(5);

pub type Response = hyper::Response<Either<Incoming, Full<Bytes>>>;
type Dialling<T> = Pin<Box<dyn Future<Output = Result<T, Unreachable>> + Send>>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unreachable {
    #[error("nothing has this name")]
    Unknown,
    #[error("{0}")]
    Failed(String),
    /// The server exists, but this client may not reach it.
    #[error("{0}")]
    Forbidden(String),
}

impl From<anyhow::Error> for Unreachable {
    fn from(cause: anyhow::Error) -> Self {
        Self::Failed(error::describe(&cause))
    }
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}
pub type Stream = Box<dyn Duplex>;

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

#[derive(Clone)]
struct Connector(Arc<dyn Fn(Uri, Version) -> Dialling<Stream> + Send + Sync>, Version);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Unreachable;
    type Future = Dialling<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Unreachable>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let stream = self.0(uri, self.1);
        Box::pin(async { stream.await.map(TokioIo::new) })
    }
}

/// Keeps connections to the servers for further requests.
pub struct HttpRelay {
    http1: Client<Connector, Incoming>,
    http2: Client<Connector, Incoming>,
}

/// A response of our own, which browsers neither sniff nor cache.
pub fn page(status: StatusCode, kind: &'static str, text: String) -> Response {
    let mut response = Response::new(Either::Right(text.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn refusal(status: StatusCode, cause: impl std::fmt::Display) -> Response {
    page(status, "text/plain; charset=utf-8", format!("Slipway: {cause}\n"))
}

/// Serves an HTTP/1 or HTTP/2 client until it disconnects.
pub async fn serve<B, F>(client: impl Duplex, answer: impl Fn(Request<Incoming>) -> F)
where
    B: Body<Data = Bytes, Error = Box<dyn Error + Send + Sync>> + Send + 'static,
    F: Future<Output = hyper::Response<B>> + Send + 'static,
{
    let service = service_fn(|request| {
        let response = answer(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().timer(TokioTimer::new()).preserve_header_case(true);
    let _ = server.serve_connection_with_upgrades(TokioIo::new(client), service).await;
}

/// Carries bytes both ways once `client` has switched protocols.
pub async fn tunnel(
    client: OnUpgrade,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let mut client = TokioIo::new(client.await?);
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
        .await?;
    Ok(())
}

/// Removes the hop-by-hop headers (RFC 9110, 7.6.1).
fn remove_hop_headers(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<String> =
        named.flat_map(|list| list.split(',')).map(|name| name.trim().into()).collect();
    // A client must not be able to remove what the proxy says about it.
    let named = named.iter().filter(|name| !name.to_ascii_lowercase().starts_with("x-forwarded-"));
    let usual = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "upgrade"];
    for name in named.map(String::as_str).chain(usual) {
        headers.remove(name);
    }
}

pub fn is_grpc(version: Version, headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    version == Version::HTTP_2
        && kind.is_some_and(|kind| kind.split(['+', ';']).next() == Some("application/grpc"))
}

/// HTTP/2 may split the cookies, which HTTP/1 wants in one header.
fn convert_to_http1(request: &mut Request<Incoming>) {
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    let cookies: Vec<&[u8]> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

impl HttpRelay {
    /// `dial` gets the host and port of a request.
    pub fn new<S: Duplex, F>(dial: impl Fn(Uri) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<S, Unreachable>> + Send + 'static,
    {
        Self::by_version(move |uri, _| dial(uri))
    }

    /// `dial` also gets the version of HTTP that will be spoken.
    pub fn by_version<S: Duplex, F>(
        dial: impl Fn(Uri, Version) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<S, Unreachable>> + Send + 'static,
    {
        let dial = Arc::new(move |uri, version| -> Dialling<Stream> {
            let stream = dial(uri, version);
            Box::pin(async { Ok(Box::new(stream.await?) as Stream) })
        });
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(REUSE_LIMIT)
            .http1_preserve_header_case(true);
        Self {
            http1: builder.build(Connector(dial.clone(), Version::HTTP_11)),
            http2: builder.http2_only(true).build(Connector(dial, Version::HTTP_2)),
        }
    }

    /// `request` must have an absolute URL. `held` is kept until an upgraded connection closes.
    pub async fn pass(
        &self,
        mut request: Request<Incoming>,
        held: impl Send + 'static,
    ) -> Result<Response, Unreachable> {
        let upgrade = request.headers().get(header::UPGRADE).cloned();
        // An h2c upgrade is not forwarded, because its settings apply to this hop only.
        let upgrade = upgrade.filter(|protocol| protocol != "h2c");
        let client_upgrade = hyper::upgrade::on(&mut request);
        remove_hop_headers(request.headers_mut());
        if let Some(protocol) = upgrade {
            let switch = [
                (header::CONNECTION, HeaderValue::from_static("upgrade")),
                (header::UPGRADE, protocol),
            ];
            request.headers_mut().extend(switch);
        }
        let answer = if is_grpc(request.version(), request.headers()) {
            self.http2.request(request)
        } else {
            convert_to_http1(&mut request);
            self.http1.request(request)
        };
        let mut response = answer.await.map_err(|failure| {
            let of_dial =
                failure.source().and_then(|source| source.downcast_ref::<Unreachable>()).cloned();
            of_dial.unwrap_or_else(|| {
                anyhow::Error::new(failure)
                    .context("the server did not respond in plain HTTP")
                    .into()
            })
        })?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let _held = held;
                tunnel(client_upgrade, TokioIo::new(server.await?)).await
            });
        } else {
            remove_hop_headers(response.headers_mut());
            *response.version_mut() = Version::HTTP_11;
        }
        Ok(response.map(Either::Left))
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Channel};
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::net::UnixStream;

    use super::*;

    /// Tells what it was asked in a header, and echoes the body with its trailers, or an upgraded stream.
    async fn echo(mut request: Request<Incoming>) -> Response {
        let seen = format!("{:?} {:?}", request.version(), request.headers());
        let mut head = hyper::Response::builder().header("seen", seen);
        if let Some(protocol) = request.headers().get(header::UPGRADE) {
            head = head.status(101).header("upgrade", protocol).header("connection", "upgrade");
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut input, mut output) =
                    tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut input, &mut output).await
            });
        }
        head.body(Either::Left(request.into_body())).unwrap()
    }

    fn through_the_relay() -> DuplexStream {
        let relay = Arc::new(HttpRelay::new(|uri: Uri| async move {
            let (ours, server) = UnixStream::pair().unwrap();
            tokio::spawn(serve(server, echo));
            (uri.host() == Some("known")).then_some(ours).ok_or(Unreachable::Unknown)
        }));
        let (client, ours) = tokio::io::duplex(1 << 16);
        tokio::spawn(serve(ours, move |request| {
            let relay = Arc::clone(&relay);
            async move {
                relay
                    .pass(request, ())
                    .await
                    .unwrap_or_else(|cause| refusal(StatusCode::NOT_FOUND, cause))
            }
        }));
        client
    }

    async fn read_until(stream: &mut DuplexStream, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            text.push(stream.read_u8().await.unwrap().into());
        }
        text
    }

    #[tokio::test]
    async fn an_upgrade_passes_and_the_headers_of_one_connection_do_not() {
        let mut client = through_the_relay();
        client.write_all(b"GET http://other/ HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(
            read_until(&mut client, "nothing has this name\n").await.starts_with("HTTP/1.1 404")
        );
        let request = "GET http://known/ HTTP/1.1\r\nConnection: Upgrade, Own\r\nOwn: 1\r\nUpgrade: websocket\r\n\r\n";
        client.write_all(request.as_bytes()).await.unwrap();
        let head = read_until(&mut client, "\r\n\r\n").await;
        assert!(head.starts_with("HTTP/1.1 101") && !head.contains("\"own\""), "{head}");
        client.write_all(b"raw").await.unwrap();
        assert_eq!(read_until(&mut client, "raw").await, "raw");
    }

    #[test]
    fn a_client_cannot_remove_its_address_as_a_hop_header() {
        let mut headers = HeaderMap::new();
        headers.insert(header::CONNECTION, HeaderValue::from_static("X-Forwarded-For"));
        headers.insert("x-forwarded-for", HeaderValue::from_static("172.17.0.2"));
        remove_hop_headers(&mut headers);
        assert_eq!(
            headers.keys().map(|name| name.as_str()).collect::<Vec<_>>(),
            ["x-forwarded-for"]
        );
    }

    #[tokio::test]
    async fn bodies_stream_and_only_grpc_stays_http2() {
        let stream = TokioIo::new(through_the_relay());
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        for (kind, is_http2) in [("application/grpc+proto", true), ("application/grpc-web", false)]
        {
            let (mut input, body) = Channel::<Bytes>::new(1);
            let head =
                Request::post("http://known/").header("content-type", kind).header("cookie", "a=1");
            input.send_data("first".into()).await.unwrap();
            let mut response = client
                .send_request(head.header("cookie", "b=2").body(body).unwrap())
                .await
                .unwrap();
            let seen = response.headers()["seen"].to_str().unwrap();
            assert_eq!(
                (seen.starts_with("HTTP/2"), seen.contains("a=1; b=2")),
                (is_http2, !is_http2),
                "{seen}"
            );
            assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "first");
            if is_http2 {
                let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                input.send_trailers(status.clone()).await.unwrap();
                assert_eq!(response.collect().await.unwrap().trailers(), Some(&status));
            }
        }
    }
}

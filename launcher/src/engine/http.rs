//! Requests to Docker's API, each on a stream of its own.

use std::io;
use std::pin::{Pin, pin};
use std::task::{self, Poll};

use anyhow::{Context, Result, bail, ensure};
use http_body_util::{BodyExt, Channel, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use hyper::http::request::Builder;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::io::AsyncWrite;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;

const MAX_TEXT_BYTES: usize = 32 << 20;

/// Percent-encodes a component of a path or a query.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Where an image is inspected. Its name's slashes and colon belong in the path as they are.
pub fn image_path(name: &str) -> String {
    format!("/images/{}/json", escaped(name).replace("%2F", "/").replace("%3A", ":"))
}

/// Hides a failed write, which hyper would report instead of the response that says why the engine
/// has stopped reading.
struct LenientWriter(OwnedWriteHalf);

impl AsyncWrite for LenientWriter {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes).map(|count| count.or(Ok(bytes.len())))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context).map(|_| Ok(()))
    }
}

fn head(request: &str, content_type: &str) -> Builder {
    let (method, path) = request.split_once(' ').unwrap_or_default();
    Request::builder()
        .method(method)
        .uri(path)
        .header(HOST, "engine")
        .header(CONTENT_TYPE, content_type)
}

async fn exchange<B>(stream: UnixStream, request: Request<B>) -> Result<Response>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let (reader, writer) = stream.into_split();
    let stream = TokioIo::new(tokio::io::join(reader, LenientWriter(writer)));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    // The task ends when the response has been read or dropped.
    tokio::spawn(connection);
    let response = sender.send_request(request).await;
    let response = response.context("the engine did not answer; see `slipway logs --engine`")?;
    Ok(Response { status: response.status(), body: response.into_body() })
}

/// `request` is a method and a path.
pub async fn send(stream: UnixStream, request: &str, body: &[u8]) -> Result<Response> {
    let body = Full::new(Bytes::copy_from_slice(body));
    exchange(stream, head(request, "application/json").body(body)?).await
}

/// Sends the archive whose pieces `next` gives. If that fails, the engine sees the request broken off.
pub async fn upload(
    stream: UnixStream,
    request: &str,
    length: Option<u64>,
    mut next: impl AsyncFnMut() -> Result<Option<Bytes>>,
) -> Result<Response> {
    let (mut pieces, body) = Channel::<Bytes, io::Error>::new(1);
    let mut head = head(request, "application/x-tar");
    if let Some(length) = length {
        head = head.header(CONTENT_LENGTH, length);
    }
    let mut answer = pin!(exchange(stream, head.body(body)?));
    let mut feed = pin!(async move {
        loop {
            let Some(piece) = next().await.transpose() else { return Ok(()) };
            match piece {
                Ok(piece) => {
                    if pieces.send_data(piece).await.is_err() {
                        return Ok(());
                    }
                }
                Err(cause) => {
                    pieces.abort(io::ErrorKind::UnexpectedEof.into());
                    return Err(cause);
                }
            }
        }
    });
    tokio::select! {
        biased;
        fed = &mut feed => {
            fed?;
            answer.await
        }
        response = &mut answer => match response? {
            early if early.status.is_success() => feed.await.map(|()| early),
            refusal => Ok(refusal),
        },
    }
}

pub struct Response {
    pub status: StatusCode,
    body: Incoming,
}

impl Response {
    /// The next piece of the body. It is an error if the body is cut short.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let frame =
            self.body.frame().await.transpose().context("the engine's response is cut short")?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    async fn text(mut self) -> Result<String> {
        let mut bytes = Vec::new();
        while let Some(piece) = self.next().await? {
            bytes.extend(piece);
            ensure!(
                bytes.len() <= MAX_TEXT_BYTES,
                "the engine's response is over {} MiB",
                MAX_TEXT_BYTES >> 20
            );
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// Fails with the engine's message if the status is an error. `what` completes "the engine
    /// could not".
    pub async fn accepted(self, what: &str) -> Result<Self> {
        if self.status < StatusCode::BAD_REQUEST {
            return Ok(self);
        }
        let text = self.text().await?;
        bail!("the engine could not {what}: {}", field(&text, "message").unwrap_or(text).trim())
    }

    /// Like [`Self::accepted`], but returns the body. A response that streams progress may also end
    /// in an error.
    pub async fn successful(self, what: &str) -> Result<String> {
        let text = self.accepted(what).await?.text().await?;
        if text.contains("\"error\"")
            && let Some(failure) = field(&text, "error")
        {
            bail!("the engine could not {what}: {failure}");
        }
        Ok(text)
    }
}

/// The value of `key` in the first line that is a JSON object with that key.
fn field(text: &str, key: &str) -> Option<String> {
    text.lines()
        .find_map(|line| Some(serde_json::from_str::<Value>(line).ok()?[key].as_str()?.into()))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// An engine that reads the start of a request, answers, and hangs up.
    fn answering(answer: &'static str) -> UnixStream {
        let (ours, mut engine) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            assert!(engine.read(&mut [0; 512]).await.unwrap() > 0);
            engine.write_all(answer.as_bytes()).await.unwrap();
        });
        ours
    }

    async fn load(answer: &'static str) -> Result<String> {
        send(answering(answer), "POST /images/load", b"").await?.successful("load").await
    }

    #[tokio::test]
    async fn a_failure_is_found_across_chunks_and_a_cut_answer_is_one() {
        let split = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n{\"err\r\n9\r\nor\":\"no\"}\r\n0\r\n\r\n";
        assert_eq!(load(split).await.unwrap_err().to_string(), "the engine could not load: no");
        assert!(load(&split[..57]).await.unwrap_err().to_string().contains("cut short"));
        assert!(load("").await.unwrap_err().to_string().contains("did not answer"));
    }

    #[tokio::test]
    async fn an_engine_that_stops_reading_is_heard() {
        let refusal = "HTTP/1.1 500 No\r\nContent-Length: 18\r\n\r\n{\"message\":\"full\"}";
        let endless = async || Ok(Some(Bytes::from_static(&[0; 1 << 16])));
        let response = upload(answering(refusal), "PUT /a", None, endless).await.unwrap();
        assert!(response.successful("store").await.unwrap_err().to_string().ends_with(": full"));
    }

    #[tokio::test]
    async fn an_archive_that_cannot_be_read_never_looks_whole() {
        let (ours, mut engine) = UnixStream::pair().unwrap();
        let mut pieces = vec![Err(anyhow::anyhow!("unreadable")), Ok(Some("some".into()))];
        let outcome = upload(ours, "PUT /a", None, async || pieces.pop().unwrap()).await;
        assert_eq!(outcome.err().unwrap().to_string(), "unreadable");
        let mut request = String::new();
        engine.read_to_string(&mut request).await.unwrap();
        assert!(!request.ends_with("\n0\r\n\r\n"), "{request}");
    }
}

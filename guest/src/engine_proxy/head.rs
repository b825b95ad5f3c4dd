//! The heads of requests and responses, each with its original bytes.

use std::io;

use httparse::Header;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::Body;

pub(super) const MAX_HEAD_BYTES: usize = 1 << 20;
const MAX_HEADERS: usize = 128;

#[derive(Default)]
pub struct RequestHead {
    /// Empty at the end of the stream.
    pub bytes: Vec<u8>,
    pub method: String,
    /// The path and the query.
    pub target: String,
    /// The API's minor version, if the path names one.
    pub version: Option<u32>,
    pub body: Body,
    /// The engine may hijack the connection for a raw stream. Its response shows whether it has.
    pub may_hijack: bool,
    /// The client reads the response until the connection is closed.
    pub is_last: bool,
    /// The client sends the body only after a `100 Continue`.
    pub awaits_continue: bool,
}

#[derive(Default)]
pub struct AnswerHead {
    /// Empty at the end of the stream.
    pub bytes: Vec<u8>,
    pub status: u16,
    pub body: Body,
    pub is_json: bool,
    /// The engine closes the connection after this response.
    pub is_last: bool,
}

/// Reads up to a blank line, the end of the stream, or the limit of a head.
pub async fn read_lines(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let room = (MAX_HEAD_BYTES - bytes.len()) as u64;
        let count = stream.take(room).read_until(b'\n', &mut bytes).await?;
        if count <= 2 || !bytes.ends_with(b"\n") {
            return Ok(bytes);
        }
    }
}

/// The message of `head` with another body, which is sent whole and at once.
pub(super) fn with_body(head: &[u8], body: &[u8]) -> Vec<u8> {
    let is_kept = |line: &&[u8]| {
        let names = ["content-length:", "transfer-encoding:", "expect:"];
        let line = line.trim_ascii().to_ascii_lowercase();
        !line.is_empty() && !names.iter().any(|name| line.starts_with(name.as_bytes()))
    };
    let kept: Vec<&[u8]> = head.split_inclusive(|byte| *byte == b'\n').filter(is_kept).collect();
    [&kept.concat(), format!("Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}

fn value_of<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

/// `None` if the headers announce no body.
fn announced_body(headers: &[Header]) -> Option<Body> {
    if value_of(headers, "transfer-encoding").is_some() {
        return Some(Body::Chunks);
    }
    let length = String::from_utf8_lossy(value_of(headers, "content-length")?);
    Some(length.trim().parse().map_or(Body::Rest, Body::Bytes))
}

fn closes(version: Option<u8>, headers: &[Header]) -> bool {
    version == Some(0)
        || value_of(headers, "connection").is_some_and(|value| value.eq_ignore_ascii_case(b"close"))
}

impl RequestHead {
    /// A head that cannot be parsed is returned with the rest of the stream as its body.
    pub async fn read(client: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Self> {
        let bytes = read_lines(client).await?;
        let head = Self::parse(&bytes).unwrap_or_default();
        Ok(Self { bytes, ..head })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(bytes).ok()?.is_partial() {
            return None;
        }
        let target = request.path?;
        let mut head = Self {
            method: request.method?.into(),
            target: target.into(),
            version: target
                .strip_prefix("/v1.")
                .and_then(|rest| rest.split('/').next()?.parse().ok()),
            body: announced_body(request.headers).unwrap_or(Body::Bytes(0)),
            is_last: closes(request.version, request.headers),
            awaits_continue: value_of(request.headers, "expect").is_some(),
            ..Self::default()
        };
        head.may_hijack = value_of(request.headers, "upgrade").is_some()
            || matches!(head.path()[..], ["containers", _, "attach"] | ["exec", _, "start"]);
        // Some clients follow such a body with standard input, and never send the last chunk.
        if head.may_hijack && head.body == Body::Chunks {
            head.body = Body::Rest;
        }
        Some(head)
    }

    /// The parts of the path, without the API's version or Podman's `libpod`.
    pub fn path(&self) -> Vec<&str> {
        let is_prefix = |part: &&str| {
            let version = part.strip_prefix('v').unwrap_or("-");
            matches!(*part, "" | "libpod")
                || version.starts_with(|first: char| first.is_ascii_digit())
        };
        let path = self.target.split('?').next().unwrap_or_default();
        path.split('/').skip_while(is_prefix).collect()
    }

    /// The same head with another path and query.
    pub fn with_target(&self, target: &str) -> Vec<u8> {
        let rest = &self.bytes[self.method.len() + " ".len() + self.target.len()..];
        [format!("{} {target}", self.method).as_bytes(), rest].concat()
    }

    pub fn with_body(&self, body: &[u8]) -> Vec<u8> {
        with_body(&self.bytes, body)
    }
}

impl AnswerHead {
    /// A head that cannot be parsed is returned with the rest of the stream as its body.
    pub async fn read(
        engine: &mut (impl AsyncBufRead + Unpin),
        request: &RequestHead,
    ) -> io::Result<Self> {
        let bytes = read_lines(engine).await?;
        let head = Self::parse(&bytes, request).unwrap_or_default();
        Ok(Self { bytes, ..head })
    }

    fn parse(bytes: &[u8], request: &RequestHead) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut answer = httparse::Response::new(&mut headers);
        if answer.parse(bytes).ok()?.is_partial() {
            return None;
        }
        let status = answer.code?;
        let body = match status {
            101 => Body::Rest,
            100..200 | 204 | 304 => Body::Bytes(0),
            _ if request.method == "HEAD" => Body::Bytes(0),
            _ => announced_body(answer.headers).unwrap_or(Body::Rest),
        };
        let kind = value_of(answer.headers, "content-type").unwrap_or_default();
        Some(Self {
            bytes: Vec::new(),
            status,
            body,
            is_json: kind.starts_with(b"application/json"),
            is_last: closes(answer.version, answer.headers),
        })
    }

    /// Whether this is a 1xx response, which another head follows.
    pub fn is_interim(&self) -> bool {
        self.status < 200 && self.body == Body::Bytes(0)
    }
}

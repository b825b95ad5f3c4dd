//! As much HTTP as Docker's API needs.
//!
//! Requests are HTTP/1.0, in which the answer's body is plain bytes up to the end of the stream.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;

const MAX_RESPONSE_BYTES: u64 = 32 << 20;

pub type Body = BufReader<Take<UnixStream>>;

/// For a part of a path or a query.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Where an image is inspected. Its name's slashes and colon belong in the path as they are.
pub fn image_path(name: &str) -> String {
    format!("/images/{}/json", escaped(name).replace("%2F", "/").replace("%3A", ":"))
}

/// `request` is a method and a path. The caller sends the body.
pub async fn begin(stream: &mut UnixStream, request: &str, body_length: u64) -> Result<()> {
    let head = format!(
        "{request} HTTP/1.0\r\nHost: engine\r\nContent-Type: application/json\r\n\
         Content-Length: {body_length}\r\n\r\n"
    );
    Ok(stream.write_all(head.as_bytes()).await?)
}

/// Sends a body of unknown length, and tells `count` how much has gone.
pub async fn upload(
    stream: &mut UnixStream,
    request: &str,
    mut body: impl AsyncRead + Unpin,
    mut count: impl FnMut(u64),
) -> Result<()> {
    let head = format!(
        "{request} HTTP/1.1\r\nHost: engine\r\nConnection: close\r\n\
         Content-Type: application/x-tar\r\nTransfer-Encoding: chunked\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await?;
    let mut buffer = vec![0; 256 << 10];
    let mut sent = 0;
    loop {
        let length = body.read(&mut buffer).await?;
        let chunk = [format!("{length:x}\r\n").as_bytes(), &buffer[..length], b"\r\n"].concat();
        // If the engine stops reading, its answer says why.
        if stream.write_all(&chunk).await.is_err() || length == 0 {
            return Ok(());
        }
        sent += length as u64;
        count(sent);
    }
}

/// Returns the status, and the stream at the start of the body.
pub async fn response(stream: UnixStream) -> Result<(u16, Body)> {
    let mut body = BufReader::new(stream.take(MAX_RESPONSE_BYTES));
    let mut line = String::new();
    body.read_line(&mut line).await?;
    let status = line.split(' ').nth(1).and_then(|code| code.parse().ok());
    let status = status.context("the engine did not answer; see `slipway logs --engine`")?;
    while !line.trim_end().is_empty() {
        line.clear();
        body.read_line(&mut line).await?;
    }
    Ok((status, body))
}

/// The body of an answer that must be a success. `what` completes "the engine could not".
pub async fn accepted(what: &str, stream: UnixStream) -> Result<Body> {
    let (status, mut body) = response(stream).await?;
    let mut text = String::new();
    if status >= 400 {
        body.read_to_string(&mut text).await?;
        bail!("the engine could not {what}: {}", field(&text, "message").unwrap_or(text).trim());
    }
    Ok(body)
}

/// The same, as text. An answer that reports progress may also end in a failure.
pub async fn successful(what: &str, stream: UnixStream) -> Result<String> {
    let mut text = String::new();
    accepted(what, stream).await?.read_to_string(&mut text).await?;
    let failure = text.contains("\"error\"").then(|| field(&text, "error")).flatten();
    ensure!(failure.is_none(), "the engine could not {what}: {}", failure.unwrap_or_default());
    Ok(text)
}

/// From the first line that is a JSON object with this key.
fn field(text: &str, key: &str) -> Option<String> {
    text.lines()
        .find_map(|line| Some(serde_json::from_str::<Value>(line).ok()?[key].as_str()?.into()))
}

//! Proxies Docker's API between a client and the engine, one request and response at a time. The
//! host's proxy and the guest's are both built on it.
//!
//! It changes no byte unless a hook does. It does not use hyper, since an engine may follow a plain
//! `200` with a raw stream in both directions, which hyper cannot hand over.

mod body;
mod head;
pub mod port_ranges;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::pin;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

pub use self::body::Body;
pub use self::head::{AnswerHead, RequestHead, read_lines};

const BUFFER_BYTES: usize = 64 << 10;
/// The size limit for a response that is corrected.
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const HANG_UP_INTERVAL: Duration = Duration::from_secs(5);

/// Changes the JSON body of a response.
pub type Correction = Box<dyn FnOnce(&mut Value) + Send>;

/// A connection to a client, or to the engine.
pub struct Peer {
    pub reader: BufReader<OwnedReadHalf>,
    pub writer: OwnedWriteHalf,
}

/// The state of both connections after a response.
#[derive(Clone, Copy, PartialEq)]
enum Afterwards {
    Open,
    Closed,
    /// The engine's output has ended, and the client's input may go on.
    Raw,
}

impl Peer {
    pub fn new(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self { reader: BufReader::with_capacity(BUFFER_BYTES, reader), writer }
    }

    /// Returns when the peer has sent something, or has closed the connection. It reads nothing.
    pub async fn until_readable(&mut self) {
        let _ = self.reader.fill_buf().await;
    }
}

/// The proxy does not read from a client while the engine is not reading, so it must poll to notice
/// that the client has died.
async fn until_hung_up(client: BorrowedFd<'_>) {
    let has_hung_up = || {
        let mut watched = [PollFd::new(client, PollFlags::POLLOUT)];
        let _ = poll(&mut watched, PollTimeout::ZERO);
        // macOS reports a hang-up even when the client has only half-closed the connection.
        watched[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))
            && send(client.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT) == Err(Errno::EPIPE)
    };
    tokio::time::sleep(HANG_UP_INTERVAL).await;
    while !has_hung_up() {
        tokio::time::sleep(HANG_UP_INTERVAL).await;
    }
    // What the client has sent can still arrive.
    tokio::time::sleep(HANG_UP_INTERVAL).await;
}

async fn pass_corrected(
    head: &AnswerHead,
    correct: Correction,
    engine: &mut BufReader<OwnedReadHalf>,
    client: &mut OwnedWriteHalf,
) -> io::Result<()> {
    let body = head.body.read(engine, MAX_ANSWER_BYTES).await?;
    let mut body = body.ok_or_else(|| io::Error::other("the engine's response is too long"))?;
    if let Ok(given) = serde_json::from_slice::<Value>(&body) {
        let mut answer = given.clone();
        correct(&mut answer);
        if answer != given {
            body = format!("{answer}\n").into();
        }
    }
    client.write_all(&head::with_body(&head.bytes, &body)).await
}

async fn pass_answer<F: Future<Output = Option<Correction>>>(
    request: &RequestHead,
    after: impl FnOnce(u16) -> F,
    turned_raw: &Notify,
    engine: &mut BufReader<OwnedReadHalf>,
    client: &mut OwnedWriteHalf,
) -> io::Result<Afterwards> {
    let mut head = AnswerHead::read(engine, request).await?;
    while head.is_interim() {
        client.write_all(&head.bytes).await?;
        head = AnswerHead::read(engine, request).await?;
    }
    if head.bytes.is_empty() {
        return Ok(Afterwards::Closed);
    }
    match after(head.status).await.filter(|_| head.is_json && head.body != Body::Bytes(0)) {
        Some(correct) => pass_corrected(&head, correct, engine, client).await?,
        None if head.body == Body::Rest => {
            turned_raw.notify_one();
            client.write_all(&head.bytes).await?;
            head.body.pass(engine, client).await?;
            client.shutdown().await?;
            return Ok(Afterwards::Raw);
        }
        None => {
            client.write_all(&head.bytes).await?;
            head.body.pass(engine, client).await?;
        }
    }
    let is_last =
        request.is_last || head.is_last || [request.body, head.body].contains(&Body::Rest);
    Ok(if is_last { Afterwards::Closed } else { Afterwards::Open })
}

/// Forwards what follows a request: its raw stream, and the client's end of file, at which the
/// engine cancels the request.
async fn pass_the_rest(
    turned_raw: &Notify,
    client: &mut BufReader<OwnedReadHalf>,
    engine: &mut OwnedWriteHalf,
) -> io::Result<()> {
    if client.fill_buf().await.is_ok_and(|waiting| !waiting.is_empty()) {
        // Only the response shows whether these bytes are the next request.
        turned_raw.notified().await;
        let _ = Body::Rest.pass(client, engine).await;
    }
    engine.shutdown().await
}

/// Forwards one request and its response. Returns whether the connections can be reused.
///
/// `rewritten` is sent in place of a request that has been read whole. `after` gets the response's
/// status, and the client waits for it.
pub async fn exchange<F: Future<Output = Option<Correction>>>(
    client: &mut Peer,
    engine: &mut Peer,
    request: &RequestHead,
    rewritten: Option<Vec<u8>>,
    after: impl FnOnce(u16) -> F,
) -> io::Result<bool> {
    // SAFETY: `client` owns the descriptor, and is borrowed for longer than this is used.
    let hung_up =
        until_hung_up(unsafe { BorrowedFd::borrow_raw(client.writer.as_ref().as_raw_fd()) });
    let turned_raw = Notify::new();
    let both_directions = async {
        let answer =
            pass_answer(request, after, &turned_raw, &mut engine.reader, &mut client.writer);
        let mut answer = pin!(answer);
        let mut early: Option<Afterwards> = None;
        let is_sent = {
            let mut sending = pin!(async {
                let Some(whole) = rewritten else {
                    engine.writer.write_all(&request.bytes).await?;
                    return request.body.pass(&mut client.reader, &mut engine.writer).await;
                };
                engine.writer.write_all(&whole).await
            });
            // An engine may respond before it has read the body.
            tokio::select! {
                sent = &mut sending => sent.is_ok(),
                afterwards = &mut answer => {
                    let afterwards = afterwards?;
                    early = Some(afterwards);
                    afterwards != Afterwards::Closed && sending.await.is_ok()
                }
            }
        };
        let mut rest = pin!(pass_the_rest(&turned_raw, &mut client.reader, &mut engine.writer));
        let afterwards = match early {
            Some(afterwards) => afterwards,
            None => tokio::select! {
                afterwards = &mut answer => afterwards?,
                _ = &mut rest => return answer.await.map(|_| false),
            },
        };
        if afterwards == Afterwards::Raw && is_sent {
            rest.await?;
        }
        Ok(afterwards == Afterwards::Open && is_sent)
    };
    tokio::select! {
        outcome = both_directions => outcome,
        () = hung_up => Ok(false),
    }
}

#[cfg(test)]
mod tests;

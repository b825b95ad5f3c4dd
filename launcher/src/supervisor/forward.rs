//! Carries the host's stream connections into the guest.

use std::io;
use std::time::Duration;

use slipway_guest::protocol::Target;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener, UnixStream};

use crate::agent::Agent;

pub const BUFFER_BYTES: usize = 64 << 10;

/// Accepting fails while descriptors are short, which passes.
pub async fn persistently<T, F: Future<Output = io::Result<T>>>(
    mut attempt: impl FnMut() -> F,
) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

pub async fn serve_unix(listener: UnixListener, agent: Agent, target: Target) {
    loop {
        let (client, _) = persistently(|| listener.accept()).await;
        tokio::spawn(relay(client.into_split(), agent.clone(), target.clone()));
    }
}

pub async fn serve_tcp(listener: TcpListener, agent: Agent, target: Target) {
    loop {
        let (client, _) = persistently(|| listener.accept()).await;
        let _ = client.set_nodelay(true);
        tokio::spawn(relay(client.into_split(), agent.clone(), target.clone()));
    }
}

async fn relay(
    client: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    agent: Agent,
    target: Target,
) {
    if let Ok(guest) = agent.connect(target).await {
        join(client, guest).await;
    }
}

pub async fn join(host: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin), guest: UnixStream) {
    let (from_guest, to_guest) = guest.into_split();
    // A server may answer and stop reading, so neither direction's end cuts the other short.
    tokio::join!(pump(host.0, to_guest), pump(from_guest, host.1));
}

pub async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    // Not zeroed, so an idle connection touches little of it.
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await.is_ok_and(|count| count > 0)
        && to.write_all(&buffer).await.is_ok()
    {
        buffer.clear();
    }
    let _ = to.shutdown().await;
}

//! The shell of `debug` over a WebSocket. Binary messages carry the keys and the screen. A text
//! message from the client is the terminal size. One from the server is the shell's error.

use anyhow::Result;
use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{Message, WebSocket};
use axum::response::Response;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{oneshot, watch};

use super::endpoint::Call;
use crate::integrations::ssh::RemoteTerminal;
use crate::model::error;
use crate::ops::helper::block_on;

pub const PATH: &str = "/v1/machines/{profile}/terminal";
const PROTOCOL: &str = "slipway.terminal";
const BUFFER_BYTES: usize = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Subject {
    target: String,
    container: Option<String>,
}

#[derive(Deserialize)]
struct Size {
    columns: u16,
    rows: u16,
}

pub async fn open(call: Call, upgrade: WebSocketUpgrade) -> Response {
    let upgrade = upgrade.protocols([PROTOCOL]).max_message_size(MAX_MESSAGE_BYTES);
    upgrade.on_upgrade(async |socket| _ = converse(call, socket).await)
}

/// The shell ends when the returned receiver is dropped.
fn start_shell(call: Call, terminal: RemoteTerminal) -> Result<oneshot::Receiver<Result<u8>>> {
    let (mut sender, ended) = oneshot::channel();
    let shell = async move || {
        let Subject { target, container } = call.input()?;
        call.slipway()?.debug_on(terminal, &target, container.as_deref()).await
    };
    std::thread::Builder::new().spawn(move || {
        let outcome = block_on(async {
            tokio::select! {
                outcome = shell() => outcome,
                () = sender.closed() => Ok(0),
            }
        });
        let _ = sender.send(outcome);
    })?;
    Ok(ended)
}

/// Returns when the shell exits, and fails when the client disconnects.
async fn relay(
    socket: &mut WebSocket,
    shell: DuplexStream,
    size: &watch::Sender<(u32, u32)>,
) -> Result<()> {
    let (mut screen, mut keys) = tokio::io::split(shell);
    let (mut output, mut typed) = (vec![0; BUFFER_BYTES], Vec::new());
    loop {
        tokio::select! {
            read = screen.read(&mut output) => match read? {
                0 => return Ok(()),
                count => socket.send(Message::binary(output[..count].to_vec())).await?,
            },
            // The screen must be read meanwhile, or a long paste would wait for its own echo.
            written = keys.write(&typed), if !typed.is_empty() => {
                typed.drain(..written.unwrap_or(usize::MAX).min(typed.len()));
            }
            message = socket.recv(), if typed.len() < MAX_MESSAGE_BYTES => match message.transpose()? {
                Some(Message::Binary(bytes)) => typed.extend(bytes),
                Some(Message::Text(text)) => {
                    let Size { columns, rows } = serde_json::from_str(&text)?;
                    size.send_replace((columns.into(), rows.into()));
                }
                Some(Message::Close(_)) | None => anyhow::bail!("the client disconnected"),
                Some(_) => {}
            },
        }
    }
}

async fn converse(call: Call, mut socket: WebSocket) -> Result<()> {
    let (shell, stream) = tokio::io::duplex(BUFFER_BYTES);
    let (sizes, size) = watch::channel((80, 24));
    let ended = start_shell(call, RemoteTerminal { stream, size })?;
    relay(&mut socket, shell, &sizes).await?;
    if let Err(cause) = ended.await? {
        socket.send(Message::text(error::describe(&cause))).await?;
    }
    Ok(socket.send(Message::Close(None)).await?)
}

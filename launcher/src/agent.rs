//! The host's side of the agent's protocol. Nothing that the guest sends is trusted.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use slipway_guest::contract::Check;
use slipway_guest::protocol::{self, Command, Health, Hello, Reply, Request, Target};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::text;

/// Of each of a command's two outputs, only the last this much is kept.
const MAX_OUTPUT_BYTES: usize = 4 << 20;

/// Reaches the agent through the socket that every backend serves.
#[derive(Clone, Debug)]
pub struct Agent {
    pub socket: PathBuf,
}

#[derive(Debug, Default)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Reads one length-prefixed JSON message.
pub async fn read_message<T: serde::de::DeserializeOwned>(
    stream: &mut UnixStream,
) -> std::io::Result<T> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix).await?;
    let mut body = vec![0; protocol::body_length(prefix)?];
    stream.read_exact(&mut body).await?;
    Ok(serde_json::from_slice(&body)?)
}

async fn next_reply(stream: &mut UnixStream) -> Result<Reply> {
    match read_message(stream)
        .await
        .context("the guest's agent did not answer; see `slipway logs`")?
    {
        Reply::Error(message) => bail!("in the guest: {message}"),
        reply => Ok(reply),
    }
}

fn unexpected() -> anyhow::Error {
    anyhow!("the guest's agent gave an answer to another question; run `slipway restart`")
}

impl Agent {
    async fn ask(&self, request: Request) -> Result<(Reply, UnixStream)> {
        let mut stream =
            UnixStream::connect(&self.socket).await.context("the machine is not running")?;
        let hello = protocol::encode(&Hello { version: protocol::VERSION, request })?;
        stream.write_all(&hello).await.context("the guest's agent is not listening")?;
        Ok((next_reply(&mut stream).await?, stream))
    }

    pub async fn health(&self) -> Result<Health> {
        match self.ask(Request::Health).await?.0 {
            Reply::Health(health) => Ok(health),
            _ => Err(unexpected()),
        }
    }

    pub async fn contract(&self) -> Result<Vec<Check>> {
        match self.ask(Request::Contract).await?.0 {
            Reply::Contract(checks) => Ok(checks),
            _ => Err(unexpected()),
        }
    }

    pub async fn connect(&self, target: Target) -> Result<UnixStream> {
        match self.ask(Request::Connect(target)).await? {
            (Reply::Connected, stream) => Ok(stream),
            _ => Err(unexpected()),
        }
    }

    pub async fn shut_down(&self) -> Result<()> {
        self.ask(Request::Shutdown).await.map(drop)
    }

    /// Runs a program to its end, showing `watch` each line of its standard error.
    pub async fn exec(&self, command: Command, mut watch: impl FnMut(&str)) -> Result<Output> {
        let (mut reply, mut stream) = self.ask(Request::Exec(command)).await?;
        let mut output = Output::default();
        loop {
            let (kept, line) = match reply {
                Reply::Stdout(line) => (&mut output.stdout, line),
                Reply::Stderr(line) => {
                    watch(&line);
                    (&mut output.stderr, line)
                }
                Reply::Exited(code) => return Ok(Output { code, ..output }),
                _ => return Err(unexpected()),
            };
            kept.extend([&line, "\n"]);
            if kept.len() > 2 * MAX_OUTPUT_BYTES {
                kept.drain(..kept.ceil_char_boundary(kept.len() - MAX_OUTPUT_BYTES));
            }
            reply = next_reply(&mut stream).await?;
        }
    }

    /// Runs a program that must succeed, and returns what it printed.
    pub async fn run(&self, command: Command) -> Result<String> {
        let name = command.argv.join(" ");
        let output = self.exec(command, |_| {}).await?;
        ensure!(
            output.code == 0,
            "`{name}` failed in the guest:\n{}",
            text::last_lines(&output.stderr, 10)
        );
        Ok(output.stdout)
    }
}

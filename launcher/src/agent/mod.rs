//! The host's side of the agent's protocol. Nothing that the guest sends is trusted.

mod clients;
mod input;
mod network;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use slipway_guest::contract::Check;
use slipway_guest::protocol::{
    self, Command, Health, Hello, Identity, Listener, Network, Reply, Request, Target, Usage,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub use self::input::Input;
use crate::model::error::{ErrorCode, Failure};
use crate::model::text;
use crate::platform::host::IS_MAC;
use crate::store::Machine;

/// Long output is truncated from the front. At least this much of stdout and of stderr is kept.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const HEALTH_INTERVAL: Duration = Duration::from_secs(2);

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

/// A program's stdout and stderr, streamed line by line.
pub struct OutputLines(BufReader<UnixStream>);

impl OutputLines {
    /// `None` once the program has ended.
    pub async fn next(&mut self) -> Result<Option<String>> {
        match next_reply(&mut self.0).await? {
            Reply::Stdout(line) | Reply::Stderr(line) => Ok(Some(line)),
            Reply::Exited(_) => Ok(None),
            _ => Err(unexpected()),
        }
    }
}

/// Reads one length-prefixed JSON message.
pub async fn read_message<T: serde::de::DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> std::io::Result<T> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix).await?;
    let mut body = vec![0; protocol::body_length(prefix)?];
    stream.read_exact(&mut body).await?;
    Ok(serde_json::from_slice(&body)?)
}

async fn next_reply(stream: &mut (impl AsyncRead + Unpin)) -> Result<Reply> {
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
    pub fn of(machine: &Machine) -> Self {
        Self { socket: machine.agent_socket() }
    }

    /// Retries on macOS, where a full backlog (128 connections) gives the same error as no
    /// listener.
    async fn dial(&self) -> std::io::Result<UnixStream> {
        let mut pauses_ms = [1, 4, 16, 64, 256].into_iter().filter(|_| IS_MAC);
        loop {
            match (UnixStream::connect(&self.socket).await, pauses_ms.next()) {
                (Err(error), Some(pause)) if error.kind() == ErrorKind::ConnectionRefused => {
                    tokio::time::sleep(Duration::from_millis(pause)).await
                }
                (outcome, _) => return outcome,
            }
        }
    }

    async fn send(&self, request: Request) -> Result<UnixStream> {
        match &request {
            // Only the program is logged, since its arguments may be scripts or contain secrets.
            Request::Exec(command) => {
                tracing::debug!("runs {:?} in the guest", command.argv.first())
            }
            Request::Reseed(_) => tracing::debug!("gives the guest a seed"),
            Request::TakeIdentity(_) => tracing::debug!("gives the guest its identity"),
            Request::Health => tracing::trace!("asks the agent: {request:?}"),
            _ => tracing::debug!("asks the agent: {request:?}"),
        }
        let mut stream = self.dial().await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                anyhow!(Failure::new(
                    ErrorCode::NotRunning,
                    "the machine is not running",
                    "start it with `slipway up`"
                ))
            }
            _ => anyhow!(error).context("cannot reach the guest's agent"),
        })?;
        slipway_net::enlarge_buffers(&stream);
        let hello = protocol::encode(&Hello { version: protocol::VERSION, request })?;
        stream.write_all(&hello).await.context("the guest's agent is not listening")?;
        Ok(stream)
    }

    async fn ask(&self, request: Request) -> Result<(Reply, UnixStream)> {
        let mut stream = self.send(request).await?;
        Ok((next_reply(&mut stream).await?, stream))
    }

    pub async fn health(&self) -> Result<Health> {
        match self.ask(Request::Health).await?.0 {
            Reply::Health(health) => Ok(health),
            _ => Err(unexpected()),
        }
    }

    /// Runs `work`, and meanwhile calls `watch` periodically with the first and the latest health
    /// report.
    pub async fn watching_health<T>(
        &self,
        work: impl Future<Output = T>,
        mut watch: impl FnMut(&Health, &Health),
    ) -> T {
        let poll = async {
            let mut first = None;
            loop {
                if let Ok(latest) = self.health().await {
                    watch(first.get_or_insert_with(|| latest.clone()), &latest);
                }
                tokio::time::sleep(HEALTH_INTERVAL).await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = poll => never,
        }
    }

    /// Returns the restart counts of the engine and of the agent.
    pub async fn restarts(&self) -> Result<(u32, u32)> {
        match self.ask(Request::Restarts).await?.0 {
            Reply::Restarts { engine, agent } => Ok((engine, agent)),
            _ => Err(unexpected()),
        }
    }

    pub async fn usage(&self) -> Result<Usage> {
        match self.ask(Request::Usage).await?.0 {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(unexpected()),
        }
    }

    /// Releases part of the reserved space if the data disk is full.
    pub async fn release_reserve(&self) -> Result<()> {
        self.ask(Request::ReleaseReserve).await.map(drop)
    }

    pub async fn contract(&self) -> Result<Vec<Check>> {
        match self.ask(Request::Contract).await?.0 {
            Reply::Contract(checks) => Ok(checks),
            _ => Err(unexpected()),
        }
    }

    pub async fn network_of(&self, pid: u32) -> Result<Network> {
        match self.ask(Request::Network(pid)).await?.0 {
            Reply::Network(network) => Ok(network),
            _ => Err(unexpected()),
        }
    }

    pub async fn connect(&self, target: Target) -> Result<UnixStream> {
        self.open(Request::Connect(target)).await
    }

    /// Sends a request after which the stream carries raw bytes.
    pub async fn open(&self, request: Request) -> Result<UnixStream> {
        match self.ask(request).await? {
            (Reply::Connected, stream) => Ok(stream),
            _ => Err(unexpected()),
        }
    }

    /// Calls `take` with the guest's listening sockets, now and at each change, until the agent
    /// disconnects.
    pub async fn follow_listeners<F: Future<Output = ()>>(
        &self,
        take: impl Fn(Vec<Listener>) -> F,
    ) -> Result<()> {
        let mut stream = self.send(Request::Listeners).await?;
        while let Reply::Listeners(listeners) = next_reply(&mut stream).await? {
            take(listeners).await;
        }
        Err(unexpected())
    }

    /// Adds `step` to the guest's clock, and reads it. Both are in microseconds.
    pub async fn clock(&self, step: i64) -> Result<i64> {
        match self.ask(Request::Clock(step)).await?.0 {
            Reply::Clock(now) => Ok(now),
            _ => Err(unexpected()),
        }
    }

    pub async fn reseed(&self) -> Result<()> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed)?;
        self.ask(Request::Reseed(seed)).await.map(drop)
    }

    pub async fn give_identity(&self, identity: Identity) -> Result<()> {
        self.ask(Request::TakeIdentity(identity)).await.map(drop)
    }

    pub async fn shut_down(&self) -> Result<()> {
        self.ask(Request::Shutdown).await.map(drop)
    }

    /// Runs a program until it exits, and calls `watch` with each line of its standard error.
    pub async fn exec(&self, command: Command, watch: impl FnMut(&str)) -> Result<Output> {
        self.exec_with(command, Input::text(""), watch).await
    }

    pub async fn exec_with(
        &self,
        mut command: Command,
        input: Input<'_>,
        watch: impl FnMut(&str),
    ) -> Result<Output> {
        command.input_bytes = input.bytes;
        let mut stream = self.send(Request::Exec(command)).await?;
        let (replies, mut to_guest) = stream.split();
        let sending = async {
            input.send(&mut to_guest).await?;
            std::future::pending().await
        };
        tokio::select! {
            failure = sending => failure,
            output = collect_output(replies, watch) => output,
        }
    }

    /// Starts a program, which is killed when its output is dropped.
    pub async fn spawn(&self, command: Command) -> Result<OutputLines> {
        Ok(OutputLines(BufReader::new(self.send(Request::Exec(command)).await?)))
    }

    pub async fn succeeds(&self, command: Command) -> Result<bool> {
        Ok(self.exec(command, |_| {}).await?.code == 0)
    }

    /// Runs a program that must succeed, and returns what it printed.
    pub async fn run(&self, command: Command) -> Result<String> {
        self.feed(command, Input::text("")).await
    }

    /// Like [`Self::run`], with `input` as the program's standard input.
    pub async fn feed(&self, command: Command, input: Input<'_>) -> Result<String> {
        let is_script = command.argv.iter().any(|word| word.contains(' '));
        let name =
            if is_script { "a command".into() } else { format!("`{}`", command.argv.join(" ")) };
        let output = self.exec_with(command, input, |_| {}).await?;
        ensure!(
            output.code == 0,
            "{name} failed in the guest:\n{}",
            text::last_lines(&output.stderr, 10)
        );
        Ok(output.stdout)
    }
}

async fn collect_output(
    mut replies: impl AsyncRead + Unpin,
    mut watch: impl FnMut(&str),
) -> Result<Output> {
    let mut output = Output::default();
    loop {
        let (kept, line) = match next_reply(&mut replies).await? {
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
    }
}

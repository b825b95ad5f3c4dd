//! A shell or a command in the guest: SSH over the agent's stream, with the host key pinned.

use std::fs::File;
use std::future::pending;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::termios::{self, SetArg, Termios};
use russh::client::{self, Msg};
use russh::keys::{PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate};
use russh::{Channel, ChannelMsg, Sig};
use slipway_guest::boot::{SSH_SOCKET, USER};
use slipway_guest::protocol::Target;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::agent::Agent;
use crate::model::error::{ErrorCode, Failure, OutputClosed};
use crate::model::text;
use crate::store::{Keys, Machine};

/// Users have this argument in their SSH configuration, so it must not change.
pub const PROXY_ARGUMENT: &str = "__ssh-proxy";
const MAX_COMPLAINT_BYTES: usize = 4096;

struct PinnedHost(PublicKey);

impl client::Handler for PinnedHost {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        offered: &PublicKeyOrCertificate,
    ) -> Result<bool, russh::Error> {
        Ok(
            matches!(offered, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == self.0.key_data()),
        )
    }
}

/// Passes every key to the guest, until it is dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Result<Self> {
        let usual = termios::tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}

/// Columns and rows.
fn terminal_size() -> (u32, u32) {
    let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, or nothing if it fails.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut size) };
    (size.ws_col.into(), size.ws_row.into())
}

async fn connect(agent: &Agent) -> Result<UnixStream> {
    agent.connect(Target::Unix(SSH_SOCKET.into())).await
}

async fn log_in(machine: &Machine) -> Result<client::Handle<PinnedHost>> {
    let keys = Keys::of(machine)?;
    let pinned = PinnedHost(keys.host.public_key().clone());
    let mut session =
        match client::connect_stream(Arc::default(), connect(&Agent::of(machine)).await?, pinned)
            .await
        {
            Err(russh::Error::UnknownKey) => bail!(Failure::new(
                ErrorCode::NeedsRestart,
                "the guest's SSH host key is not this machine's",
                format!("run `{}` to restore it", machine.command("restart"))
            )),
            other => other.context("cannot start an SSH session")?,
        };
    let login = session
        .authenticate_publickey(USER, PrivateKeyWithHashAlg::new(Arc::new(keys.user), None))
        .await?;
    ensure!(
        login.success(),
        Failure::new(
            ErrorCode::NeedsRestart,
            "the guest refused this machine's SSH key",
            format!("run `{}` to restore it", machine.command("restart"))
        )
    );
    Ok(session)
}

fn command_line(argv: &[String]) -> String {
    argv.iter().map(|word| text::shell_word(word)).collect::<Vec<_>>().join(" ")
}

/// Runs `argv`, which must succeed, between two files.
pub async fn transfer(
    machine: &Machine,
    argv: &[String],
    input: Option<File>,
    output: Option<File>,
) -> Result<()> {
    let session = log_in(machine).await?;
    let channel = session.channel_open_session().await?;
    channel.exec(false, command_line(argv)).await?;
    let input: Box<dyn AsyncRead + Send + Unpin> = match input {
        Some(file) => Box::new(tokio::fs::File::from_std(file)),
        None => Box::new(tokio::io::empty()),
    };
    let output: Box<dyn AsyncWrite + Send + Unpin> = match output {
        Some(file) => Box::new(tokio::fs::File::from_std(file)),
        None => Box::new(tokio::io::sink()),
    };
    let mut complaints = Vec::new();
    let keep = async |bytes: &[u8]| {
        complaints.extend(bytes);
        complaints.drain(..complaints.len().saturating_sub(MAX_COMPLAINT_BYTES));
        Ok(())
    };
    let code = converse(channel, input, output, keep, pending).await?;
    ensure!(
        code == 0,
        "{}",
        text::last_lines(&String::from_utf8_lossy(&complaints), 5).trim_start()
    );
    Ok(())
}

/// Runs `argv` with no input, and with these for its standard output and error. Returns its exit code.
pub async fn run_into(machine: &Machine, argv: &[String], files: [File; 2]) -> Result<u8> {
    let session = log_in(machine).await?;
    let channel = session.channel_open_session().await?;
    channel.exec(false, command_line(argv)).await?;
    let [output, mut errors] = files.map(tokio::fs::File::from_std);
    let complain = async |bytes: &[u8]| write_out(&mut errors, bytes).await;
    converse(channel, tokio::io::empty(), output, complain, pending).await
}

/// Runs `argv`, each word as it is, or a shell if there is none. Returns its exit code.
pub async fn run(machine: &Machine, argv: &[String], directory: Option<&Path>) -> Result<u8> {
    let session = log_in(machine).await?;
    let channel = session.channel_open_session().await?;
    let terminal = (io::stdin().is_terminal() && io::stdout().is_terminal())
        .then(RawTerminal::enter)
        .transpose()?;
    if terminal.is_some() {
        let kind = std::env::var("TERM").unwrap_or_else(|_| "xterm".into());
        let (columns, rows) = terminal_size();
        channel.request_pty(false, &kind, columns, rows, 0, 0, &[]).await?;
    }
    let command = match argv {
        [] => r#"exec "$SHELL" -l"#.into(),
        _ => command_line(argv),
    };
    // If the guest's user may not enter the directory, the command runs in the home directory.
    let enter = directory
        .map(|path| format!("cd {} 2>/dev/null; ", text::shell_word(&path.to_string_lossy())));
    channel.exec(false, enter.unwrap_or_default() + &command).await?;
    let complain = async |bytes: &[u8]| write_out(&mut tokio::io::stderr(), bytes).await;
    let mut resized = signal(SignalKind::window_change())?;
    let next_size = async || {
        resized.recv().await;
        terminal_size()
    };
    converse(channel, tokio::io::stdin(), tokio::io::stdout(), complain, next_size).await
}

/// A terminal that is not this process's own.
pub struct RemoteTerminal {
    /// Carries the terminal's input and output.
    pub stream: DuplexStream,
    /// Columns and rows.
    pub size: watch::Receiver<(u32, u32)>,
}

/// Runs `argv` on `terminal`, and returns its exit code.
pub async fn run_on(terminal: RemoteTerminal, machine: &Machine, argv: &[String]) -> Result<u8> {
    let RemoteTerminal { stream, mut size } = terminal;
    let session = log_in(machine).await?;
    let channel = session.channel_open_session().await?;
    let (columns, rows) = *size.borrow_and_update();
    channel.request_pty(false, "xterm-256color", columns, rows, 0, 0, &[]).await?;
    channel.exec(false, command_line(argv)).await?;
    let (keys, screen) = tokio::io::split(stream);
    let next_size = async || match size.changed().await {
        Ok(()) => *size.borrow_and_update(),
        Err(_) => pending().await,
    };
    converse(channel, keys, screen, async |_| Ok(()), next_size).await
}

/// Like [`run`], but returns on SIGTERM instead of dying, so that the terminal is restored.
pub async fn run_until_terminated(
    machine: &Machine,
    argv: &[String],
    directory: Option<&Path>,
) -> Result<u8> {
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        code = run(machine, argv, directory) => code,
        _ = terminated.recv() => Ok(code_for(&Sig::TERM)),
    }
}

async fn write_out(output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    match async { output.write_all(bytes).await.and(output.flush().await) }.await {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        other => Ok(other?),
    }
}

async fn converse(
    channel: Channel<Msg>,
    input: impl AsyncRead + Send + Unpin + 'static,
    mut output: impl AsyncWrite + Unpin,
    mut complain: impl AsyncFnMut(&[u8]) -> Result<()>,
    mut next_size: impl AsyncFnMut() -> (u32, u32),
) -> Result<u8> {
    let (mut incoming, outgoing) = channel.split();
    let outgoing = Arc::new(outgoing);
    let sender = Arc::clone(&outgoing);
    tokio::spawn(async move {
        let _ = sender.data(input).await;
        sender.eof().await
    });
    let mut code = None;
    loop {
        tokio::select! {
            message = incoming.wait() => match message {
                Some(ChannelMsg::Data { data }) => write_out(&mut output, &data).await?,
                Some(ChannelMsg::ExtendedData { data, .. }) => complain(&data).await?,
                Some(ChannelMsg::ExitStatus { exit_status }) => code = Some(u8::try_from(exit_status).unwrap_or(u8::MAX)),
                Some(ChannelMsg::ExitSignal { signal_name, .. }) => code = Some(code_for(&signal_name)),
                Some(ChannelMsg::Close) | None => {
                    return code.context("the connection to the guest ended before the command did");
                }
                Some(_) => {}
            },
            (columns, rows) = next_size() => outgoing.window_change(columns, rows, 0, 0).await?,
        }
    }
}

/// The exit code that a shell reports for a process that `signal` has killed.
fn code_for(signal: &Sig) -> u8 {
    let name = match signal {
        Sig::Custom(name) => format!("SIG{name}"),
        standard => format!("SIG{standard:?}"),
    };
    name.parse::<nix::sys::signal::Signal>().map_or(u8::MAX, |number| 128 + number as u8)
}

/// Joins standard input and output to the guest's `sshd`, for OpenSSH's `ProxyCommand`.
pub async fn proxy(agent: &Agent) -> Result<()> {
    let (mut from_guest, mut to_guest) = connect(agent).await?.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut to_guest).await });
    tokio::io::copy(&mut from_guest, &mut tokio::io::stdout()).await?;
    Ok(())
}

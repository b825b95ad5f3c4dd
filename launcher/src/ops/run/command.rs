//! The user's command: its variables, its signals and its time limit.

use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::{self, Signal};
use nix::unistd::{self, Pid};
use tokio::process::Command;
use tokio::signal::unix::SignalKind;
use tokio::sync::mpsc;

use super::options::RunOptions;
use crate::agent::Agent;
use crate::engine;
use crate::integrations::ssh;
use crate::ops::connect::ClientEnvironment;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Request};

const PASSED_ON: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// Between asking a command to end, and killing it.
const GRACE: Duration = Duration::from_secs(10);
/// As with `timeout`, and with a shell.
const TIMED_OUT: u8 = 124;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const PORT_INTERVAL: Duration = Duration::from_millis(100);
const PID_FILE: &str = "/run/slipway/run.pid";

/// Returns its exit code.
pub async fn run(
    machine: &Machine,
    record: &Record,
    options: &RunOptions,
    helper: &Path,
    reporter: &Reporter,
) -> Result<u8> {
    let signals = listen()?;
    let limit = options.timeout;
    if options.in_guest {
        let argv = in_guest(record, &options.command)?;
        let engine = engine::of(record.spec.engine);
        let send = async |signal: Signal| {
            let kill = engine.script(r#"kill -s "$1" "$(<"$2")""#, &[signal.as_str(), PID_FILE]);
            let _ = Agent::of(machine).run(kill).await;
        };
        return follow(ssh::run(machine, &argv, None), send, signals, limit, reporter).await;
    }
    check_ports(machine, Request::RefreshPorts).await?;
    let mut child = match on_the_host(machine, record, helper, &options.command)?.spawn() {
        Ok(child) => child,
        Err(error) => {
            reporter.say(&format!("error: cannot run {}: {error}", options.command[0]));
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN });
        }
    };
    let process = child.id().map(|id| Pid::from_raw(id as i32));
    let send = async |signal: Signal| {
        // A terminal has sent these to the command itself.
        let is_typed = matches!(signal, Signal::SIGINT | Signal::SIGQUIT)
            && unistd::tcgetpgrp(io::stdin()) == Ok(unistd::getpgrp());
        // Its number is its own until it has been waited for, and that ends `follow`.
        let _ = process.filter(|_| !is_typed).map(|process| signal::kill(process, signal));
    };
    let ended = async {
        let status = child.wait().await?;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
    };
    let conflict = async {
        while check_ports(machine, Request::Status).await.is_ok() {
            tokio::time::sleep(PORT_INTERVAL).await;
        }
        send(Signal::SIGTERM).await;
        tokio::time::sleep(GRACE).await;
        send(Signal::SIGKILL).await;
        std::future::pending().await
    };
    let code = tokio::select! {
        code = follow(ended, &send, signals, limit, reporter) => code,
        never = conflict => never,
    };
    check_ports(machine, Request::Status).await.and(code)
}

/// Fails if the command would reach another program at one of the sandbox's ports.
async fn check_ports(machine: &Machine, request: Request) -> Result<()> {
    match control::ask(machine, request).await.ok().and_then(|status| status.conflict) {
        Some(address) => bail!(
            "the sandbox serves {address}, but another sandbox or program on the host has that \
             port; publish it with `-p PORT` and ask `docker port`, or use `--in-guest`"
        ),
        None => Ok(()),
    }
}

fn listen() -> Result<mpsc::UnboundedReceiver<Signal>> {
    let (sender, signals) = mpsc::unbounded_channel();
    for kind in PASSED_ON {
        let mut stream = tokio::signal::unix::signal(SignalKind::from_raw(kind as i32))?;
        let sender = sender.clone();
        tokio::spawn(
            async move { while stream.recv().await.is_some() && sender.send(kind).is_ok() {} },
        );
    }
    Ok(signals)
}

async fn follow(
    ended: impl Future<Output = Result<u8>>,
    send: impl AsyncFn(Signal),
    mut signals: mpsc::UnboundedReceiver<Signal>,
    limit: Option<Duration>,
    reporter: &Reporter,
) -> Result<u8> {
    let mut ended = std::pin::pin!(ended);
    let pass_on = async {
        while let Some(signal) = signals.recv().await {
            send(signal).await;
        }
    };
    let limit = limit.unwrap_or(Duration::MAX);
    tokio::select! {
        code = &mut ended => return code,
        _ = tokio::time::timeout(limit, pass_on) => {}
    }
    reporter
        .say(&format!("error: the command has run past its --timeout of {} s", limit.as_secs()));
    let stop = async {
        send(Signal::SIGTERM).await;
        ended.await
    };
    if tokio::time::timeout(GRACE, stop).await.is_err() {
        let _ = tokio::time::timeout(GRACE, send(Signal::SIGKILL)).await;
    }
    Ok(TIMED_OUT)
}

fn on_the_host(
    machine: &Machine,
    record: &Record,
    helper: &Path,
    argv: &[String],
) -> Result<Command> {
    let ClientEnvironment { set, unset, programs } =
        ClientEnvironment::of(machine, record, helper)?;
    let mut command = Command::new(&argv[0]);
    // Even with no cluster or no Docker API, so that no client finds the user's own.
    command
        .args(&argv[1..])
        .env("KUBECONFIG", machine.kubeconfig())
        .env("DOCKER_HOST", machine.docker_host());
    command.envs(set);
    for name in unset {
        command.env_remove(name);
    }
    if let Some(directory) = programs {
        let others = std::env::var_os("PATH").unwrap_or_default();
        command.env(
            "PATH",
            std::env::join_paths([directory].into_iter().chain(std::env::split_paths(&others)))?,
        );
    }
    // SAFETY: between fork and exec this makes one system call, and allocates nothing.
    #[cfg(target_os = "linux")]
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }
    Ok(command)
}

/// As root, who can write the shared directory whatever the user's number on the host.
fn in_guest(record: &Record, argv: &[String]) -> Result<Vec<String>> {
    let engine = engine::of(record.spec.engine);
    let directory = std::env::current_dir()?;
    let socket = format!("unix://{}", engine.service().socket);
    let script = format!(r#"echo $$ >{PID_FILE} && cd "$0" && exec "$@""#);
    let variables =
        engine.command(&[]).environment.into_iter().map(|(name, value)| format!("{name}={value}"));
    let mut words = Vec::from(["sudo", "--preserve-env", "--set-home", "env"].map(String::from));
    words.extend(variables.chain([format!("DOCKER_HOST={socket}")]));
    words.extend(["sh".into(), "-c".into(), script, directory.to_string_lossy().into()]);
    Ok([&words, argv].concat())
}

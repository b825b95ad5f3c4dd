//! The user's command: its variables, its signals and its time limit.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::sys::signal::{self, Signal};
use nix::unistd::{self, Pid};
use tokio::process::Command;
use tokio::signal::unix::SignalKind;
use tokio::sync::mpsc;

use crate::agent::Agent;
use crate::config::isolation;
use crate::engine;
use crate::integrations::ssh;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::clients::connect::ClientEnvironment;
use crate::ops::lifecycle::start;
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
/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// These exit codes match those of `timeout` and of a shell.
const TIMED_OUT: u8 = 124;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const PORT_INTERVAL: Duration = Duration::from_millis(100);

pub struct Job<'a> {
    pub command: &'a [String],
    /// The command's working directory in the guest. `None` runs it on the host.
    pub in_guest: Option<PathBuf>,
    pub timeout: Option<Duration>,
    pub variables: Vec<(String, String)>,
    /// Files that receive standard output and error. If they are set, the command has no input.
    pub output: Option<[File; 2]>,
}

impl Job<'_> {
    fn output(&self) -> io::Result<Option<[File; 2]>> {
        self.output
            .as_ref()
            .map(|[stdout, stderr]| Ok([stdout.try_clone()?, stderr.try_clone()?]))
            .transpose()
    }
}

/// Runs the job, and returns its exit code.
pub async fn run(
    machine: &Machine,
    record: &Record,
    job: &Job<'_>,
    helper: &Path,
    reporter: &Reporter,
) -> Result<u8> {
    let signals = listen()?;
    let limit = job.timeout;
    if let Some(directory) = &job.in_guest {
        let pid_file = format!("/run/slipway/run-{:08x}.pid", getrandom::u32()?);
        let argv = in_guest(record, job, directory, &pid_file);
        let engine = engine::of(record.spec.engine);
        let send = async |signal: Signal| {
            let kill = engine.script(r#"kill -s "$1" "$(<"$2")""#, &[signal.as_str(), &pid_file]);
            let _ = Agent::of(machine).run(kill).await;
        };
        let ended = async {
            match job.output()? {
                Some(files) => ssh::run_into(machine, &argv, files).await,
                None => ssh::run(machine, &argv, None).await,
            }
        };
        return match follow(ended, send, signals, limit, reporter).await {
            Err(failure) => Err(start::root_cause(machine, failure).await),
            code => code,
        };
    }
    check_ports(machine, Request::RefreshPorts).await?;
    let mut child = match on_the_host(machine, record, helper, job)?.spawn() {
        Ok(child) => child,
        Err(error) => {
            reporter.say(&format!("error: cannot run {}: {error}", job.command[0]));
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN });
        }
    };
    let process = child.id().map(|id| Pid::from_raw(id as i32));
    let send = async |signal: Signal| {
        // The terminal has already sent these signals to the foreground process group.
        let is_typed = matches!(signal, Signal::SIGINT | Signal::SIGQUIT)
            && unistd::tcgetpgrp(io::stdin()) == Ok(unistd::getpgrp());
        // The process ID cannot be reused until the child is reaped, and that ends `follow`.
        if !is_typed && let Some(process) = process {
            let _ = signal::kill(process, signal);
        }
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
    check_ports(machine, Request::Status).await?;
    code
}

/// Fails if the command would reach another program at one of the sandbox's ports.
async fn check_ports(machine: &Machine, request: Request) -> Result<()> {
    match control::ask(machine, request).await.ok().and_then(|status| status.conflict) {
        Some(address) => bail!(Failure::new(
            ErrorCode::PortUnavailable,
            format!(
                "the sandbox serves {address}, but another sandbox or program on the host has \
                 that port"
            ),
            "publish it with `-p PORT` and ask `docker port`, or use `--in-guest`"
        )),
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

fn on_the_host(machine: &Machine, record: &Record, helper: &Path, job: &Job) -> Result<Command> {
    let ClientEnvironment { set, unset, programs } =
        ClientEnvironment::of(machine, record, helper)?;
    let mut command = Command::new(&job.command[0]);
    // Both variables are set even without a cluster or a Docker API, so that no client falls back
    // to the user's cluster or engine.
    command
        .args(&job.command[1..])
        .env("KUBECONFIG", machine.kubeconfig())
        .env("DOCKER_HOST", machine.docker_host());
    command.envs(set).envs(job.variables.iter().cloned());
    // Secrets become placeholders, or `docker run -e NAME` would pass their values to the guest.
    command.envs(
        record.isolation.secrets.0.keys().map(|name| (&name.0, isolation::placeholder(name))),
    );
    if let Some([output, errors]) = job.output()? {
        command.stdin(Stdio::null()).stdout(output).stderr(errors);
    }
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

/// Builds the guest's command line. It runs as root, who can write to the shared directory whatever
/// the user's ID on the host.
fn in_guest(record: &Record, job: &Job, directory: &Path, pid_file: &str) -> Vec<String> {
    let engine = engine::of(record.spec.engine);
    let socket = format!("unix://{}", engine.service().socket);
    let script = format!(r#"echo $$ >{pid_file} && cd "$0" && exec "$@""#);
    let variables = engine.command(&[]).environment.into_iter().chain(job.variables.clone());
    let variables = variables.map(|(name, value)| format!("{name}={value}"));
    let mut words = Vec::from(["sudo", "--preserve-env", "--set-home", "env"].map(String::from));
    words.extend(variables.chain([format!("DOCKER_HOST={socket}")]));
    words.extend(["sh".into(), "-c".into(), script, directory.to_string_lossy().into()]);
    [&words, job.command].concat()
}

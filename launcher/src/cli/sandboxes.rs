//! `run` and `sandbox`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use clap::{Args, Subcommand};
use slipway::config::{Allowed, Name, Seconds, Several, Version};
use slipway::{
    BadInput, ExecOptions, Overrides, RunOptions, SandboxOptions, SandboxState, Slipway, Workdir,
};

use super::flags::{Format, MachineFlags};
use super::output::{print_json, print_list};
use super::reports;

#[derive(Args)]
pub struct IsolationFlags {
    /// Block all of the sandbox's egress, once its snapshot is prepared
    #[arg(long)]
    no_network: bool,
    /// Allow egress only to these hosts, such as crates.io, '*.npmjs.org:443' or 203.0.113.0/24
    #[arg(long, value_name = "NAME|NETWORK", value_delimiter = ',')]
    allow: Vec<Allowed>,
    /// With `copy`, the sandbox gets a copy of the working directory, and cannot change yours
    #[arg(long, value_name = "shared|copy", default_value = "shared")]
    workdir: Workdir,
    #[command(flatten)]
    machine: MachineFlags,
}

impl IsolationFlags {
    fn overrides(&self) -> Result<Overrides> {
        let mut overrides = self.machine.overrides()?;
        overrides.settings.allow = (!self.allow.is_empty()).then(|| Several(self.allow.clone()));
        Ok(overrides)
    }
}

#[derive(Args)]
pub struct RunFlags {
    /// Run the command in the sandbox, as root. By default it runs on the host, with docker and
    /// kubectl pointed at the sandbox
    #[arg(long)]
    in_guest: bool,
    /// Confirm that the command runs on the host, where --workdir copy, --allow and --no-network do not restrict it
    #[arg(long, conflicts_with = "in_guest")]
    on_host: bool,
    /// Stop the command after this long, such as 90s, 10m or 1h, and exit with 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<Seconds>,
    /// If the run fails, put the logs of the guest, its containers and its pods here
    #[arg(long, value_name = "DIRECTORY")]
    logs: Option<PathBuf>,
    /// With --workdir copy, copy this path back to the host
    #[arg(long, value_name = "PATH")]
    output: Vec<PathBuf>,
    /// Run the command in this many sandboxes at once, each with its number in SLIPWAY_SHARD
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    shards: Option<u8>,
    /// Record the run's egress as an `allow` list in a file [default: slipway-egress.yaml]
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, default_missing_value = slipway::RECORDED_LIST)]
    record_egress: Option<PathBuf>,
    #[command(flatten)]
    isolation: IsolationFlags,
    /// The command and its arguments. No shell interprets them; for pipes, use `sh -c`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Start a sandbox as `run` does, and leave it running
    Create {
        name: Name,
        /// Delete it when it has been idle for this long, such as 90s, 10m or 8h [default: 1h]
        #[arg(long, value_name = "TIME")]
        ttl: Option<Seconds>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        isolation: Box<IsolationFlags>,
    },
    /// Run a command in a sandbox, as root
    Exec {
        name: Name,
        /// Run it on the host instead, with docker and kubectl pointed at the sandbox
        #[arg(long)]
        on_host: bool,
        /// Stop the command after this long, and exit with 124
        #[arg(long, value_name = "TIME")]
        timeout: Option<Seconds>,
        /// The command and its arguments. No shell interprets them; for pipes, use `sh -c`
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Copy a file or a directory into a sandbox, or out of one
    Cp {
        #[arg(value_name = "PATH|NAME:PATH")]
        source: PathBuf,
        #[arg(value_name = "NAME:PATH|PATH")]
        target: PathBuf,
    },
    /// Make copies of a running sandbox, with its containers and clusters
    Fork {
        source: Name,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
        /// Delete each copy when it has been idle for this long [default: that of the source]
        #[arg(long, value_name = "TIME")]
        ttl: Option<Seconds>,
        #[command(flatten)]
        format: Format,
    },
    /// Discard a sandbox's changes since it was forked or created
    Reset {
        name: Name,
        #[command(flatten)]
        format: Format,
    },
    /// Reset a sandbox's idle timer, and resume it if it is suspended
    Extend {
        name: Name,
        /// From now on, delete it when it has been idle for this long
        #[arg(long, value_name = "TIME")]
        ttl: Option<Seconds>,
        #[command(flatten)]
        format: Format,
    },
    /// List the sandboxes
    #[command(visible_alias = "ls")]
    List(Format),
    /// Stop sandboxes, and delete their data
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
}

impl SandboxCommand {
    pub fn prints_json(&self) -> bool {
        match self {
            Self::Create { format, .. }
            | Self::Fork { format, .. }
            | Self::Reset { format, .. }
            | Self::Extend { format, .. }
            | Self::List(format) => format.json,
            Self::Exec { .. } | Self::Cp { .. } | Self::Delete { .. } => false,
        }
    }
}

fn duration(time: Option<Seconds>) -> Option<Duration> {
    time.map(|seconds| Duration::from_secs(seconds.0))
}

pub async fn run(slipway: &Slipway, flags: RunFlags) -> Result<ExitCode> {
    // In `run --kubernetes 1.34 -- make`, clap takes the version for the start of the command.
    if let Some(word) = flags.command.first()
        && word.parse::<Version>().is_ok()
    {
        let hint = format!("to choose a version of Kubernetes, write --kubernetes={word}");
        return Err(BadInput(format!("`{word}` is not a command; {hint}")).into());
    }
    let options = RunOptions {
        command: flags.command,
        in_guest: flags.in_guest,
        on_host: flags.on_host,
        timeout: duration(flags.timeout),
        no_network: flags.isolation.no_network,
        logs: flags.logs,
        workdir: flags.isolation.workdir,
        outputs: flags.output,
        shards: flags.shards,
        record_egress: flags.record_egress,
    };
    slipway.run(&flags.isolation.overrides()?, &options).await.map(ExitCode::from)
}

fn print_if(format: Format, value: &impl serde::Serialize) -> Result<()> {
    if format.json { print_json(value) } else { Ok(()) }
}

fn in_sandbox(path: &Path) -> Option<(Name, &Path)> {
    let (name, path) = path.to_str()?.split_once(':')?;
    Some((name.parse().ok()?, path.as_ref()))
}

pub async fn sandbox(slipway: &Slipway, command: SandboxCommand) -> Result<ExitCode> {
    match command {
        SandboxCommand::Create { name, ttl, format, isolation } => {
            let IsolationFlags { no_network, workdir, .. } = *isolation;
            let options = SandboxOptions { time_to_live: duration(ttl), no_network, workdir };
            print_if(
                format,
                &slipway.create_sandbox(&name, &isolation.overrides()?, &options).await?,
            )
        }
        SandboxCommand::Exec { name, on_host, timeout, command } => {
            let options = ExecOptions { command, on_host, timeout: duration(timeout) };
            return slipway.exec_in_sandbox(&name, &options).await.map(ExitCode::from);
        }
        SandboxCommand::Cp { source, target } => match (in_sandbox(&source), in_sandbox(&target)) {
            (Some((name, source)), None) => slipway.copy_from_sandbox(&name, source, &target).await,
            (None, Some((name, target))) => slipway.copy_to_sandbox(&source, &name, target).await,
            _ => Err(BadInput(
                "write exactly one of the two paths as NAME:PATH; put ./ before a path that has a colon"
                    .into(),
            )
            .into()),
        },
        SandboxCommand::Fork { source, names, ttl, format } => {
            print_if(format, &slipway.fork_sandbox(&source, &names, duration(ttl)).await?)
        }
        SandboxCommand::Reset { name, format } => {
            print_if(format, &slipway.reset_sandbox(&name).await?)
        }
        SandboxCommand::Extend { name, ttl, format } => {
            print_if(format, &slipway.extend_sandbox(&name, duration(ttl)).await?)
        }
        SandboxCommand::List(format) => {
            let headings = ["name", "fork of", "age", "time left", "directory"];
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            print_list(&slipway.sandboxes()?, format.json, headings, |sandbox| {
                let time_left = match sandbox.state {
                    SandboxState::Running => reports::roughly(sandbox.expires.saturating_sub(now)),
                    SandboxState::Suspended => "suspended".into(),
                    SandboxState::NeedsReset => "needs reset".into(),
                };
                [
                    sandbox.name.to_string(),
                    sandbox.parent.as_ref().map(Name::to_string).unwrap_or_default(),
                    reports::age(sandbox.created),
                    time_left,
                    sandbox.directory.display().to_string(),
                ]
            })
        }
        SandboxCommand::Delete { names } => {
            let mut outcome = Ok(());
            for name in names {
                outcome = outcome.and(slipway.delete_sandbox(&name).await);
            }
            outcome
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

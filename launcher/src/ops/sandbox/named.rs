//! `sandbox`: sandboxes with names, which outlast their commands and can be forked.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::Serialize;
use slipway_share::Access;

use crate::config::values::Name;
use crate::driver;
use crate::engine;
use crate::model::error::{ErrorCode, Failure, bad_input};
use crate::ops::Slipway;
use crate::ops::lifecycle::{resumed, save, start};
use crate::ops::sandbox::run::command::{self, Job};
use crate::ops::sandbox::run::options::Workdir;
use crate::ops::sandbox::run::template::Template;
use crate::ops::sandbox::run::{self, caches, egress};
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::store::egress_log::{self, Refusal};
use crate::store::sandbox::{self, Lifetime, Sandbox, SandboxState};
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Awake, Request};

const USUAL_TIME_TO_LIVE: Duration = Duration::from_secs(3600);

/// For [`Slipway::create_sandbox`].
#[derive(Clone, Debug, Default)]
pub struct SandboxOptions {
    /// The sandbox expires after being idle for this long. The default is an hour.
    pub time_to_live: Option<Duration>,
    /// Blocks all egress once the snapshot is prepared.
    pub no_network: bool,
    /// Whether the guest's writes reach the working directory.
    pub workdir: Workdir,
}

/// For [`Slipway::exec_in_sandbox`].
#[derive(Clone, Debug, Default)]
pub struct ExecOptions {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Runs the command on the host, with its clients pointed at the sandbox.
    pub on_host: bool,
    /// Stops the command after this long, with exit code 124.
    pub timeout: Option<Duration>,
}

/// A sandbox with a name. The JSON form is stable: it only ever gains keys.
#[derive(Debug, Serialize, JsonSchema)]
pub struct SandboxSummary {
    /// The sandbox's name.
    pub name: Name,
    /// The sandbox that it was forked from, which may no longer exist.
    pub parent: Option<Name>,
    /// When it was created, as a Unix timestamp in seconds.
    pub created: u64,
    /// When it expires if it stays idle, as a Unix timestamp in seconds.
    pub expires: u64,
    /// The idle timeout, in seconds.
    pub time_to_live: u64,
    /// Whether it is running.
    pub state: SandboxState,
    /// The working directory of the command that created it, or its first ancestor.
    pub directory: PathBuf,
    /// A value for `DOCKER_HOST`, if its engine has Docker's API.
    pub docker_host: Option<String>,
    /// A value for `KUBECONFIG`, if it has a cluster.
    pub kubeconfig: Option<PathBuf>,
    /// Its blocked egress.
    pub refusals: Vec<Refusal>,
}

fn summary(machine: &Machine) -> Option<SandboxSummary> {
    let lifetime = Lifetime::of(machine)?;
    let record = Record::load(machine).ok().flatten()?;
    let has_docker_api = engine::of(record.spec.engine).features().has_docker_api;
    Some(SandboxSummary {
        name: machine.sandbox_name()?,
        time_to_live: lifetime.time_to_live().as_secs(),
        state: lifetime.state,
        parent: lifetime.parent,
        created: lifetime.created,
        expires: lifetime.expires,
        docker_host: has_docker_api.then(|| machine.docker_host()),
        kubeconfig: (!record.clusters.is_empty()).then(|| machine.kubeconfig()),
        refusals: egress_log::read(machine)
            .iter()
            .filter_map(|event| Refusal::of(event, "allow"))
            .collect(),
        directory: record.isolation.directory,
    })
}

/// Loads a sandbox's record and lifetime, or explains why it does not exist.
fn existing(machine: &Machine) -> Result<(Record, Lifetime)> {
    let name = machine.directory.file_name().unwrap_or_default().display();
    if let Some(lifetime) = Lifetime::of(machine) {
        lifetime.check_format()?;
        return Ok((crate::ops::existing(machine)?, lifetime));
    }
    let cause = match crate::store::last_failure::of_removed_sandbox(machine) {
        Some(failure) => format!("the sandbox {name} has ended: {failure}"),
        None => format!("there is no sandbox {name}, or it has expired"),
    };
    bail!(Failure::new(ErrorCode::NoSandbox, cause, "see `slipway sandbox list`"))
}

/// Checks that a sandbox can start again, before any of its state is discarded.
fn check_can_start(name: &Name, record: &Record) -> Result<()> {
    record.isolation.secret_values()?;
    let mut shared = record.shares.0.iter().filter(|shared| shared.access != Access::Hidden);
    if let Some(missing) = shared.find(|shared| !shared.path.exists()) {
        bad_input!(
            "the sandbox {name} shares {}, which no longer exists; put that back, and run the \
             command again. The sandbox is unchanged",
            missing.path.display()
        );
    }
    Ok(())
}

/// A running sandbox whose lock this command has.
struct Held {
    sandbox: Sandbox,
    record: Record,
    lifetime: Lifetime,
    in_use: Awake,
}

impl Slipway {
    /// Resumes the sandbox if it is suspended.
    async fn hold_running(&self, name: &Name) -> Result<Held> {
        let sandbox = Sandbox::hold(&self.paths, name, &self.reporter).await?;
        let machine = &sandbox.machine;
        let (mut record, mut lifetime) = existing(machine)?;
        match lifetime.state {
            SandboxState::Running => {}
            SandboxState::Suspended => {
                check_can_start(name, &record)?;
                let resolved = ResolvedConfig::as_recorded(&record, &self.paths)?;
                // After a failure, the supervisor suspends it again.
                record = self.start_fork(machine, &resolved).await?;
                caches::mount(machine, &record).await?;
                if lifetime.parent.is_some() {
                    control::demand(machine, Request::InheritPorts).await?;
                }
                lifetime = lifetime.renewed(lifetime.time_to_live());
                sandbox.set_lifetime(Some(&lifetime))?;
            }
            SandboxState::NeedsReset => bail!(Failure::new(
                ErrorCode::NotRunning,
                format!("the sandbox {name} is stopped, because its reset did not finish"),
                format!("run `slipway sandbox reset {name}`"),
            )),
        }
        let in_use = control::keep_awake(machine).await;
        Ok(Held { sandbox, record, lifetime, in_use })
    }

    /// Waits for any command that is changing the sandbox, then releases its lock. The sandbox does
    /// not expire until the returned `Awake` is dropped.
    pub(in crate::ops) async fn enter_sandbox(
        &self,
        name: &Name,
    ) -> Result<(Machine, Record, Awake)> {
        let Held { sandbox, record, in_use, .. } = self.hold_running(name).await?;
        let machine = sandbox.machine.clone();
        drop(sandbox);
        start::while_alive(
            &machine,
            driver::stall_timer(&record),
            resumed::give_identity(&machine),
        )
        .await?;
        Ok((machine, record, in_use))
    }

    async fn new_sandbox(&self, name: &Name) -> Result<Sandbox> {
        // Waiting for an existing sandbox's lock could deadlock: its holder may be waiting for
        // ours.
        let is_taken = || Lifetime::of(&Machine::named_sandbox(&self.paths, name)).is_some();
        sandbox::sweep(&self.paths)?;
        if !is_taken() {
            let sandbox = Sandbox::hold(&self.paths, name, &self.reporter).await?;
            if !is_taken() {
                // A command that was killed may have left a sandbox that is still stopping.
                crate::ops::lifecycle::stop::halt(&sandbox.machine, true).await?;
                let _ = sandbox.machine.remove_directory();
                sandbox.make_directory()?;
                return Ok(sandbox);
            }
        }
        bad_input!(
            "there is a sandbox {name} already; choose another name, or run `slipway sandbox delete {name}`"
        )
    }

    /// Keeps the sandboxes if `start` succeeds, and otherwise stops them.
    async fn keep_if_started(
        &self,
        sandboxes: &[Sandbox],
        lifetime: impl FnOnce() -> Lifetime,
        start: impl Future<Output = Result<()>>,
    ) -> Result<Vec<SandboxSummary>> {
        let keep = async {
            start.await?;
            let lifetime = lifetime();
            sandboxes.iter().try_for_each(|sandbox| sandbox.set_lifetime(Some(&lifetime)))?;
            let summaries =
                sandboxes.iter().map(|sandbox| summary(&sandbox.machine)).collect::<Option<_>>();
            summaries.context("the sandbox's files have been removed")
        };
        let outcome = keep.await;
        if outcome.is_err() {
            for Sandbox { machine, .. } in sandboxes {
                egress::report_refusals(&egress_log::read(machine), "allow", &self.reporter);
                run::finish(&[(machine, None)], &self.reporter).await?;
            }
        }
        outcome
    }

    async fn start_from_fork_point(
        &self,
        machine: &Machine,
        record: &Record,
        is_fork: bool,
    ) -> Result<()> {
        let resolved = ResolvedConfig::as_recorded(record, &self.paths)?;
        self.install_fork(&machine.fork_point(), machine, &resolved)?;
        let record = self.start_fork(machine, &resolved).await?;
        if is_fork {
            control::demand(machine, Request::InheritPorts).await?;
        }
        caches::mount(machine, &record).await
    }

    /// Starts a sandbox as [`run`](Self::run) does, and leaves it running.
    pub async fn create_sandbox(
        &self,
        name: &Name,
        overrides: &Overrides,
        options: &SandboxOptions,
    ) -> Result<SandboxSummary> {
        let resolved = self.resolve_sandbox(overrides, options.workdir)?;
        let mut template = Template::new(self, resolved, options.no_network, None)?;
        let sandboxes = [self.new_sandbox(name).await?];
        let start = async {
            let machine = &sandboxes[0].machine;
            let records = template.start(&[machine]).await?;
            caches::restore(machine, &records[0], &self.paths, &self.reporter).await
        };
        let lifetime =
            || Lifetime::from_now(options.time_to_live.unwrap_or(USUAL_TIME_TO_LIVE), None);
        let summary = self.keep_if_started(&sandboxes, lifetime, start).await?.remove(0);
        self.reporter.say(&format!("The sandbox {name} is ready."));
        Ok(summary)
    }

    /// Creates a copy of `source` for each of `names`, including its memory if the backend can save
    /// it. By default the forks inherit the source's time to live.
    pub async fn fork_sandbox(
        &self,
        source: &Name,
        names: &[Name],
        time_to_live: Option<Duration>,
    ) -> Result<Vec<SandboxSummary>> {
        // Locks are taken in name order, so that two commands cannot deadlock.
        let distinct = BTreeSet::from_iter(names);
        if names.is_empty() || distinct.len() < names.len() || distinct.contains(source) {
            bad_input!("each fork needs a unique name");
        }
        let Held { sandbox: parent, record, lifetime: of_parent, in_use: _in_use } =
            self.hold_running(source).await?;
        record.isolation.secret_values()?;
        let mut sandboxes = Vec::new();
        for name in distinct {
            sandboxes.push(self.new_sandbox(name).await?);
        }
        let start = async {
            let first = sandboxes[0].machine.fork_point();
            save::save(&parent.machine, &record, &first, &self.reporter).await?;
            drop(parent);
            sandboxes[1..]
                .iter()
                .try_for_each(|fork| first.share_with(&fork.machine.fork_point()))?;
            let starts = sandboxes
                .iter()
                .map(|fork| self.start_from_fork_point(&fork.machine, &record, true));
            join_all(starts).await.into_iter().collect()
        };
        let inherited = of_parent.time_to_live();
        let lifetime =
            || Lifetime::from_now(time_to_live.unwrap_or(inherited), Some(source.clone()));
        let mut summaries = self.keep_if_started(&sandboxes, lifetime, start).await?;
        summaries.sort_by_key(|summary| names.iter().position(|name| *name == summary.name));
        names.iter().for_each(|name| self.reporter.say(&format!("The sandbox {name} is ready.")));
        Ok(summaries)
    }

    /// Discards all changes in a sandbox since it was forked or created.
    pub async fn reset_sandbox(&self, name: &Name) -> Result<SandboxSummary> {
        let sandboxes = [Sandbox::hold(&self.paths, name, &self.reporter).await?];
        let machine = &sandboxes[0].machine;
        let (record, lifetime) = existing(machine)?;
        check_can_start(name, &record)?;
        // If this command fails or is killed, the sandbox stays, and can be reset again.
        sandboxes[0].set_lifetime(Some(&lifetime.in_state(SandboxState::NeedsReset)))?;
        let is_fork = lifetime.parent.is_some();
        let start = async {
            run::finish(&[(machine, None)], &self.reporter).await?;
            self.start_from_fork_point(machine, &record, is_fork).await?;
            if is_fork {
                Ok(())
            } else {
                caches::restore(machine, &record, &self.paths, &self.reporter).await
            }
        };
        let renewed = || lifetime.renewed(lifetime.time_to_live());
        let hint =
            || format!("the sandbox {name} is stopped; `slipway sandbox reset {name}` tries again");
        let outcome = self.keep_if_started(&sandboxes, renewed, start).await;
        let summary = outcome.with_context(hint)?.remove(0);
        self.reporter.say(&format!("The sandbox {name} is reset."));
        Ok(summary)
    }

    /// Restarts a sandbox's idle timer, with a new time to live if one is given. Resumes it if it
    /// is suspended.
    pub async fn extend_sandbox(
        &self,
        name: &Name,
        time_to_live: Option<Duration>,
    ) -> Result<SandboxSummary> {
        let Held { sandbox, lifetime, .. } = self.hold_running(name).await?;
        let time_to_live = time_to_live.unwrap_or(lifetime.time_to_live());
        sandbox.set_lifetime(Some(&lifetime.renewed(time_to_live)))?;
        let seconds = time_to_live.as_secs();
        self.reporter.say(&format!("The sandbox {name} expires after {seconds} s without use."));
        summary(&sandbox.machine).context("the sandbox's files have been removed")
    }

    /// Stops a sandbox and deletes its data. Its forks keep running.
    pub async fn delete_sandbox(&self, name: &Name) -> Result<()> {
        let sandbox = Sandbox::hold(&self.paths, name, &self.reporter).await?;
        if std::fs::remove_file(sandbox.machine.last_failure_file()).is_err() {
            existing(&sandbox.machine)?;
        }
        sandbox.set_lifetime(None)?;
        run::finish(&[(&sandbox.machine, None)], &self.reporter).await?;
        let _ = std::fs::remove_file(sandbox.machine.failure_file());
        self.reporter.say(&format!("The sandbox {name} is deleted."));
        Ok(())
    }

    /// Lists the named sandboxes of all profiles, oldest first.
    pub fn sandboxes(&self) -> Result<Vec<SandboxSummary>> {
        sandbox::sweep(&self.paths)?;
        let mut all: Vec<_> =
            Machine::named_sandboxes(&self.paths).filter_map(|machine| summary(&machine)).collect();
        all.sort_by_key(|summary| (summary.created, summary.name.clone()));
        Ok(all)
    }

    /// Runs a command in a sandbox's guest, as root, with this process's standard input and output.
    /// It starts in the working directory if the guest has that. Returns its exit code.
    pub async fn exec_in_sandbox(&self, name: &Name, options: &ExecOptions) -> Result<u8> {
        if options.command.is_empty() {
            bad_input!("there is no command to run");
        }
        let (machine, record, _in_use) = self.enter_sandbox(name).await?;
        let job = Job {
            command: &options.command,
            in_guest: (!options.on_host).then(|| working_directory(&record)),
            timeout: options.timeout,
            variables: Vec::new(),
            output: None,
        };
        let known = egress_log::read(&machine).len();
        let code = command::run(&machine, &record, &job, &self.paths.helper, &self.reporter).await;
        let events = egress_log::read(&machine);
        egress::report_refusals(events.get(known..).unwrap_or_default(), "allow", &self.reporter);
        // If the sandbox stopped during the command, report that as the cause.
        code.or_else(|failure| {
            sandbox::sweep(&self.paths)?;
            existing(&machine)?;
            Err(failure)
        })
    }
}

pub(in crate::ops) fn working_directory(record: &Record) -> PathBuf {
    let candidates =
        std::env::current_dir().into_iter().chain([record.isolation.directory.clone()]);
    candidates
        .into_iter()
        .find_map(|directory| record.in_guest(&directory))
        .unwrap_or("/root".into())
}

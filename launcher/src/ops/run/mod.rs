//! `run`: a command with a throwaway machine.

mod command;
mod key;
mod logs;
pub mod options;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use slipway_net::{EgressPolicy, GATEWAY};

use super::resolve::{Overrides, ResolvedConfig};
use super::run::options::RunOptions;
use super::up::{self, Occasion};
use super::{Slipway, save, stop};
use crate::config::consent::Purpose;
use crate::config::environment;
use crate::driver;
use crate::engine::EngineApi;
use crate::model::backend::Backend;
use crate::model::error::bad_input;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::Machine;
use crate::store::sandbox::{Prepared, Sandbox};

impl Slipway {
    /// Runs a command with a throwaway machine of its own, on this process's own input and output, and
    /// returns its exit code. It takes the profile's settings, and leaves the profile's machine alone.
    pub async fn run(&self, overrides: &Overrides, options: &RunOptions) -> Result<u8> {
        let Self { paths, reporter, .. } = self;
        let resolved = self.resolve(overrides, Purpose::Sandbox)?.pinned(overrides.locked)?;
        if options.command.is_empty() {
            bad_input!("there is no command to run");
        }
        let directory = std::env::current_dir()?;
        if options.in_guest && resolved.shares.in_guest(&directory).is_none() {
            bad_input!(
                "{} is not shared with a sandbox; run this in your project's directory",
                directory.display()
            );
        }
        resolved.name_the_file(reporter);
        warn_of_a_proxy_out_of_reach(&resolved, reporter);
        let backend = driver::select(resolved.spec.backend)?.backend;
        let run = Run {
            paths,
            options,
            key: key::of(&resolved, backend, &paths.helper)?,
            backend,
            reporter,
        };
        if let Some(code) = run.attempt(&resolved).await? {
            return Ok(code);
        }
        Prepared::hold(paths, &run.key, reporter).await?.snapshot.0.clear()?;
        run.attempt(&resolved)
            .await?
            .context("an image keeps changing in its registry; pin it with `slipway lock`")
    }
}

struct Run<'a> {
    paths: &'a Paths,
    options: &'a RunOptions,
    key: String,
    backend: Backend,
    reporter: &'a Reporter,
}

impl Run<'_> {
    /// `None` if the command has not run, since the snapshot has an image that is out of date.
    async fn attempt(&self, resolved: &ResolvedConfig) -> Result<Option<u8>> {
        let Self { paths, options, reporter, .. } = *self;
        let prepared = Prepared::hold(paths, &self.key, reporter).await?;
        let logs = options.logs.as_deref();
        let is_new =
            !prepared.snapshot.exists() || driver::check_memory(&prepared.snapshot).is_err();
        if is_new {
            reporter
                .say("Preparing a snapshot, from which later runs with these settings will start.");
            with_sandbox(paths, logs, reporter, async |machine| {
                prepare(machine, paths, resolved, &prepared, reporter).await
            })
            .await?;
        }
        let mut resolved = resolved.clone();
        // The key has shown these to be what the snapshot holds.
        resolved.settings.load = None;
        resolved.clusters.iter_mut().for_each(|plan| plan.load.clear());
        let record =
            prepared.snapshot.record(&Machine::sandbox_at(prepared.snapshot.directory().into()))?;
        let mut tags = if is_new { BTreeSet::new() } else { record.loaded.pulled_tags.clone() };
        let install = |machine: &Machine, from: &Prepared| {
            from.snapshot.install(
                machine,
                &record,
                driver::of(self.backend).features(),
                true,
                reporter,
            )
        };
        let mut is_current = true;
        if options.no_network && !tags.is_empty() {
            let check = async |machine: &Machine| {
                install(machine, &prepared)?;
                let record =
                    up::bring_up(machine, paths, &resolved, Occasion::Up, reporter).await?;
                is_current = are_current(
                    &EngineApi::of(machine, &record),
                    &std::mem::take(&mut tags),
                    reporter,
                )
                .await?;
                Ok(0)
            };
            with_sandbox(paths, logs, reporter, check).await?;
        }
        if !is_current {
            return Ok(None);
        }
        if options.no_network {
            resolved.egress = EgressPolicy::Closed;
        }
        let work = async |machine: &Machine| {
            install(machine, &prepared)?;
            drop(prepared);
            let record = up::bring_up(machine, paths, &resolved, Occasion::Up, reporter).await?;
            is_current = are_current(&EngineApi::of(machine, &record), &tags, reporter).await?;
            if !is_current {
                return Ok(0);
            }
            reporter.say("The sandbox is ready.");
            command::run(machine, &record, options, &paths.helper, reporter).await
        };
        let code = with_sandbox(paths, logs, reporter, work).await?;
        Ok(is_current.then_some(code))
    }
}

/// Whether the registries still have under these tags what the engine has.
async fn are_current(
    api: &EngineApi,
    tags: &BTreeSet<String>,
    reporter: &Reporter,
) -> Result<bool> {
    for tag in tags {
        let before = api.image_id(tag).await?;
        let hint = || {
            format!(
                "cannot tell whether {tag} has changed; pin it with `slipway lock`, or by its digest"
            )
        };
        api.pull(tag, reporter).await.with_context(hint)?;
        if before.is_some() && api.image_id(tag).await? != before {
            reporter.say(&format!("{tag} has changed since the snapshot was prepared."));
            return Ok(false);
        }
    }
    Ok(true)
}

fn warn_of_a_proxy_out_of_reach(resolved: &ResolvedConfig, reporter: &Reporter) {
    let variables = environment::variables(&resolved.spec, |name| std::env::var(name).ok());
    let port =
        variables.iter().filter(|(name, _)| name.ends_with("_PROXY")).find_map(|(_, url)| {
            let port =
                url.rsplit_once(&format!("{GATEWAY}:"))?.1.trim_end_matches('/').parse().ok()?;
            resolved.egress.host_address((GATEWAY, port).into()).is_none().then_some(port)
        });
    if let Some(port) = port {
        reporter.say(&format!(
            "warning: a sandbox cannot reach your proxy on the host's loopback; to let it, add \
             `sandbox_allows: host:{port}` to the settings."
        ));
    }
}

/// `work` returns an exit code.
pub(super) async fn with_sandbox(
    paths: &Paths,
    logs: Option<&Path>,
    reporter: &Reporter,
    work: impl AsyncFnOnce(&Machine) -> Result<u8>,
) -> Result<u8> {
    let sandbox = Sandbox::create(paths)?;
    let outcome = work(&sandbox.machine).await;
    if let Some(directory) = logs.filter(|_| !matches!(outcome, Ok(0))) {
        reporter.say(&match logs::keep(&sandbox.machine, directory).await {
            Ok(()) => format!("The sandbox's logs are in {}.", directory.display()),
            Err(error) => {
                format!("warning: cannot write logs to {}: {error:#}", directory.display())
            }
        });
    }
    stop::stop_writers_of_shares(&sandbox.machine, reporter).await;
    stop::halt(&sandbox.machine, true).await.and(outcome)
}

async fn prepare(
    machine: &Machine,
    paths: &Paths,
    resolved: &ResolvedConfig,
    prepared: &Prepared,
    reporter: &Reporter,
) -> Result<u8> {
    let record = up::bring_up(machine, paths, resolved, Occasion::Up, reporter).await?;
    if driver::of(record.backend).features().can_fork {
        return save::save(machine, &record, &prepared.snapshot, reporter).await.map(|()| 0);
    }
    stop::stop(machine, false, reporter).await?;
    prepared.snapshot.take_at_rest(machine).map(|()| 0)
}

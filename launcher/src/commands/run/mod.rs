//! `run`: a command with a throwaway machine.

mod command;
mod key;

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use slipway_guest::protocol::Command;
use slipway_net::{GATEWAY, Reach};

use super::up::{self, Occasion};
use super::wishes::Wishes;
use super::{down, snapshot};
use crate::backend::Backend;
use crate::cli::RunFlags;
use crate::config::values::Name;
use crate::engine::EngineApi;
use crate::error::bad_input;
use crate::machine::Machine;
use crate::paths::Paths;
use crate::sandbox::{Prepared, Sandbox};
use crate::ui::Ui;
use crate::{backend, environment, text};

const JOURNAL_PATIENCE: Duration = Duration::from_secs(60);

/// Returns the command's exit code.
pub async fn run(profile: &Name, paths: &Paths, flags: &RunFlags) -> Result<u8> {
    let (wishes, ui) =
        (Wishes::of_a_sandbox(profile, paths, &flags.machine)?.pinned(&flags.machine)?, &Ui::new());
    let directory = std::env::current_dir()?;
    if flags.in_guest && wishes.shares.in_guest(&directory).is_none() {
        bad_input!(
            "{} is not shared with a sandbox; run this in your project's directory",
            directory.display()
        );
    }
    wishes.name_the_file(ui);
    warn_of_a_proxy_out_of_reach(&wishes, ui);
    let backend = backend::select(wishes.spec.backend)?.backend;
    let run = Run { paths, flags, key: key::of(&wishes, backend)?, backend, ui };
    if let Some(code) = run.attempt(&wishes).await? {
        return Ok(code);
    }
    Prepared::hold(paths, &run.key, ui).await?.snapshot.0.clear()?;
    run.attempt(&wishes)
        .await?
        .context("an image keeps changing in its registry; pin it with `slipway lock`")
}

struct Run<'a> {
    paths: &'a Paths,
    flags: &'a RunFlags,
    key: String,
    backend: Backend,
    ui: &'a Ui,
}

impl Run<'_> {
    /// `None` if the command has not run, since the snapshot has an image that is out of date.
    async fn attempt(&self, wishes: &Wishes) -> Result<Option<u8>> {
        let Self { paths, flags, ui, .. } = *self;
        let (prepared, logs) = (Prepared::hold(paths, &self.key, ui).await?, flags.logs.as_deref());
        let is_new = !prepared.snapshot.exists() || prepared.snapshot.check_memory().is_err();
        if is_new {
            ui.say("Preparing a snapshot, from which later runs with these settings will start.");
            with_sandbox(paths, logs, ui, async |machine| {
                prepare(machine, paths, wishes, &prepared, ui).await
            })
            .await?;
        }
        let mut wishes = wishes.clone();
        // The key has shown these to be what the snapshot holds.
        wishes.settings.load = None;
        wishes.clusters.iter_mut().for_each(|plan| plan.load.clear());
        let record = prepared.snapshot.record(&Machine::new(paths, Name("sandbox".into())))?;
        let mut tags = if is_new { BTreeSet::new() } else { record.loaded.pulled_tags.clone() };
        let install = |machine: &Machine, from: &Prepared| {
            from.snapshot.install(machine, &record, self.backend, true, ui)
        };
        let mut is_current = true;
        if flags.no_network && !tags.is_empty() {
            let check = async |machine: &Machine| {
                install(machine, &prepared)?;
                let record = up::bring_up(machine, paths, &wishes, Occasion::Up, ui).await?;
                is_current =
                    are_current(&EngineApi::of(machine, &record), &std::mem::take(&mut tags), ui)
                        .await?;
                Ok(0)
            };
            with_sandbox(paths, logs, ui, check).await?;
        }
        if !is_current {
            return Ok(None);
        }
        if flags.no_network {
            wishes.reach = Reach::Nothing;
        }
        let work = async |machine: &Machine| {
            install(machine, &prepared)?;
            drop(prepared);
            let record = up::bring_up(machine, paths, &wishes, Occasion::Up, ui).await?;
            is_current = are_current(&EngineApi::of(machine, &record), &tags, ui).await?;
            if !is_current {
                return Ok(0);
            }
            ui.say("The sandbox is ready.");
            command::run(machine, &record, flags, ui).await
        };
        let code = with_sandbox(paths, logs, ui, work).await?;
        Ok(is_current.then_some(code))
    }
}

/// Whether the registries still have under these tags what the engine has.
async fn are_current(api: &EngineApi, tags: &BTreeSet<String>, ui: &Ui) -> Result<bool> {
    for tag in tags {
        let before = api.image_id(tag).await?;
        let cure = || {
            format!(
                "cannot tell whether {tag} has changed; pin it with `slipway lock`, or by its digest"
            )
        };
        api.pull(tag, ui).await.with_context(cure)?;
        if before.is_some() && api.image_id(tag).await? != before {
            ui.say(&format!("{tag} has changed since the snapshot was prepared."));
            return Ok(false);
        }
    }
    Ok(true)
}

fn warn_of_a_proxy_out_of_reach(wishes: &Wishes, ui: &Ui) {
    let variables = environment::variables(&wishes.spec, |name| std::env::var(name).ok());
    let port =
        variables.iter().filter(|(name, _)| name.ends_with("_PROXY")).find_map(|(_, url)| {
            let port =
                url.rsplit_once(&format!("{GATEWAY}:"))?.1.trim_end_matches('/').parse().ok()?;
            wishes.reach.host_address(SocketAddrV4::new(GATEWAY, port)).is_none().then_some(port)
        });
    if let Some(port) = port {
        ui.say(&format!(
            "warning: a sandbox cannot reach your proxy on the host's loopback; to let it, add \
             `sandbox_allows: host:{port}` to the settings."
        ));
    }
}

/// `work` returns an exit code.
pub(super) async fn with_sandbox(
    paths: &Paths,
    logs: Option<&Path>,
    ui: &Ui,
    work: impl AsyncFnOnce(&Machine) -> Result<u8>,
) -> Result<u8> {
    let sandbox = Sandbox::create(paths)?;
    let outcome = work(&sandbox.machine).await;
    if let Some(directory) = logs.filter(|_| !matches!(outcome, Ok(0))) {
        ui.say(&match keep_logs(&sandbox.machine, directory).await {
            Ok(()) => format!("The sandbox's logs are in {}.", directory.display()),
            Err(error) => {
                format!("warning: cannot write logs to {}: {error:#}", directory.display())
            }
        });
    }
    down::stop_writers_of_shares(&sandbox.machine, ui).await;
    down::halt(&sandbox.machine, true).await.and(outcome)
}

async fn prepare(
    machine: &Machine,
    paths: &Paths,
    wishes: &Wishes,
    prepared: &Prepared,
    ui: &Ui,
) -> Result<u8> {
    let record = up::bring_up(machine, paths, wishes, Occasion::Up, ui).await?;
    if record.backend.forks_memory() {
        return snapshot::save(machine, &record, &prepared.snapshot, ui).await.map(|()| 0);
    }
    down::stop(machine, false, ui).await?;
    prepared.snapshot.take_at_rest(machine).map(|()| 0)
}

async fn keep_logs(machine: &Machine, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    for entry in fs::read_dir(&machine.directory)? {
        let name = entry?.file_name();
        if name.to_string_lossy().ends_with(".log") {
            fs::copy(machine.directory.join(&name), directory.join(name))?;
        }
    }
    let (agent, argv) = (machine.agent(), ["journalctl", "--no-pager"].map(String::from).into());
    let journal =
        tokio::time::timeout(JOURNAL_PATIENCE, agent.run(Command { argv, ..Command::default() }));
    if let Ok(Ok(journal)) = journal.await {
        fs::write(directory.join("journal.log"), text::printable(&journal))?;
    }
    Ok(())
}

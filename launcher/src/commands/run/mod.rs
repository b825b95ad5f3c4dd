//! `run`: a command with a throwaway machine.

mod command;

use std::fs;
use std::net::SocketAddrV4;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use slipway_guest::protocol::Command;
use slipway_net::{GATEWAY, Reach};

use super::config::Wishes;
use super::{down, snapshot, up};
use crate::backend::Backend;
use crate::cli::RunFlags;
use crate::config::Loadable;
use crate::config::values::Name;
use crate::error::bad_input;
use crate::machine::Machine;
use crate::paths::Paths;
use crate::sandbox::{Prepared, Sandbox};
use crate::ui::Ui;
use crate::{backend, certificates, environment, text};

const JOURNAL_PATIENCE: Duration = Duration::from_secs(60);

/// Returns the command's exit code.
pub async fn run(profile: &Name, paths: &Paths, flags: &RunFlags) -> Result<u8> {
    let (mut wishes, ui) =
        (Wishes::of_a_sandbox(profile, paths, &flags.machine)?.pinned(&flags.machine)?, &Ui::new());
    let directory = std::env::current_dir()?;
    if flags.in_guest && wishes.shares.in_guest(&directory).is_none() {
        bad_input!(
            "{} is not shared with a sandbox; run this in your project's directory",
            directory.display()
        );
    }
    warn_of_a_proxy_out_of_reach(&wishes, ui);
    let (backend, logs) = (backend::select(wishes.spec.backend)?.backend, flags.logs.as_deref());
    let prepared = Prepared::hold(paths, &key(&wishes, backend)?, ui).await?;
    if !prepared.snapshot.exists() || prepared.snapshot.check_memory().is_err() {
        ui.say("Preparing a snapshot, from which later runs with these settings will start.");
        with_sandbox(paths, logs, ui, async |machine| {
            prepare(machine, paths, &wishes, &prepared, ui).await
        })
        .await?;
    }
    if flags.no_network {
        wishes.reach = Reach::Nothing;
    }
    with_sandbox(paths, logs, ui, async |machine| {
        prepared.snapshot.install(machine, backend, true, ui)?;
        drop(prepared);
        let record = up::bring_up(machine, paths, &wishes, false, ui).await?;
        ui.say("The sandbox is ready.");
        command::run(machine, &record, flags, ui).await
    })
    .await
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
    down::halt(&sandbox.machine, true).await.and(outcome)
}

async fn prepare(
    machine: &Machine,
    paths: &Paths,
    wishes: &Wishes,
    prepared: &Prepared,
    ui: &Ui,
) -> Result<u8> {
    let record = up::bring_up(machine, paths, wishes, false, ui).await?;
    if record.backend.forks_memory() {
        return snapshot::save(machine, &record, &prepared.snapshot, ui).await.map(|()| 0);
    }
    down::stop(machine, false, ui).await?;
    prepared.snapshot.take_at_rest(machine).map(|()| 0)
}

/// Changes with anything that would make another machine.
fn key(wishes: &Wishes, backend: Backend) -> Result<String> {
    let Wishes { settings, spec, clusters, shares, cache, pinned_images, .. } = wishes;
    let lists =
        settings.load.iter().map(|list| &list.0).chain(clusters.iter().map(|plan| &plan.load));
    let archives = lists.flatten().filter_map(|item| match item {
        Loadable::Archive(path) => Some(path.clone()),
        Loadable::Image(_) => None,
    });
    // The program holds the agent, the recipes and their locks.
    let kernel = spec.own_kernel().map(|own| own.file());
    let files: Vec<PathBuf> = archives.chain(kernel).chain([std::env::current_exe()?]).collect();
    let stamp = |path: &PathBuf| {
        let file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        Ok((file.len(), file.mtime(), file.mtime_nsec()))
    };
    let stamps = files.iter().map(stamp).collect::<Result<Vec<_>>>()?;
    let variables = environment::variables(spec, |name| std::env::var(name).ok());
    let authorities = certificates::for_the_guest(&spec.ca_certificates)?;
    let inputs = (
        settings,
        spec,
        clusters,
        shares,
        cache,
        pinned_images,
        backend,
        stamps,
        variables,
        authorities,
    );
    Ok(Sha256::digest(format!("{inputs:?}"))[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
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

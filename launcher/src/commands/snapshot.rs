//! `snapshot`.

use std::fs;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use slipway_guest::protocol::Command;
use slipway_images::Progress;

use super::up::{self, Occasion};
use super::wishes::Wishes;
use super::{down, start};
use crate::cli::{Format, MachineFlags, SnapshotCommand};
use crate::cluster;
use crate::config::values::Name;
use crate::config::{SettingsFile, Size};
use crate::machine::snapshot::Snapshot;
use crate::machine::{Machine, Record};
use crate::paths::{self, Paths};
use crate::supervisor::control::{self, Request};
use crate::ui::{self, Ui};

pub async fn run(machine: &Machine, paths: &Paths, command: SnapshotCommand) -> Result<()> {
    let ui = &Ui::new();
    match command {
        SnapshotCommand::List(format) => list(machine, &format),
        SnapshotCommand::Save { name } => {
            let _lock = machine.lock(ui).await?;
            let (record, snapshot) = (super::existing(machine)?, machine.snapshot(&name));
            save(machine, &record, &snapshot, ui).await?;
            let cause = record.backend.obstacle_to_saving().unwrap_or("the machine is not running");
            ui.say(&match snapshot.manifest()?.memory_of {
                Some(_) => format!("The snapshot {name} is saved."),
                None => format!("The snapshot {name} has the disk only, since {cause}."),
            });
            Ok(())
        }
        SnapshotCommand::Restore { name, cold } => restore(machine, paths, &name, cold, ui).await,
        SnapshotCommand::Delete { name } => {
            let _lock = machine.lock(ui).await?;
            existing(machine, &name)?.0.clear()?;
            ui.say(&format!("The snapshot {name} is deleted."));
            Ok(())
        }
    }
}

fn existing(machine: &Machine, name: &Name) -> Result<Snapshot> {
    let snapshot = machine.snapshot(name);
    ensure!(
        snapshot.exists(),
        "there is no snapshot {name}; see `{}`",
        machine.command("snapshot list")
    );
    Ok(snapshot)
}

/// The guest syncs first, so that its disk alone holds as much as it can.
pub async fn ask_to_save(machine: &Machine, record: &Record, request: Request) -> Result<()> {
    let (agent, sync) =
        (machine.agent(), Command { argv: vec!["sync".into()], ..Command::default() });
    start::while_alive(machine, record.patience(), agent.run(sync)).await?;
    match control::demand(machine, request).await {
        Err(failure) => Err(start::root_cause(machine, failure).await),
        saved => saved,
    }
}

pub async fn save(machine: &Machine, record: &Record, snapshot: &Snapshot, ui: &Ui) -> Result<()> {
    ui.step("Saving the machine");
    if machine.try_supervisor_lock()?.is_some() {
        return snapshot.take_at_rest(machine);
    }
    ask_to_save(machine, record, Request::Snapshot(snapshot.directory().into())).await
}

async fn restore(machine: &Machine, paths: &Paths, name: &Name, cold: bool, ui: &Ui) -> Result<()> {
    let _lock = machine.lock(ui).await?;
    let snapshot = existing(machine, name)?;
    let saved = snapshot.record(machine)?;
    let today = Record::load(machine)?.unwrap_or_else(|| saved.clone());
    let memory_of = snapshot.manifest()?.memory_of.filter(|_| !cold);
    let mut record = saved.clone();
    record.narrow_to(&today, paths::home().ok().as_deref())?;
    let mut wishes = Wishes::as_recorded(&record, paths)?;
    let check_memory = |backend| {
        let cause = "you have since closed a directory that it has mounted";
        ensure!(record.shares.fit_the_memory_of(&saved.shares, backend), cause);
        snapshot.check_memory().map(|()| backend)
    };
    let backend = match memory_of {
        Some(backend) => check_memory(backend).with_context(|| {
            let command = machine.command(&format!("snapshot restore {name} --cold"));
            format!("`{command}` boots the snapshot's disk, since its memory cannot be used")
        })?,
        None => {
            // That of today, as the snapshot may be from another host.
            wishes.spec.backend = today.spec.backend;
            wishes.to_remember.backend = today.settings.backend;
            wishes.file = wishes.file.or(Some(SettingsFile::of_profile(&machine.profile, paths)));
            wishes = wishes.pinned(&MachineFlags::default())?;
            crate::backend::select(wishes.spec.backend)?.backend
        }
    };
    let occasion = match machine.try_supervisor_lock()? {
        Some(_) => Occasion::Up,
        None => Occasion::Replacement,
    };
    if machine.suspension().exists() {
        up::wake_to_stop(machine, paths, ui).await?;
    }
    down::stop_writers_of_shares(machine, ui).await;
    down::stop(machine, true, ui).await?;
    if machine.kubeconfig().exists() {
        // The others stay, or kubectl would turn to another cluster meanwhile.
        let is_kept = |context: &str| {
            record.clusters.keys().any(|name| cluster::context_name(machine, name) == context)
        };
        cluster::remove_contexts(machine, |context| !is_kept(context), ui)?;
    }
    snapshot.install(machine, &record, backend, memory_of.is_some(), ui)?;
    let record = up::bring_up(machine, paths, &wishes, occasion, ui).await?;
    up::announce(machine, &record, ui);
    Ok(())
}

/// The JSON form is stable: it only ever gains keys.
#[derive(Serialize)]
struct Listed {
    name: Name,
    /// In seconds since 1970.
    created: u64,
    has_memory: bool,
    stored_bytes: u64,
}

fn age(created: u64) -> String {
    let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(created);
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / length)
}

fn list(machine: &Machine, format: &Format) -> Result<()> {
    let entries = fs::read_dir(machine.snapshots()).into_iter().flatten().flatten();
    let mut all = Vec::new();
    for name in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        let snapshot = machine.snapshot(&name);
        match snapshot.manifest() {
            Ok(own) => {
                let (created, has_memory) = (own.created, own.memory_of.is_some());
                all.push(Listed {
                    name,
                    created,
                    has_memory,
                    stored_bytes: snapshot.stored_bytes(),
                });
            }
            Err(error) => Ui::new().say(&format!("warning: {name}: {error:#}")),
        }
    }
    all.sort_by_key(|listed| (listed.created, listed.name.clone()));
    if format.json {
        return ui::print_json(&all);
    }
    let row = |listed: &Listed| {
        let holds = if listed.has_memory { "disk and memory" } else { "disk" };
        [
            listed.name.to_string(),
            age(listed.created),
            holds.into(),
            Size(listed.stored_bytes).roughly(),
        ]
    };
    let head = ["NAME", "AGE", "HOLDS", "SIZE"].map(String::from);
    ui::print_table(&[head].into_iter().chain(all.iter().map(row)).collect::<Vec<_>>())
}

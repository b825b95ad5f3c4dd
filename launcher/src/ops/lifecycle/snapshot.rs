//! `snapshot`.

use std::fs;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::Serialize;
use slipway_images::Progress;

use crate::config::SettingsFile;
use crate::config::values::Name;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::up::{self, Occasion};
use crate::ops::lifecycle::{save, start, stop, summary};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::footprint::Footprint;
use crate::platform::paths;
use crate::store::snapshot::Snapshot;
use crate::store::{Machine, Record};
use crate::supervisor::control;
use crate::{cluster, driver};

/// A stored snapshot. The JSON form is stable: it only ever gains keys.
#[derive(Serialize, JsonSchema)]
pub struct SnapshotSummary {
    /// The snapshot's name.
    pub name: Name,
    /// When it was saved, as a Unix timestamp in seconds.
    pub created: u64,
    /// Whether it holds the guest's memory as well as its disk.
    pub has_memory: bool,
    /// The space that it uses beyond the machine's disk, the cache and the older snapshots.
    pub stored_bytes: u64,
}

/// Lists damaged snapshots first, as errors, and then the others from oldest to newest.
pub(in crate::ops) fn summaries(machine: &Machine) -> Vec<Result<SnapshotSummary>> {
    let summary = |name: Name| {
        let snapshot = machine.snapshot(&name);
        let manifest = snapshot.manifest().with_context(|| name.clone())?;
        Ok(SnapshotSummary {
            name,
            created: manifest.created,
            has_memory: manifest.memory_of.is_some(),
            stored_bytes: 0,
        })
    };
    let entries = fs::read_dir(machine.snapshots()).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut all: Vec<Result<SnapshotSummary>> = names.map(summary).collect();
    all.sort_by_key(|outcome| {
        outcome.as_ref().ok().map(|summary| (summary.created, summary.name.clone()))
    });
    let mut counted = Footprint::default();
    counted.add(&machine.data_disk());
    for summary in all.iter_mut().flatten() {
        let snapshot = machine.snapshot(&summary.name);
        if let Ok(record) = snapshot.record(machine) {
            counted.add(&record.image);
        }
        summary.stored_bytes = counted.add(snapshot.directory());
    }
    all
}

fn existing(machine: &Machine, name: &Name) -> Result<Snapshot> {
    let snapshot = machine.snapshot(name);
    ensure!(
        snapshot.exists(),
        Failure::new(
            ErrorCode::NoSnapshot,
            format!("there is no snapshot {name}"),
            format!("see `{}`", machine.command("snapshot list"))
        )
    );
    Ok(snapshot)
}

impl Slipway {
    /// Saves the disk and the settings, and the memory if the machine runs. Replaces any snapshot
    /// with the same name.
    pub async fn save_snapshot(&self, name: &Name) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let _lock = self.lock_awake().await?;
        let record = crate::ops::existing(machine)?;
        let snapshot = machine.snapshot(name);
        save::save(machine, &record, &snapshot, reporter).await?;
        self.merge_layers().await?;
        let cause =
            driver::of(record.backend).why_cannot_save().unwrap_or("the machine is not running");
        reporter.say(&match snapshot.manifest()?.memory_of {
            Some(_) => format!("The snapshot {name} is saved."),
            None => format!("The snapshot {name} has the disk only, since {cause}."),
        });
        Ok(())
    }

    /// Discards all changes since a snapshot, and runs the machine from there. With `cold` it
    /// boots the snapshot's disk, and ignores its saved memory.
    pub async fn restore_snapshot(&self, name: &Name, cold: bool) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        let _lock = self.lock_awake().await?;
        let snapshot = existing(machine, name)?;
        let saved = snapshot.record(machine)?;
        let home = paths::home().ok();
        let mut today = Record::load(machine)?.unwrap_or_else(|| saved.clone());
        today.take_new_restrictions(self.profile_settings()?, home.as_deref())?;
        let memory_of = snapshot.manifest()?.memory_of.filter(|_| !cold);
        let mut record = saved.clone();
        record.narrow_to(&today, home.as_deref())?;
        let mut resolved = ResolvedConfig::as_recorded(&record, paths)?;
        let check_memory = |backend| {
            let cause = "you have since restricted a directory that the snapshot has mounted";
            ensure!(
                (record.all_shares().into_iter().zip(saved.all_shares()))
                    .all(|(shares, saved)| shares
                        .fit_the_memory_of(saved, driver::features_of(&record))),
                cause
            );
            driver::check_memory(&snapshot)?;
            start::try_memory(&snapshot, paths, &record, &resolved, reporter).map(|()| backend)
        };
        let backend = match memory_of {
            Some(backend) => check_memory(backend).with_context(|| {
                let command = machine.command(&format!("snapshot restore {name} --cold"));
                format!("`{command}` boots the snapshot's disk, since its memory cannot be used")
            })?,
            None => {
                // Use the current backend, because the snapshot may be from another host.
                resolved.spec.backend = today.spec.backend;
                resolved.to_remember.backend = today.settings.backend;
                resolved.file =
                    resolved.file.or(Some(SettingsFile::of_profile(&machine.profile, paths)));
                resolved = resolved.pinned(false)?;
                driver::select(resolved.spec.backend)?.backend
            }
        };
        let occasion = match machine.try_supervisor_lock()? {
            Some(_) => Occasion::Up,
            None => Occasion::Replacement,
        };
        if machine.suspension().exists() {
            up::wake_to_stop(machine, paths, reporter).await?;
        }
        stop::stop_writers_of_shares(machine, reporter).await;
        stop::stop(machine, true, reporter).await?;
        if machine.kubeconfig().exists() {
            // The snapshot's contexts stay, or kubectl would switch to another cluster meanwhile.
            let is_kept = |context: &str| {
                record.clusters.keys().any(|name| machine.context_name(name) == context)
            };
            cluster::remove_contexts(machine, |context| !is_kept(context), reporter)?;
        }
        snapshot.install(
            machine,
            &record,
            driver::of(backend).features(),
            memory_of.is_some(),
            reporter,
        )?;
        let record = up::bring_up(machine, paths, &resolved, occasion, reporter).await?;
        summary::announce(machine, &record, reporter).await;
        Ok(())
    }

    /// Removes a snapshot.
    pub async fn delete_snapshot(&self, name: &Name) -> Result<()> {
        let _lock = self.machine.lock(&self.reporter).await?;
        existing(&self.machine, name)?.0.clear()?;
        self.merge_layers().await?;
        self.reporter.say(&format!("The snapshot {name} is deleted."));
        Ok(())
    }

    /// Merges the disk layers that only a deleted snapshot needed. A running machine does that in
    /// the background.
    async fn merge_layers(&self) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        if machine.try_supervisor_lock()?.is_none() {
            // An older supervisor rejects the request, and the next one merges the layers.
            let _ = control::ask(machine, control::Request::MergeLayers).await;
        } else if machine.has_layers_to_merge() {
            reporter.step("Merging the disk's layers");
            start::wait_for_the_last_vmm(machine);
            if let Err(cause) = machine.merge_layers_at_rest() {
                reporter.say(&format!(
                    "warning: cannot merge the disk's layers until the next start: {cause:#}"
                ));
            }
        }
        Ok(())
    }

    /// Lists the snapshots, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotSummary> {
        let warn = |cause| self.reporter.say(&format!("warning: {cause:#}"));
        summaries(&self.machine).into_iter().flat_map(|summary| summary.map_err(warn)).collect()
    }
}

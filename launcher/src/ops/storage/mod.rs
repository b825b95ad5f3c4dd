//! `df` and `prune`: reports disk usage, and removes only the items that the user was shown.

pub mod cache;
pub mod guest_files;
pub mod volume;
mod workload_images;

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::Serialize;

use self::cache::Kept;
use self::workload_images::WorkloadImages;
use crate::driver;
use crate::engine::{EngineApi, StoredItem};
use crate::model::error::{self, ErrorCode, Failure, bad_input};
use crate::model::scalar::choice;
use crate::model::size::Size;
use crate::ops::Slipway;
use crate::ops::lifecycle::start;
use crate::store;

choice!(/// The first four kinds belong to the engine, on the machine's disk. The others are
/// on the host's disk.
StorageKind, "a kind of storage", {
    Images = "images", Containers = "containers", Volumes = "volumes", BuildCache = "build-cache",
    Snapshots = "snapshots", Sandboxes = "prepared-sandboxes", Cache = "cache",
});

/// Disk usage. The JSON form is stable: it only ever gains keys.
#[derive(Serialize, JsonSchema)]
pub struct Storage {
    /// One for each kind that could be measured.
    pub groups: Vec<StorageGroup>,
    /// Why the engine's kinds are missing.
    pub engine_error: Option<String>,
    /// The space that the machine's sparse disk uses on the host.
    pub disk_stored_bytes: Option<u64>,
    /// The free space on the host's disk.
    pub host_free_bytes: Option<u64>,
}

/// All stored items of one kind.
#[derive(Serialize, JsonSchema)]
pub struct StorageGroup {
    /// The kind of the items.
    pub kind: StorageKind,
    /// The total size, with shared data counted once. Snapshots leave out what the machine's disk
    /// shares.
    pub bytes: u64,
    /// What a prune with `all` would free. For images it is an estimate.
    pub unused_bytes: u64,
    /// The items, largest first.
    pub items: Vec<StoredItem>,
    /// Identifies the set of items that are unused now.
    pub fingerprint: String,
    /// Why items that may be unused count as used.
    pub note: Option<String>,
}

/// Why a prune may go ahead.
#[derive(Clone, Debug)]
pub enum Approval {
    /// The observer must confirm the list of items to remove.
    Ask,
    /// The unused items must still be those of the group with this fingerprint.
    Of(String),
    /// No confirmation is needed.
    Force,
}

fn total_bytes<'a>(items: impl IntoIterator<Item = &'a StoredItem>) -> u64 {
    items.into_iter().map(|item| item.bytes).fold(0, u64::saturating_add)
}

impl StorageGroup {
    fn new(kind: StorageKind, mut items: Vec<StoredItem>) -> Self {
        items.sort_by_cached_key(|item| (Reverse(item.bytes), item.id.clone()));
        let unused = items.iter().filter(|item| item.is_unused);
        // An image's name is its tags, so a new tag changes the fingerprint.
        let mut listed: Vec<_> = unused.clone().map(|item| (&item.id, &item.name)).collect();
        listed.sort_unstable();
        let hash = slipway_images::sha256_of_bytes(format!("{listed:?}").as_bytes());
        Self {
            kind,
            bytes: total_bytes(&items),
            unused_bytes: total_bytes(unused),
            fingerprint: format!("{hash:.16}"),
            note: None,
            items,
        }
    }

    fn of_host(kind: StorageKind, all: Vec<Kept>) -> Self {
        let unused_bytes = cache::freeable_bytes(&all);
        Self { unused_bytes, ..Self::new(kind, all.into_iter().map(|kept| kept.item).collect()) }
    }

    /// What a prune removes, and the unused items that it leaves for lack of `all`.
    fn split_unused(&self, all: bool) -> (Vec<&StoredItem>, Vec<&StoredItem>) {
        self.items.iter().filter(|item| item.is_unused).partition(|item| all || !item.needs_all)
    }
}

fn question(items: &[&StoredItem], bytes: u64) -> String {
    let lines = items
        .iter()
        .map(|item| format!("  {:>9}  {:.100}\n", Size(item.bytes).roughly(), item.name));
    format!("{}Remove these, and free about {}?", lines.collect::<String>(), Size(bytes).roughly())
}

impl Slipway {
    /// Measuring images costs a request per image and per cluster, so it needs `with_images`.
    async fn groups_of_engine(&self, with_images: bool) -> Result<Vec<StorageGroup>> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        if !api.engine.features().has_docker_api {
            bail!(Failure::new(
                ErrorCode::Unsupported,
                format!("{} does not report its disk usage", record.spec.engine),
                "see `nerdctl images`"
            ));
        }
        let measure = async {
            let stored = api.storage().await?;
            let mut groups = Vec::new();
            if with_images {
                let workloads = WorkloadImages::find(&self.machine, &api).await?;
                let images = api.measure_images(&stored, |name| workloads.may_use(name)).await;
                groups.push(StorageGroup {
                    bytes: images.bytes,
                    unused_bytes: images.unused_bytes,
                    note: workloads.note(api.engine.client()),
                    ..StorageGroup::new(StorageKind::Images, images.items)
                });
            }
            groups.extend([
                StorageGroup::new(StorageKind::Containers, stored.containers),
                StorageGroup::new(StorageKind::Volumes, stored.volumes),
                StorageGroup::new(StorageKind::BuildCache, stored.build_cache),
            ]);
            anyhow::Ok(groups)
        };
        start::while_alive(&self.machine, driver::stall_timer(&record), measure).await
    }

    fn groups_of_host(&self) -> Vec<StorageGroup> {
        let snapshots = self.snapshots().into_iter().map(|snapshot| StoredItem {
            id: snapshot.name.to_string(),
            name: snapshot.name.0,
            bytes: snapshot.stored_bytes,
            is_unused: false,
            needs_all: false,
        });
        vec![
            StorageGroup::new(StorageKind::Snapshots, snapshots.collect()),
            StorageGroup::of_host(StorageKind::Sandboxes, cache::kept_for_sandboxes(&self.paths)),
            StorageGroup::of_host(StorageKind::Cache, cache::kept_for_machines(&self.paths)),
        ]
    }

    async fn group(&self, kind: StorageKind) -> Result<StorageGroup> {
        let groups = match kind {
            StorageKind::Snapshots | StorageKind::Sandboxes | StorageKind::Cache => {
                self.groups_of_host()
            }
            _ => self.groups_of_engine(kind == StorageKind::Images).await?,
        };
        let group = groups.into_iter().find(|group| group.kind == kind);
        Ok(group.unwrap_or_else(|| StorageGroup::new(kind, Vec::new())))
    }

    /// Measures disk usage. The engine's groups need a running machine.
    pub async fn storage(&self) -> Storage {
        let of_engine = self.groups_of_engine(true).await;
        Storage {
            engine_error: of_engine.as_ref().err().map(error::describe),
            groups: of_engine.into_iter().flatten().chain(self.groups_of_host()).collect(),
            disk_stored_bytes: self.machine.stored_disk().map(|disk| disk.bytes),
            host_free_bytes: self.paths.machines.ancestors().find_map(store::free_space),
        }
    }

    /// Continues past an item that is now in use, and names it in the error. Returns the bytes
    /// freed on the machine's disk.
    async fn prune_engine(&self, kind: StorageKind, items: &[&StoredItem]) -> Result<u64> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let api = EngineApi::of(&self.machine, &record);
        api.agent.release_reserve().await?;
        let before = api.agent.usage().await?.disk_bytes.used;
        if kind == StorageKind::BuildCache {
            let ids: Vec<&str> = items.iter().map(|item| item.id.as_str()).collect();
            api.prune_build_cache(&ids).await?;
        } else {
            let mut outcome = Ok(());
            for item in items {
                let removed = match kind {
                    StorageKind::Images => api.remove_image(item).await,
                    StorageKind::Containers => api.remove_stopped(&item.id).await,
                    _ => api.remove_volume(&item.id).await,
                };
                let removed =
                    removed.map_err(|cause| cause.context(format!("{} is kept", item.name)));
                outcome = outcome.and(removed);
            }
            outcome?;
        }
        Ok(before.saturating_sub(api.agent.usage().await?.disk_bytes.used))
    }

    /// Drops the items that have come into use or gained a tag while the question was open.
    async fn drop_changed(&self, kind: StorageKind, items: &mut Vec<&StoredItem>) -> Result<()> {
        let latest = self.group(kind).await?;
        items.retain(|listed| {
            let Some(item) = latest.items.iter().find(|item| item.id == listed.id) else {
                return false;
            };
            let is_unchanged = item.is_unused && item.name == listed.name;
            if !is_unchanged {
                self.reporter
                    .say(&format!("{} is kept, since it has changed meanwhile.", listed.name));
            }
            is_unchanged
        });
        Ok(())
    }

    /// Removes the unused items of one kind. Named volumes are removed only with `all`.
    pub async fn prune(&self, kind: StorageKind, all: bool, approval: Approval) -> Result<()> {
        if kind == StorageKind::Snapshots {
            bad_input!(
                "snapshots cannot be pruned; delete each with `{}`",
                self.machine.command("snapshot delete NAME")
            );
        }
        let group = self.group(kind).await?;
        if let Some(note) = &group.note {
            self.reporter.say(&format!("note: {note}"));
        }
        let (mut doomed, spared) = group.split_unused(all);
        if !spared.is_empty() {
            let command = self.machine.command("prune volumes --all");
            self.reporter
                .say(&format!("Named volumes are kept; `{command}` removes the unused ones."));
        }
        if doomed.is_empty() {
            self.reporter.say("There is nothing to remove.");
            return Ok(());
        }
        match approval {
            Approval::Ask => {
                let bytes = group.unused_bytes.saturating_sub(total_bytes(spared));
                ensure!(
                    self.reporter.confirm(&question(&doomed, bytes))?,
                    Failure::new(
                        ErrorCode::NeedsConfirmation,
                        "nothing was removed",
                        "answer yes, or add --force"
                    )
                );
                self.drop_changed(kind, &mut doomed).await?;
            }
            Approval::Of(fingerprint) => ensure!(
                fingerprint == group.fingerprint,
                Failure::new(
                    ErrorCode::ItemsChanged,
                    "nothing was removed, because the unused items have changed",
                    "review the new list"
                )
            ),
            Approval::Force => {}
        }
        let is_approved = |id: &str| doomed.iter().any(|item| item.id == id);
        let freed = match kind {
            StorageKind::Sandboxes => self.prune_for_sandboxes(is_approved).await?,
            StorageKind::Cache => self.prune_for_machines(is_approved)?,
            _ => self.prune_engine(kind, &doomed).await?,
        };
        self.reporter.say(&format!("{} is freed.", Size(freed).roughly()));
        Ok(())
    }
}

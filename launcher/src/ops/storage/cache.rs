//! `image list` and `image prune`: what Slipway keeps only to save time.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use slipway_images::{Cache, Mirrors};

use crate::config::values::Name;
use crate::engine::StoredItem;
use crate::ops::Slipway;
use crate::ops::lifecycle::base;
use crate::platform::footprint::Footprint;
use crate::platform::paths::Paths;
use crate::store::sandbox::{self, Prepared};
use crate::store::{Machine, Record, caches};

/// An image, a snapshot that `run` has prepared, or a sandbox's cache. The JSON form is stable: it
/// only ever gains keys.
#[derive(Serialize)]
pub struct CacheEntry {
    /// The name of its directory or file.
    pub name: String,
    /// The space that it uses on the host's disk. A file that several entries share counts for one
    /// of them.
    pub stored_bytes: u64,
    /// The machines that last booted it.
    pub used_by: Vec<Name>,
}

fn uses(machine: &Machine, image: &Path) -> bool {
    Record::load(machine).is_ok_and(|loaded| loaded.is_some_and(|record| record.image == image))
}

fn users_of(image: &Path, paths: &Paths) -> Vec<Name> {
    Machine::all(paths)
        .into_iter()
        .filter(|machine| uses(machine, image))
        .map(|machine| machine.profile)
        .collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn cache(paths: &Paths) -> Cache {
    Cache::new(&paths.cache, Mirrors::default())
}

/// Tells whether a machine or a sandbox needs an image.
fn is_needed(paths: &Paths) -> impl Fn(&Path) -> bool + use<> {
    let all: Vec<_> =
        Machine::all(paths).into_iter().chain(Machine::named_sandboxes(paths)).collect();
    // A running machine on a Mac starts its helper again when its guest reboots.
    let runs_any = all.iter().any(|machine| machine.control_socket().exists());
    move |image| {
        runs_any && name_of(image).starts_with("vz-")
            || all.iter().any(|machine| uses(machine, image))
    }
}

/// A file or a directory of the host that a prune can remove.
pub(in crate::ops) struct Kept {
    pub path: PathBuf,
    pub item: StoredItem,
}

/// A file that several entries share is counted only for the first.
fn kept(counted: &mut Footprint, path: PathBuf, name: String, is_unused: bool) -> Kept {
    let bytes = counted.add(&path);
    Kept { path, item: StoredItem { id: name.clone(), name, bytes, is_unused, needs_all: false } }
}

fn prepared_name(key: &str) -> String {
    if key.starts_with(base::KEY_PREFIX) { key.into() } else { format!("sandbox-{key}") }
}

/// The space that removing the unused entries would free now.
pub(in crate::ops) fn freeable_bytes(all: &[Kept]) -> u64 {
    let mut footprint = Footprint::default();
    for kept in all.iter().filter(|kept| kept.item.is_unused) {
        footprint.add(&kept.path);
    }
    footprint.unshared_bytes()
}

/// The snapshots that sandboxes start from, and their caches.
pub(in crate::ops) fn kept_for_sandboxes(paths: &Paths) -> Vec<Kept> {
    let mut counted = Footprint::default();
    for image in cache(paths).entries() {
        counted.add(&image);
    }
    let mut all = Vec::new();
    for key in Prepared::keys(paths) {
        let directory = Prepared::peek(paths, &key).directory().to_owned();
        all.push(kept(&mut counted, directory, prepared_name(&key), true));
    }
    for archive in caches::archives(paths) {
        all.push(kept(&mut counted, archive.path(), name_of(&archive.path()), true));
    }
    all
}

/// The images, and the downloads that they were built from.
pub(in crate::ops) fn kept_for_machines(paths: &Paths) -> Vec<Kept> {
    let is_needed = is_needed(paths);
    let cache = cache(paths);
    let has_downloads =
        fs::read_dir(cache.downloads()).is_ok_and(|mut files| files.next().is_some());
    let mut counted = Footprint::default();
    let mut all = Vec::new();
    for path in cache.entries().into_iter().chain(has_downloads.then(|| cache.downloads())) {
        let is_unused = !is_needed(&path) && !cache.is_in_use(&path);
        let name = name_of(&path);
        all.push(kept(&mut counted, path, name, is_unused));
    }
    all
}

impl Slipway {
    /// Lists the cache entries of all profiles.
    pub fn cache_entries(&self) -> Vec<CacheEntry> {
        let paths = &self.paths;
        let downloads = cache(paths).downloads();
        let images = kept_for_machines(paths).into_iter().filter(|kept| kept.path != downloads);
        let entries =
            images.chain(kept_for_sandboxes(paths)).map(|Kept { path, item }| CacheEntry {
                name: item.name,
                stored_bytes: item.bytes,
                used_by: users_of(&path, paths),
            });
        let mut all: Vec<CacheEntry> = entries.collect();
        all.sort_by(|left, right| left.name.cmp(&right.name));
        all
    }

    /// Removes the prepared snapshots and sandbox caches whose names are approved, and returns the
    /// bytes freed.
    pub(in crate::ops) async fn prune_for_sandboxes(
        &self,
        is_approved: impl Fn(&str) -> bool,
    ) -> Result<u64> {
        let Self { paths, reporter, .. } = self;
        sandbox::sweep(paths)?;
        let listed = kept_for_sandboxes(paths);
        let before = freeable_bytes(&listed);
        for key in Prepared::keys(paths).filter(|key| is_approved(&prepared_name(key))) {
            let prepared = Prepared::hold(paths, &key, reporter).await?;
            prepared.snapshot.0.clear()?;
        }
        for archive in caches::archives(paths).map(|archive| archive.path()) {
            if is_approved(&name_of(&archive)) {
                fs::remove_file(archive)?;
            }
        }
        Ok(before.saturating_sub(freeable_bytes(&listed)))
    }

    /// Removes the approved images and downloads, unless they are needed or in use. Returns the
    /// bytes freed.
    pub(in crate::ops) fn prune_for_machines(
        &self,
        is_approved: impl Fn(&str) -> bool,
    ) -> Result<u64> {
        let listed = kept_for_machines(&self.paths);
        let before = freeable_bytes(&listed);
        let is_needed = is_needed(&self.paths);
        let is_wanted = |path: &Path| is_needed(path) || !is_approved(&name_of(path));
        cache(&self.paths).prune(is_wanted, &self.reporter)?;
        Ok(before.saturating_sub(freeable_bytes(&listed)))
    }

    /// Removes the prepared snapshots, the sandboxes' caches, and all of the cache that no machine
    /// needs.
    pub async fn prune_cache(&self) -> Result<()> {
        self.prune_for_sandboxes(|_| true).await?;
        self.prune_for_machines(|_| true)?;
        self.reporter.say("Removed everything that no machine needs from the cache.");
        Ok(())
    }
}

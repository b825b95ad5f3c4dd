//! `image list` and `image prune`: what Slipway keeps only to save time.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use slipway_images::{Cache, Mirrors};

use super::Slipway;
use crate::config::values::Name;
use crate::platform::paths::Paths;
use crate::store::sandbox::{self, Prepared};
use crate::store::{Machine, Record, caches};

/// An image, a snapshot that `run` has prepared, or a sandbox's cache. The JSON form is stable: it only ever gains keys.
#[derive(Serialize)]
pub struct CacheEntry {
    /// Its directory's or its file's.
    pub name: String,
    /// What it takes of the host's disk.
    pub stored_bytes: u64,
    /// The machines that last booted it.
    pub used_by: Vec<Name>,
}

fn uses(machine: &Machine, image: &Path) -> bool {
    Record::load(machine).is_ok_and(|own| own.is_some_and(|own| own.image == image))
}

fn users_of(image: &Path, paths: &Paths) -> Vec<Name> {
    Machine::all(paths).into_iter().filter(|own| uses(own, image)).map(|own| own.profile).collect()
}

impl Slipway {
    /// Of all profiles.
    pub fn cache_entries(&self) -> Vec<CacheEntry> {
        let paths = &self.paths;
        let images =
            Cache::new(&paths.cache, Mirrors::default()).entries().into_iter().map(|image| {
                let files = fs::read_dir(&image)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .flat_map(|file| file.metadata());
                CacheEntry {
                    name: image.file_name().unwrap_or_default().to_string_lossy().into(),
                    stored_bytes: files.map(|file| file.blocks() * 512).sum(),
                    used_by: users_of(&image, paths),
                }
            });
        let prepared = Prepared::keys(paths).map(|key| CacheEntry {
            stored_bytes: Prepared::peek(paths, &key).stored_bytes(),
            name: format!("sandbox-{key}"),
            used_by: Vec::new(),
        });
        let of_sandboxes = caches::archives(paths).map(|archive| CacheEntry {
            name: archive.file_name().to_string_lossy().into(),
            stored_bytes: archive.metadata().map_or(0, |file| file.blocks() * 512),
            used_by: Vec::new(),
        });
        let mut all: Vec<CacheEntry> = images.chain(prepared).chain(of_sandboxes).collect();
        all.sort_by(|one, other| one.name.cmp(&other.name));
        all
    }

    /// Removes the prepared snapshots, the sandboxes' caches, and all of the cache that no machine needs.
    pub async fn prune_cache(&self) -> Result<()> {
        let Self { paths, reporter, .. } = self;
        for key in Prepared::keys(paths) {
            Prepared::hold(paths, &key, reporter).await?.snapshot.0.clear()?;
        }
        sandbox::sweep(paths)?;
        caches::archives(paths).try_for_each(|archive| fs::remove_file(archive.path()))?;
        // A running machine on a Mac starts its helper again when its guest reboots.
        let all: Vec<_> =
            Machine::all(paths).into_iter().chain(Machine::named_sandboxes(paths)).collect();
        let runs_any = all.iter().any(|machine| machine.control_socket().exists());
        let is_helper = |image: &Path| {
            image.file_name().is_some_and(|name| name.to_string_lossy().starts_with("vz-"))
        };
        let is_wanted =
            |image: &Path| runs_any && is_helper(image) || all.iter().any(|own| uses(own, image));
        Cache::new(&paths.cache, Mirrors::default()).prune(is_wanted, reporter)?;
        reporter.say("Only what the machines need is left.");
        Ok(())
    }
}

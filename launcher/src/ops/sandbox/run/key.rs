//! The name of a prepared snapshot, which changes with anything that would make another machine.

use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use slipway_images::{sha256_of_bytes, sha256_of_reader};

use crate::cluster;
use crate::config::{MountRules, environment};
use crate::model::backend::Backend;
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths::Paths;
use crate::store::binds::Binds;
use crate::store::{authority, pins};

pub fn of(resolved: &ResolvedConfig, backend: Backend, paths: &Paths) -> Result<String> {
    let ResolvedConfig { settings, spec, clusters, shares, cache, pinned_images, .. } = resolved;
    // The executable contains the agent, the recipes and their locks.
    let program = paths.helper.metadata()?;
    let program = (program.len(), program.mtime(), program.mtime_nsec());
    let files = pins::hashes_of_files(settings, clusters, Path::new("/"))?;
    let binds = Binds::new(shares, MountRules::of(&spec.mounts));
    let mut copies = Vec::new();
    for source in clusters.iter().flat_map(|plan| plan.copied_mounts(&binds)) {
        // The file has no name, since running guests share the temporary directory.
        let mut archive = tempfile::tempfile()?;
        cluster::pack_mount(&source, &binds, &archive)?;
        archive.rewind()?;
        copies.push(sha256_of_reader(archive)?);
    }
    let variables = environment::variables(spec, |name| std::env::var(name).ok());
    let authorities = authority::trusted_by_the_guest(paths, spec, &resolved.isolation)?;
    let is_copied = resolved.isolation.is_directory_copied;
    let resolved = (settings, spec, clusters, shares, cache, pinned_images, backend);
    let inputs = (resolved, program, files, copies, variables, authorities, is_copied);
    Ok(sha256_of_bytes(format!("{inputs:?}").as_bytes())[..16].into())
}

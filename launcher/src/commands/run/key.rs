//! The name of a prepared snapshot, which changes with anything that would make another machine.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use slipway_images::{sha256_of_bytes, sha256_of_file};

use crate::backend::Backend;
use crate::binds::Binds;
use crate::commands::wishes::Wishes;
use crate::config::MountRules;
use crate::{certificates, cluster, environment, pins};

pub fn of(wishes: &Wishes, backend: Backend) -> Result<String> {
    let Wishes { settings, spec, clusters, shares, cache, pinned_images, .. } = wishes;
    // The program holds the agent, the recipes and their locks.
    let program = std::env::current_exe()?.metadata()?;
    let program = (program.len(), program.mtime(), program.mtime_nsec());
    let files = pins::hashes_of_files(settings, clusters, Path::new("/"))?;
    let (binds, mut copies) = (Binds::new(shares, MountRules::of(&spec.mounts)), Vec::new());
    for source in clusters.iter().flat_map(|plan| plan.copied_mounts(&binds)) {
        copies.push(sha256_of_file(
            cluster::pack_mount(&source, &binds, &std::env::temp_dir())?.path(),
        )?);
    }
    let variables = environment::variables(spec, |name| std::env::var(name).ok());
    let authorities = certificates::for_the_guest(&spec.ca_certificates)?;
    let wished = (settings, spec, clusters, shares, cache, pinned_images, backend);
    let inputs = (wished, program, files, copies, variables, authorities);
    Ok(sha256_of_bytes(format!("{inputs:?}").as_bytes())[..16].into())
}

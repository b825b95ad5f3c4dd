//! The contents of sandboxes' caches. Each is a tar archive, which only a guest ever unpacks.

use std::fs;
use std::path::{Path, PathBuf};

use crate::platform::paths::Paths;

/// The directory is named after the format version.
pub fn directory(paths: &Paths) -> PathBuf {
    paths.machines.join(".caches/1")
}

/// Each project has its own archives, so that one project cannot plant programs for another.
pub fn archive(paths: &Paths, project: &Path, cache: &Path) -> PathBuf {
    let hash = slipway_images::sha256_of_bytes(format!("{:?}", (project, cache)).as_bytes());
    directory(paths).join(format!("cache-{hash:.16}"))
}

pub fn archives(paths: &Paths) -> impl Iterator<Item = fs::DirEntry> {
    let entries = fs::read_dir(directory(paths)).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("cache-"))
}

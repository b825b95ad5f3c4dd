//! Mounts a file system in the guest.

use std::fs;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

/// Creates the mount point if it is missing.
pub fn attach(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} at {target}"))
}

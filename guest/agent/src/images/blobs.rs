//! Layers and manifests on the data disk, each under its hash. Any of them may be deleted at any
//! time.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;
use slipway_guest::boot::DATA_DISK;

/// A blob that was used this recently is kept, since a running pull may still need it.
const GRACE: Duration = Duration::from_secs(600);

/// A validated SHA-256 hash, which is safe to use in a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Digest(String);

impl Digest {
    pub fn of_hash(hash: &str) -> Option<Self> {
        let is_valid = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_valid.then(|| Self(hash.into()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::of_hash(text.strip_prefix("sha256:")?)
    }

    /// Docker writes an image's ID with the algorithm, and Podman without.
    pub fn of_id(id: &str) -> Option<Self> {
        Self::parse(id).or_else(|| Self::of_hash(id))
    }

    pub async fn of_file(path: &Path) -> Result<Self> {
        let line = super::output(&["sha256sum", &path.to_string_lossy()]).await?;
        line.split(' ').next().and_then(Self::of_hash).context("sha256sum printed no hash")
    }

    pub fn hash(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

fn directory(name: &str) -> PathBuf {
    Path::new(DATA_DISK).join("image-cache").join(name)
}

/// The temporary path of a file or directory that is being written.
pub fn unfinished(digest: &Digest) -> io::Result<PathBuf> {
    for name in ["blobs", "unfinished"] {
        DirBuilder::new().recursive(true).mode(0o700).create(directory(name))?;
    }
    Ok(directory("unfinished").join(digest.hash()))
}

pub fn prepare() -> io::Result<()> {
    match fs::remove_dir_all(directory("unfinished")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

pub fn open(digest: &Digest) -> Option<File> {
    let file = File::open(directory("blobs").join(digest.hash())).ok()?;
    // `shrink` takes the modification time as the time of the last use.
    let _ = file.set_modified(SystemTime::now());
    Some(file)
}

/// Hard-links the file into the cache, and returns its size.
pub fn add(path: &Path, digest: &Digest) -> io::Result<u64> {
    if open(digest).is_none() {
        let file = File::open(path)?;
        // Sync first, so that a power failure cannot leave a truncated blob under its digest.
        file.set_modified(SystemTime::now()).and_then(|()| file.sync_all())?;
        fs::hard_link(path.canonicalize()?, directory("blobs").join(digest.hash()))?;
    }
    Ok(path.metadata()?.len())
}

pub fn free_bytes() -> io::Result<u64> {
    Ok(statvfs(DATA_DISK).map(|disk| disk.blocks_available() * disk.fragment_size())?)
}

/// Removes the least recently used blobs until the rest fit. `limit` computes the allowed size from
/// the current total.
fn shrink(directory: &Path, limit: impl Fn(u64) -> u64) -> io::Result<()> {
    let describe = |entry: fs::DirEntry| {
        let file = entry.metadata().ok()?;
        Some((file.modified().ok()?, file.len(), entry.path()))
    };
    let mut all: Vec<_> = fs::read_dir(directory)?.flatten().filter_map(describe).collect();
    all.sort();
    let mut total: u64 = all.iter().map(|(_, size, _)| size).sum();
    let limit = limit(total);
    for (used, size, path) in all {
        if total <= limit || used.elapsed().is_ok_and(|age| age < GRACE) {
            break;
        }
        fs::remove_file(path)?;
        total -= size;
    }
    Ok(())
}

/// Limits the cache to a tenth of the disk, and to no more than the space that remains free.
pub fn trim() -> io::Result<()> {
    let tenth = statvfs(DATA_DISK).map(|disk| disk.blocks() * disk.fragment_size() / 10)?;
    let free = free_bytes()?;
    shrink(&directory("blobs"), |taken| tenth.min((taken + free) / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_go_first_and_none_that_a_pull_may_want() {
        let directory = tempfile::tempdir().unwrap();
        for (name, age) in [("oldest", 3), ("old", 2), ("fresh", 0)] {
            let file = File::create(directory.path().join(name)).unwrap();
            file.set_len(10).unwrap();
            file.set_modified(SystemTime::now() - GRACE * age).unwrap();
        }
        let left_within = |limit| {
            shrink(directory.path(), |_| limit).unwrap();
            ["oldest", "old", "fresh"].map(|name| directory.path().join(name).exists())
        };
        assert_eq!(left_within(30), [true; 3]);
        assert_eq!(left_within(29), [false, true, true]);
        assert_eq!(left_within(0), [false, false, true]);
    }
}

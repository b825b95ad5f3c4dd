//! Atomic file writes, and file locks.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

const TEMPORARY: &str = ".slipway-unfinished-";

pub fn create_private_directory(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Follows symbolic links, also to a file that does not exist yet.
fn final_target(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let Ok(target) = fs::read_link(&path) else { break };
        path.pop();
        path.push(target);
    }
    path
}

/// Creates a temporary file. It stays locked while it is open, which distinguishes it from a
/// leftover of a killed command.
pub fn temporary_in(directory: &Path) -> io::Result<NamedTempFile> {
    remove_leftovers(directory);
    loop {
        let temporary = tempfile::Builder::new().prefix(TEMPORARY).tempfile_in(directory)?;
        // On a file system without locks, no file is removed as a leftover either.
        let _ = temporary.as_file().lock();
        // Another command may have removed the file as a leftover before it was locked.
        if temporary.path().exists() {
            return Ok(temporary);
        }
    }
}

/// Removes leftover temporary files next to `path`. They may hold a copy of the user's credentials.
pub fn remove_leftovers_beside(path: &Path) {
    for path in [path.into(), final_target(path)] {
        remove_leftovers(&path.with_file_name(""));
    }
}

fn remove_leftovers(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(TEMPORARY)
            && entry.metadata().is_ok_and(|file| file.is_file())
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Replaces a file's contents, keeping its links, owner and mode. A new file is private.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let target = std::path::absolute(final_target(path))?;
        let directory = target.parent().context("it is not a file")?;
        create_private_directory(directory)?;
        let mut temporary = temporary_in(directory)?;
        if let Ok(old) = fs::metadata(&target) {
            ensure!(old.is_file(), "it is not a regular file");
            ensure!(!old.permissions().readonly(), "it is read-only; allow it with `chmod u+w`");
            temporary.as_file().set_permissions(old.permissions())?;
            // Only root can keep another user's ownership, and only root would change it by
            // accident.
            let _ = fchown(temporary.as_file(), Some(old.uid()), Some(old.gid()));
        }
        temporary.write_all(contents)?;
        temporary.as_file().sync_all()?;
        temporary.persist(&target).map_err(|failure| failure.error)?;
        Ok(File::open(directory)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Locks `path` until the returned file is dropped. Returns `None` if another process has the lock.
pub fn try_lock(path: &Path) -> Result<Option<File>> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        // The previous holder may have removed the file, and another process could lock a new one.
        Ok(()) if file.metadata()?.nlink() == 0 => try_lock(path),
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", path.display()))
        }
    }
}

/// Like [`try_lock`], but retries until `timeout`. It suits locks that are held only briefly.
pub fn lock_within(path: &Path, timeout: Duration) -> Result<Option<File>> {
    let start = Instant::now();
    loop {
        match try_lock(path)? {
            None if start.elapsed() < timeout => std::thread::sleep(Duration::from_millis(10)),
            lock => return Ok(lock),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_killed_writers_file_is_removed_and_a_living_ones_is_not() {
        let root = tempfile::tempdir().unwrap();
        let [mut killed, living] = [(); 2].map(|()| temporary_in(root.path()).unwrap());
        killed.write_all(b"half").unwrap();
        let (file, left) = killed.keep().unwrap();
        file.unlock().unwrap();
        replace(&root.path().join("file"), b"whole").unwrap();
        assert!(!left.exists() && living.path().exists());
    }

    #[test]
    fn replacing_keeps_a_link_and_the_mode_and_respects_read_only() {
        let root = tempfile::tempdir().unwrap();
        let link = root.path().join("link");
        let real = root.path().join("dotfiles/real");
        symlink("dotfiles/real", &link).unwrap();
        replace(&link, b"one").unwrap();
        assert_eq!(fs::metadata(&real).unwrap().mode() & 0o777, 0o600);

        fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
        replace(&link, b"two").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::metadata(&real).unwrap().mode() & 0o777, 0o640);

        fs::set_permissions(&real, PermissionsExt::from_mode(0o400)).unwrap();
        assert!(format!("{:#}", replace(&link, b"three").unwrap_err()).contains("read-only"));
        assert_eq!(fs::read(&real).unwrap(), b"two");
    }
}

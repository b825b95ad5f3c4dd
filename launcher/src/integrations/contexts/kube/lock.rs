//! kubectl's lock on a kubeconfig: whoever creates `FILE.lock` has it, until they remove that.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::model::error::{ErrorCode, Failure};
use crate::platform::files;

/// kubectl's lock files are empty. Ours contain this text and stay locked, so that one left by a
/// killed Slipway can be recognized.
const OURS: &[u8] = b"slipway\n";
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct KubeconfigLock {
    path: PathBuf,
    _held: File,
}

impl KubeconfigLock {
    /// Removes the lock of a Slipway that was killed, which would keep kubectl from writing.
    pub fn break_if_abandoned(kubeconfig: &Path) {
        remove_if_abandoned(&kubeconfig.with_added_extension("lock"));
    }

    pub fn take(kubeconfig: &Path) -> Result<Self> {
        let path = kubeconfig.with_added_extension("lock");
        let directory = path.parent().context("the kubeconfig has no directory")?;
        let cannot = || format!("cannot lock {}", kubeconfig.display());
        files::create_private_directory(directory)?;
        let mut candidate = files::temporary_in(directory).with_context(cannot)?;
        candidate.write_all(OURS).with_context(cannot)?;
        let start = Instant::now();
        loop {
            candidate = match candidate.persist_noclobber(&path) {
                Ok(held) => return Ok(Self { path, _held: held }),
                Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => failure.file,
                Err(failure) => return Err(failure.error).with_context(cannot),
            };
            remove_if_abandoned(&path);
            ensure!(
                start.elapsed() < TIMEOUT,
                Failure::new(
                    ErrorCode::InUse,
                    format!("{} is locked", kubeconfig.display()),
                    format!("if no kubectl or kind is running, remove {}", path.display())
                )
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

fn remove_if_abandoned(path: &Path) {
    use std::os::unix::fs::MetadataExt;
    let Ok(file) = File::open(path) else { return };
    let is_still_there = || Some(file.metadata().ok()?.ino() == fs::metadata(path).ok()?.ino());
    if file.try_lock().is_ok()
        && is_still_there() == Some(true)
        && fs::read(path).is_ok_and(|text| text == OURS)
    {
        let _ = fs::remove_file(path);
    }
}

impl Drop for KubeconfigLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_slipways_lock_is_taken_over_and_kubectls_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let (config, lock) =
            (directory.path().join("config"), directory.path().join("config.lock"));
        fs::write(&lock, OURS).unwrap();
        let held = KubeconfigLock::take(&config).unwrap();
        remove_if_abandoned(&lock);
        assert!(lock.exists());
        drop(held);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

        fs::write(&lock, "").unwrap();
        remove_if_abandoned(&lock);
        assert!(lock.exists());
    }
}

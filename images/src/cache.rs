use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::debian::Lock;
use crate::{Mirrors, Progress, this_command};

/// Downloads and built images, shared between profiles and between processes.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
    pub(crate) mirrors: Mirrors,
    pub(crate) authorities: Vec<Vec<u8>>,
    packages: Option<Lock>,
    /// A shared lock for each entry that this value or a clone has handed out.
    held: Arc<Mutex<BTreeMap<String, File>>>,
}

impl Cache {
    pub fn new(root: impl Into<PathBuf>, mirrors: Mirrors) -> Self {
        Self {
            root: root.into(),
            mirrors,
            authorities: Vec::new(),
            packages: None,
            held: Arc::default(),
        }
    }

    /// Makes downloads trust these CA certificates (DER) as well as the host's.
    pub fn trusting(self, authorities: Vec<Vec<u8>>) -> Self {
        Self { authorities, ..self }
    }

    /// Builds images from these packages instead of the built-in ones.
    pub fn with_packages(self, packages: Lock) -> Self {
        Self { packages: Some(packages), ..self }
    }

    pub(crate) fn packages(&self) -> Result<Lock> {
        self.packages.clone().map_or_else(Lock::built_in, Ok)
    }

    pub(crate) fn directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(path)
    }

    /// Waits until no other process works on `name`. The lock ends with the returned file.
    pub(crate) fn lock(&self, name: &str, progress: &dyn Progress) -> Result<File> {
        let path = self.directory("locks")?.join(name);
        let file = File::options().create(true).append(true).open(&path);
        let mut file = file.with_context(|| format!("cannot create {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(&path).ok().filter(|text| !text.is_empty());
                let holder = holder.as_deref().unwrap_or("another Slipway");
                progress.step(&format!("Waiting for {holder}, which is preparing {name}"));
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
        // The holder's name is only informative, and `prune` must get its lock on a full disk.
        let _ = file.set_len(0).and_then(|()| file.write_all(this_command().as_bytes()));
        Ok(file)
    }

    fn open_use_lock(&self, name: &str) -> Result<File> {
        let path = self.directory("locks")?.join(format!("{name}.use"));
        let file = File::options().read(true).create(true).append(true).open(&path);
        file.with_context(|| format!("cannot create {}", path.display()))
    }

    /// Protects `name` from pruning while this value or a clone lives. A read-only cache needs no
    /// lock.
    pub(crate) fn hold(&self, name: &str) {
        if let Ok(file) = self.open_use_lock(name)
            && file.lock_shared().is_ok()
        {
            self.held.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), file);
        }
    }

    /// Whether a command is building or using an entry or the downloads.
    pub fn is_in_use(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = File::open(self.root.join(format!("locks/{name}.use")));
        file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// Where the downloads are kept.
    pub fn downloads(&self) -> PathBuf {
        self.root.join("downloads")
    }

    /// The directories of the finished images.
    pub fn entries(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(self.root.join("images")).into_iter().flatten().flatten();
        all.map(|entry| entry.path()).collect()
    }

    /// Removes the leftovers of interrupted builds, and the images and downloads that are neither
    /// wanted nor in use.
    pub fn prune(&self, is_wanted: impl Fn(&Path) -> bool, progress: &dyn Progress) -> Result<()> {
        let unfinished =
            fs::read_dir(self.directory("staging")?)?.flatten().map(|entry| entry.path());
        let finished = self.entries().into_iter().chain([self.downloads()]);
        for path in unfinished.chain(finished.filter(|path| !is_wanted(path))) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let use_lock = self.open_use_lock(&name)?;
            if matches!(use_lock.try_lock(), Err(TryLockError::WouldBlock)) {
                continue;
            }
            let _lock = self.lock(&name, progress)?;
            let doomed = self.directory("staging")?.join(&*name);
            // The directory is moved first, so that a half-deleted image never looks complete.
            if fs::rename(&path, &doomed).is_ok() {
                fs::remove_dir_all(&doomed)
                    .with_context(|| format!("cannot remove {}", doomed.display()))?;
            }
        }
        Ok(())
    }

    /// Returns the directory of the image `name`, calling `build` to fill it if it is missing.
    /// The directory appears whole or not at all.
    pub fn entry(
        &self,
        name: &str,
        progress: &dyn Progress,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.hold(name);
        let finished = self.directory("images")?.join(name);
        if finished.is_dir() {
            return Ok(finished);
        }
        let _lock = self.lock(name, progress)?;
        if finished.is_dir() {
            return Ok(finished);
        }
        let staging = self.directory("staging")?.join(name);
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        fs::create_dir(&staging)?;
        if let Err(error) = build(&staging) {
            // This frees space on a full disk. The build's error is the one to report.
            let _ = fs::remove_dir_all(&staging);
            return Err(error);
        }
        for entry in fs::read_dir(&staging)? {
            File::open(entry?.path())?.sync_all()?;
        }
        fs::rename(&staging, &finished)?;
        Ok(finished)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Silent;

    #[test]
    fn a_failed_build_leaves_nothing_and_a_finished_one_is_reused() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path(), Mirrors::default());
        let failed = cache.entry("x", &Silent, |dir| {
            fs::write(dir.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(failed.is_err());

        let built = cache.entry("x", &Silent, |dir| Ok(fs::write(dir.join("whole"), "")?)).unwrap();
        assert!(built.join("whole").exists() && !built.join("half").exists());
        assert_eq!(cache.entry("x", &Silent, |_| panic!("built twice")).unwrap(), built);

        cache.entry("y", &Silent, |_| Ok(())).unwrap();
        fs::create_dir(root.path().join("staging/z")).unwrap();
        let pruner = Cache::new(root.path(), Mirrors::default());
        pruner.prune(|_| false, &Silent).unwrap();
        assert!(pruner.entries().len() == 2 && pruner.is_in_use(&built));

        drop(cache);
        let cache = pruner;
        // Another test's child process has the locks too, between its fork and its exec.
        while cache.is_in_use(&root.path().join("images/y")) {
            std::thread::yield_now();
        }
        cache.prune(|path| path.ends_with("x"), &Silent).unwrap();
        assert_eq!(cache.entries(), [built]);
        assert_eq!(fs::read_dir(root.path().join("staging")).unwrap().count(), 0);
    }
}

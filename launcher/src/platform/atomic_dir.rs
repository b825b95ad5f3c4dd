//! A directory that is replaced atomically. Its path is a symbolic link, which is renamed into
//! place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::files;

/// The directory's name must have no dot. Only one process at a time may change the directory.
pub struct AtomicDir(pub PathBuf, pub Durability);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// A change survives a power loss.
    Synced,
    /// A change is not synced. This suits data that is not read after the host restarts.
    Cached,
}

impl AtomicDir {
    pub fn is_filled(&self) -> bool {
        self.0.is_dir()
    }

    fn parent(&self) -> PathBuf {
        self.0.with_file_name("")
    }

    fn prefix(&self) -> String {
        format!(".{}.", self.0.file_name().unwrap_or_default().display())
    }

    /// Removes leftovers in `parent`. It must hold only atomic directories, and none may be
    /// changing.
    pub fn sweep_all_in(parent: &Path) {
        let entries: Vec<_> = fs::read_dir(parent).into_iter().flatten().flatten().collect();
        let kept: Vec<_> = entries.iter().flat_map(|entry| fs::read_link(entry.path())).collect();
        for name in entries.iter().map(fs::DirEntry::file_name) {
            if name.as_encoded_bytes().starts_with(b".")
                && !kept.iter().any(|target| target.ends_with(&name))
            {
                let _ = fs::remove_dir_all(parent.join(name));
            }
        }
    }

    fn sync(&self, path: impl AsRef<Path>) -> io::Result<()> {
        match self.1 {
            Durability::Synced => File::open(path)?.sync_all(),
            Durability::Cached => Ok(()),
        }
    }

    /// Removes earlier contents, and what an interruption has left.
    pub fn sweep(&self) {
        let current = fs::read_link(&self.0).ok().map(PathBuf::into_os_string);
        for entry in fs::read_dir(self.parent()).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.to_string_lossy().starts_with(&self.prefix()) && Some(name) != current {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    /// Creates an empty staging directory, which is removed on drop unless it is committed.
    pub fn stage(&self) -> Result<TempDir> {
        files::create_private_directory(&self.parent())?;
        self.sweep();
        (tempfile::Builder::new().prefix(&self.prefix()).tempdir_in(self.parent()))
            .with_context(|| format!("cannot write {}", self.0.display()))
    }

    pub fn commit(&self, staged: TempDir) -> Result<()> {
        let commit = || -> io::Result<()> {
            for entry in fs::read_dir(&staged)? {
                self.sync(entry?.path())?;
            }
            self.sync(&staged)?;
            let link = staged.path().join(".link");
            symlink(Path::new(staged.path().file_name().unwrap_or_default()), &link)?;
            fs::rename(link, &self.0)?;
            let _ = staged.keep();
            self.sync(self.parent())
        };
        commit().with_context(|| format!("cannot write {}", self.0.display()))?;
        self.sweep();
        Ok(())
    }

    pub fn clear(&self) -> Result<()> {
        match fs::remove_file(&self.0).and_then(|()| self.sync(self.parent())) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(error).with_context(|| format!("cannot remove {}", self.0.display()));
            }
            _ => self.sweep(),
        }
        Ok(())
    }

    /// Moves the contents to `target`, and clears this directory.
    pub fn take(&self, target: &Path) -> Result<()> {
        let _ = fs::remove_dir_all(target);
        fs::rename(self.0.canonicalize()?, target)
            .with_context(|| format!("cannot move {}", self.0.display()))?;
        self.clear()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_change_leaves_the_last_contents_and_no_litter_stays() {
        let root = tempfile::tempdir().unwrap();
        let [target, neighbour] =
            ["a", "a-b"].map(|name| AtomicDir(root.path().join(name), Durability::Synced));
        let stage = |target: &AtomicDir, text: &str| {
            target
                .stage()
                .inspect(|staged| fs::write(staged.path().join("file"), text).unwrap())
                .unwrap()
        };
        let read = || fs::read_to_string(target.0.join("file")).unwrap();
        let count = || fs::read_dir(&root).unwrap().count();
        neighbour.commit(stage(&neighbour, "other")).unwrap();
        target.commit(stage(&target, "one")).unwrap();
        let _killed = stage(&target, "half").keep();
        assert_eq!(read(), "one");
        target.commit(stage(&target, "two")).unwrap();
        assert_eq!((read().as_str(), count()), ("two", 4));

        let _killed = stage(&neighbour, "half").keep();
        AtomicDir::sweep_all_in(root.path());
        assert_eq!((read().as_str(), count()), ("two", 4));

        target.take(&root.path().join("taken")).unwrap();
        assert!(!target.is_filled() && neighbour.is_filled() && count() == 3);
    }
}

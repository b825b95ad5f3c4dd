//! The host's files of one output as they were when the run began. They distinguish the user's
//! edits from the run's.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{below, is_protected};

/// A stamp omits the ctime, which changes when another hard link of the file is replaced.
#[derive(Clone, Copy, PartialEq)]
enum Stamp {
    Directory,
    Other { inode: u64, bytes: u64, mode: u32, modified: (i64, i64) },
}

impl Stamp {
    /// Follows no symbolic link. `None` if there is nothing at `path`.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        match path.symlink_metadata() {
            Ok(file) if file.is_dir() => Ok(Some(Self::Directory)),
            Ok(file) => Ok(Some(Self::Other {
                inode: file.ino(),
                bytes: file.len(),
                mode: file.mode(),
                modified: (file.mtime(), file.mtime_nsec()),
            })),
            Err(error) if is_absence(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// A path that both the user and the run have changed. The user's version stays in place.
#[derive(Debug, PartialEq)]
pub struct Conflict {
    pub path: PathBuf,
    /// Where the run's version is, unless the run has deleted the path.
    pub runs_version: Option<PathBuf>,
}

pub struct Baseline {
    /// The output's path on the host.
    pub root: PathBuf,
    /// Keyed by the path relative to the root. Only these paths can be deleted or replaced.
    stamps: BTreeMap<PathBuf, Stamp>,
}

impl Baseline {
    /// Leaves out what is protected, and the links that lead to it.
    pub fn take(root: PathBuf, protected: &[PathBuf]) -> io::Result<Self> {
        let mut stamps = BTreeMap::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(relative) = pending.pop() {
            let path = below(&root, &relative);
            let Some(stamp) = Stamp::of(&path)? else { continue };
            let is_on_the_way = stamp != Stamp::Directory
                && protected.iter().any(|guarded| guarded.starts_with(&path));
            if is_on_the_way || is_protected(&path, protected) {
                continue;
            }
            if stamp == Stamp::Directory {
                // The guest cannot see into a directory that the user cannot read either.
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| relative.join(entry.file_name())));
            }
            stamps.insert(relative, stamp);
        }
        Ok(Self { root, stamps })
    }

    pub fn has_root(&self) -> bool {
        self.stamps.contains_key(Path::new(""))
    }

    /// Whether the file was written after `time`, in seconds since 1970.
    pub fn is_newer(&self, relative: &Path, time: f64) -> bool {
        let Some(Stamp::Other { modified, .. }) = self.stamps.get(relative) else { return false };
        modified.0 as f64 + modified.1 as f64 / 1e9 > time
    }

    /// Deletes the selected paths. A directory stays while it holds anything else.
    pub fn delete(&self, is_deleted: impl Fn(&Path) -> bool) -> io::Result<Vec<Conflict>> {
        let mut conflicts = Vec::new();
        // In reverse, a directory comes after its contents.
        for (relative, before) in self.stamps.iter().rev() {
            let is_link = |directory: &Path| below(&self.root, directory).is_symlink();
            if !is_deleted(relative) || relative.ancestors().skip(1).any(is_link) {
                continue;
            }
            let path = below(&self.root, relative);
            match Stamp::of(&path)? {
                None => {}
                Some(now) if now != *before => {
                    conflicts.push(Conflict { path, runs_version: None })
                }
                Some(Stamp::Directory) => _ = remove_if_empty(&path)?,
                Some(Stamp::Other { .. }) => fs::remove_file(&path)?,
            }
        }
        Ok(conflicts)
    }

    /// Moves the tree `written` over the root. It enters only real directories, and so follows no
    /// symbolic link.
    pub fn write(&self, written: &Path) -> io::Result<Vec<Conflict>> {
        let mut conflicts = Vec::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(relative) = pending.pop() {
            let (source, target) = (below(written, &relative), below(&self.root, &relative));
            let Some(new) = Stamp::of(&source)? else { continue };
            let before = self.stamps.get(&relative).copied();
            let mut now = Stamp::of(&target)?;
            if new == Stamp::Directory && before == Some(Stamp::Directory) && now.is_none() {
                // The user deleted the directory. Each file that the run wrote there is checked
                // separately.
                fs::create_dir(&target)?;
                now = before;
            }
            if new == Stamp::Directory && now == Some(Stamp::Directory) {
                for entry in fs::read_dir(&source)? {
                    pending.push(relative.join(entry?.file_name()));
                }
                continue;
            }
            let has_room = match now {
                _ if now != before => false,
                Some(Stamp::Directory) => remove_if_empty(&target)?,
                Some(_) if new == Stamp::Directory => fs::remove_file(&target).map(|()| true)?,
                _ => true,
            };
            if has_room {
                fs::rename(&source, &target)?;
            } else if !are_equal(&source, &target).unwrap_or(false) {
                let beside = free_name_beside(&target)?;
                fs::rename(&source, &beside)?;
                conflicts.push(Conflict { path: target, runs_version: Some(beside) });
            }
        }
        Ok(conflicts)
    }
}

fn remove_if_empty(directory: &Path) -> io::Result<bool> {
    match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// Whether both are symbolic links with the same target, or files with the same contents.
fn are_equal(first: &Path, second: &Path) -> io::Result<bool> {
    let both = [first.symlink_metadata()?, second.symlink_metadata()?];
    if !both.iter().all(Metadata::is_file) {
        return Ok(fs::read_link(first)? == fs::read_link(second)?);
    }
    let mut first = BufReader::new(File::open(first)?);
    let mut second = BufReader::new(File::open(second)?);
    loop {
        let (left, right) = (first.fill_buf()?, second.fill_buf()?);
        let count = left.len().min(right.len());
        if count == 0 || left[..count] != right[..count] {
            return Ok(left.is_empty() && right.is_empty());
        }
        first.consume(count);
        second.consume(count);
    }
}

/// `NAME.sandbox-1`, or the next number that is free.
fn free_name_beside(path: &Path) -> io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let candidate = path.with_added_extension(format!("sandbox-{number}"));
        if Stamp::of(&candidate)?.is_none() {
            return Ok(candidate);
        }
        number += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn fill(root: &Path, names: &[&str], contents: &str) {
        for name in names {
            let path = root.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
    }

    #[test]
    fn an_edit_of_the_user_is_kept_beside_the_version_of_the_run() {
        let home = tempfile::tempdir().unwrap();
        let [root, written] = ["out", "written"].map(|name| home.path().join(name));
        fill(&root, &["both", "alike", "runs", "users", "was-file", "was-directory/file"], "old");
        let baseline = Baseline::take(root.clone(), &[]).unwrap();
        fill(&root, &["both", "users"], "the user's");
        fill(&root, &["alike"], "the run's");
        let of_run = ["alike", "runs", "new/file", "was-file/file", "was-directory"];
        fill(&written, &of_run, "the run's");
        fill(&written, &["both"], "the run's");

        assert!(baseline.delete(|path| path == "was-directory/file").unwrap().is_empty());
        let runs_version = Some(root.join("both.sandbox-1"));
        let conflicts = baseline.write(&written).unwrap();
        assert_eq!(conflicts, [Conflict { path: root.join("both"), runs_version }]);
        let read = |name: &str| fs::read_to_string(root.join(name)).unwrap();
        assert_eq!(["both", "users"].map(read), ["the user's"; 2]);
        assert_eq!(of_run.map(read), ["the run's"; 5]);
        assert_eq!(read("both.sandbox-1"), "the run's");
    }

    #[test]
    fn a_deletion_spares_what_is_edited_new_protected_or_behind_a_link() {
        let home = tempfile::tempdir().unwrap();
        let [root, outside] = ["out", "outside"].map(|name| home.path().join(name));
        fill(&root, &["old/file", "edited", "lib/.git/config", "closed/key", "moved/file"], "old");
        fill(&outside, &["key"], "old");
        symlink(&outside, root.join("link")).unwrap();
        let baseline = Baseline::take(root.clone(), &[root.join("closed")]).unwrap();
        fill(&root, &["edited", "added"], "the user's");
        fs::rename(root.join("moved"), outside.join("moved")).unwrap();
        symlink(outside.join("moved"), root.join("moved")).unwrap();

        let conflicts = baseline.delete(|_| true).unwrap();
        let paths: Vec<_> = conflicts.into_iter().map(|conflict| conflict.path).collect();
        assert_eq!(paths, ["moved", "edited"].map(|name| root.join(name)));
        assert!(!root.join("old").exists() && !root.join("link").is_symlink());
        for name in ["edited", "added", "lib/.git/config", "closed/key", "moved/file"] {
            assert!(root.join(name).exists(), "{name}");
        }
        assert!(outside.join("key").exists());
    }
}

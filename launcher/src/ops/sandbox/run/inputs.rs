//! The host's files that `provision` has used. A prepared snapshot is out of date once one of them
//! changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use slipway_images::{sha256_of_bytes, sha256_of_reader};
use slipway_share::{Use, UseLog};

use crate::model::text;
use crate::platform::files;
use crate::store::snapshot::Snapshot;

const FILE: &str = "inputs.json";
/// A file that has changed more recently could change again and keep its time stamp.
const COARSEST_TIME_STAMP: Duration = Duration::from_secs(2);

/// The inode, the size and the time of the last change.
type Stamp = (u64, u64, i64, i64);

#[derive(Serialize, Deserialize)]
struct Input {
    path: OsString,
    /// Whether the guest read the contents. If not, only the path's existence and type count.
    is_read: bool,
    /// Absent if it is not known what the guest saw.
    fingerprint: Option<String>,
    /// While this stays the same, the contents need not be hashed again.
    stamp: Option<Stamp>,
}

/// The list needs no format version: it is stored in the snapshot, whose key changes with Slipway.
#[derive(Default, Serialize, Deserialize)]
pub struct Inputs(Vec<Input>);

/// What the guest has done with one path.
#[derive(Default)]
struct Uses {
    /// The guest read contents that it had not written itself.
    is_read: bool,
    /// The guest created or removed the path, so nothing there is the host's any more.
    is_replaced: bool,
    /// The guest wrote to the path, or replaced a directory above it.
    is_changed: bool,
    is_incomplete: bool,
}

fn stamp(metadata: &Metadata) -> Stamp {
    (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())
}

fn has_changed_since(metadata: &Metadata, time: SystemTime) -> bool {
    let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    UNIX_EPOCH + changed >= time
}

/// The fingerprint excludes time stamps, so a fresh checkout of the same files matches.
fn fingerprint(path: &Path, is_read: bool) -> String {
    let describe = || -> io::Result<String> {
        let metadata = path.symlink_metadata()?;
        Ok(match (metadata.file_type(), is_read) {
            (kind, _) if kind.is_symlink() => format!("link {:?}", fs::read_link(path)?),
            (kind, true) if kind.is_file() => {
                // A guest may have replaced the file with a symbolic link or a FIFO.
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                let file = File::options().read(true).custom_flags(flags).open(path)?;
                format!("file {:o} {}", metadata.mode() & 0o100, sha256_of_reader(file)?)
            }
            (kind, true) if kind.is_dir() => {
                let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name()));
                let mut names = names.collect::<io::Result<Vec<_>>>()?;
                names.sort();
                format!("directory {}", sha256_of_bytes(format!("{names:?}").as_bytes()))
            }
            _ => format!("type {:o}", metadata.mode() >> 12),
        })
    };
    describe().unwrap_or_else(|error| error.kind().to_string())
}

impl Input {
    fn new(path: PathBuf, uses: &Uses, began: SystemTime) -> Self {
        let fingerprint = fingerprint(&path, uses.is_read);
        let metadata = path.symlink_metadata().ok();
        // A new hard link or mode changes only the ctime.
        let is_edited = |metadata: &Metadata| {
            let is_written = metadata.modified().is_ok_and(|modified| modified >= began);
            metadata.is_file() && is_written && has_changed_since(metadata, began)
        };
        // The user may have saved the file after the guest had read it.
        let is_unsure = uses.is_read && !uses.is_changed && metadata.as_ref().is_none_or(is_edited);
        let settled = SystemTime::now() - COARSEST_TIME_STAMP;
        let metadata = metadata.filter(|metadata| !has_changed_since(metadata, settled));
        Self {
            path: path.into(),
            is_read: uses.is_read,
            fingerprint: (!is_unsure && !uses.is_incomplete).then_some(fingerprint),
            stamp: metadata.as_ref().map(stamp),
        }
    }

    fn has_changed(&self) -> bool {
        let path = Path::new(&self.path);
        let Some(known) = &self.fingerprint else { return true };
        let is_untouched =
            path.symlink_metadata().is_ok_and(|metadata| Some(stamp(&metadata)) == self.stamp);
        !is_untouched && fingerprint(path, self.is_read) != *known
    }
}

impl Inputs {
    /// Adds what the file server has logged of the share at `root`, for a run that `began` then.
    pub fn add(&mut self, root: &Path, log: &Path, began: SystemTime) -> Result<()> {
        let entries =
            UseLog::read(log).with_context(|| format!("cannot read {}", log.display()))?;
        let mut by_path: BTreeMap<PathBuf, Uses> = BTreeMap::new();
        for (kind, path) in entries {
            let is_made = |path: &Path| by_path.get(path).is_some_and(|uses| uses.is_replaced);
            let is_guests = path.ancestors().any(is_made);
            let uses = by_path.entry(path).or_default();
            match kind {
                Use::LookedUp => {}
                Use::Read => uses.is_read |= !is_guests,
                Use::Edited => uses.is_changed = true,
                Use::Changed => uses.is_replaced = true,
                Use::Overflow => uses.is_incomplete = true,
            }
        }
        let replaced: BTreeSet<PathBuf> = by_path
            .iter()
            .filter(|(_, uses)| uses.is_replaced)
            .map(|(path, _)| path.clone())
            .collect();
        let input = |(path, mut uses): (PathBuf, Uses)| {
            uses.is_changed |= path.ancestors().any(|above| replaced.contains(above));
            Input::new(root.iter().chain(&path).collect(), &uses, began)
        };
        self.0.extend(by_path.into_iter().map(input));
        Ok(())
    }

    pub fn write(&self, snapshot: &Snapshot) -> Result<()> {
        files::replace(&snapshot.directory().join(FILE), &serde_json::to_vec(self)?)
    }

    /// `None` if the run that prepared the snapshot was interrupted before it wrote them.
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        serde_json::from_slice(&fs::read(snapshot.directory().join(FILE)).ok()?).ok()
    }

    /// A sentence that says what has changed, if anything has.
    pub fn changes(&self) -> Option<String> {
        let mut changed = self.0.iter().filter(|input| input.has_changed());
        let first = text::printable(&changed.next()?.path.to_string_lossy());
        Some(match changed.count() {
            0 => format!("{first}, which `provision` uses, has changed."),
            others => format!(
                "{first} and {others} more of the paths that `provision` uses have changed."
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns what `changes` says after the shell has run `edit` in the share.
    fn changes_after(edit: &str, began: SystemTime) -> Option<String> {
        let scratch = tempfile::tempdir().unwrap();
        let (root, log_file) = (scratch.path().join("share"), scratch.path().join("log"));
        let shell = |script: &str| {
            let mut command = std::process::Command::new("sh");
            assert!(command.args(["-ec", script]).current_dir(&root).status().unwrap().success());
        };
        fs::create_dir(&root).unwrap();
        shell("mkdir listed; echo 1 | tee read seen made touched >unused");
        let mut log = UseLog::open(&log_file).unwrap();
        for (kind, path) in [
            (Use::Read, "read"),
            (Use::Read, "listed"),
            (Use::LookedUp, "seen"),
            (Use::LookedUp, "absent"),
            (Use::Changed, "made"),
            (Use::Read, "made"),
            (Use::Edited, "touched"),
            (Use::Read, "touched"),
            (Use::Read, "moved/file"),
            (Use::Changed, "moved"),
        ] {
            log.add(kind, path.into()).unwrap();
        }
        let mut inputs = Inputs::default();
        inputs.add(&root, &log_file, began).unwrap();
        shell(edit);
        inputs.changes().map(|said| said.replace(&format!("{}/", root.display()), ""))
    }

    #[test]
    fn only_a_change_of_what_the_guest_has_used_counts() {
        let later = SystemTime::now() + Duration::from_secs(3600);
        for edit in
            ["touch read new", "cp read copy; mv copy read", "echo 2 | tee seen made >unused"]
        {
            assert_eq!(changes_after(edit, later), None, "{edit}");
        }
        for (edit, path) in [
            ("echo 2 >read", "read"),
            ("chmod +x read", "read"),
            ("rm read; mkfifo read", "read"),
            ("touch listed/new", "listed"),
            ("rm seen", "seen"),
            ("touch absent", "absent"),
            ("rm made", "made"),
            ("echo 2 >touched", "touched"),
        ] {
            let expected = format!("{path}, which `provision` uses, has changed.");
            assert_eq!(changes_after(edit, later), Some(expected));
        }
        assert!(changes_after("rm read seen", later).unwrap().starts_with("read and 1 more"));
    }

    #[test]
    fn a_file_that_was_saved_during_the_run_counts_as_changed() {
        assert!(changes_after(":", UNIX_EPOCH).unwrap().starts_with("read,"));
    }
}

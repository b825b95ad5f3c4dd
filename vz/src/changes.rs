//! Watches a share for edits on the host, which Apple's file server does not pass on.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use notify::{Event, RecursiveMode, Watcher};
use slipway_guest::replay::{Change, Kind};

/// A file is reported once its writer has paused for `QUIET`, or after `LONGEST_WAIT` if the writes
/// continue.
const QUIET: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 10_000;
const MAX_REMEMBERED: usize = 100_000;

/// The guest answers a report by touching the file, which must not be reported in turn.
#[derive(Default)]
struct Stamps(HashMap<PathBuf, (u64, u64, i64, i64)>);

impl Stamps {
    fn has_changed(&mut self, path: &Path) -> bool {
        if self.0.len() == MAX_REMEMBERED {
            self.0.clear();
        }
        let Ok(file) = path.symlink_metadata() else {
            self.0.remove(path);
            return false;
        };
        let stamp = (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        self.0.insert(path.into(), stamp) != Some(stamp)
    }

    /// A name that has come or gone shows as a change of its directory.
    fn changes(&mut self, root: &Path, paths: &BTreeSet<PathBuf>) -> Vec<Change> {
        let affected = paths.iter().flat_map(|path| path.ancestors().take(2));
        let change = |path: &Path| {
            let below = path.strip_prefix(root).ok().filter(|_| self.has_changed(path))?;
            Some(Change { kind: Kind::Written, path: below.into(), ..Change::lost() })
        };
        affected.filter_map(change).collect()
    }
}

/// Reports changes until `guest` disconnects.
pub fn report(root: &Path, mut guest: impl Write) -> Result<()> {
    // `~/Library` is ignored, because other programs write there constantly.
    let ignored = (std::env::home_dir().as_deref() == Some(root)).then(|| root.join("Library"));
    let (sender, paths) = mpsc::sync_channel(MAX_WAITING);
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        for path in event.into_iter().flat_map(|event| event.paths) {
            if !ignored.as_ref().is_some_and(|ignored| path.starts_with(ignored)) {
                let _ = sender.try_send(path);
            }
        }
    })?;
    watcher.watch(root, RecursiveMode::Recursive)?;
    let mut stamps = Stamps::default();
    loop {
        let mut batch = BTreeSet::from([paths.recv()?]);
        let start = Instant::now();
        while start.elapsed() < LONGEST_WAIT
            && let Ok(path) = paths.recv_timeout(QUIET)
        {
            batch.insert(path);
        }
        let mut bytes = Vec::new();
        stamps.changes(root, &batch).iter().for_each(|change| change.encode(&mut bytes));
        guest.write_all(&bytes)?;
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn an_edit_is_reported_once_and_a_removal_as_its_directory() {
        let root = tempfile::tempdir().unwrap();
        let mut stamps = Stamps::default();
        let directory = root.path().join("src");
        let file = root.path().join("src/page");
        let mut reported = || -> Vec<PathBuf> {
            let changes = stamps.changes(root.path(), &[file.clone()].into());
            changes.into_iter().map(|change| change.path).collect()
        };
        fs::create_dir(&directory).and_then(|()| fs::write(&file, "one")).unwrap();
        // Backdate the directory, or the removal could fall in the same clock tick.
        File::open(&directory).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(reported(), ["src/page", "src"].map(Path::new));

        File::open(&file)
            .unwrap()
            .set_modified(file.metadata().unwrap().modified().unwrap())
            .unwrap();
        assert!(reported().is_empty());
        fs::write(&file, "longer").unwrap();
        assert_eq!(reported(), [Path::new("src/page")]);
        fs::remove_file(&file).unwrap();
        assert_eq!(reported(), [Path::new("src")]);
    }
}

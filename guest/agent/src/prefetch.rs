//! Lists directories of a share ahead of a program that looks up their files one by one. One
//! listing request returns the attributes of about 25 files.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{self, Dir, FileType, Mode, OFlags};
use slipway_guest::replay::Intent;

use crate::share_access::{hold, with_intent};

const MAX_WAITING: usize = 64;
/// This limits the work that is wasted on one wrong guess.
const MAX_ENTRIES_AT_ONCE: usize = 1024;
/// A pause of this length ends a program's walk.
const WALK_PAUSE: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 1 << 16;

/// The paths sent are relative to `root`. The thread ends when the sender is dropped.
pub fn start(root: PathBuf) -> SyncSender<PathBuf> {
    let (sender, wanted) = mpsc::sync_channel::<PathBuf>(MAX_WAITING);
    // Without the thread, programs are only slower.
    let _ = thread::Builder::new().spawn(move || {
        run_first();
        let mut walk = Walk::new(&root);
        for path in wanted {
            if walk.last_use.elapsed() > WALK_PAUSE || walk.listed.len() > MAX_REMEMBERED {
                walk = Walk::new(&root);
            }
            walk.run_ahead_of(&path);
        }
    });
    sender
}

/// git looks files up from twenty threads, which would otherwise get ahead of this one. It spends
/// most of its time waiting for the host, so it starves nobody.
fn run_first() {
    // SAFETY: all zeros is a valid value, and the call only reads it. musl has no working wrapper.
    unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = 1;
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &raw const parameters);
    }
}

struct Walk<'a> {
    root: &'a Path,
    /// Each directory that has been listed, with its subdirectories in order.
    listed: HashMap<PathBuf, Vec<PathBuf>>,
    previous: PathBuf,
    budget: usize,
    last_use: Instant,
}

impl<'a> Walk<'a> {
    fn new(root: &'a Path) -> Self {
        Self {
            root,
            listed: HashMap::new(),
            previous: PathBuf::new(),
            budget: 0,
            last_use: Instant::now(),
        }
    }

    fn run_ahead_of(&mut self, path: &Path) {
        let previous = std::mem::replace(&mut self.previous, path.into());
        if !self.listed.contains_key(path) {
            self.budget = MAX_ENTRIES_AT_ONCE;
            self.list(path);
            // A program that has gone through two related directories is probably walking a tree.
            // The directories at the top of a home are unrelated, and macOS guards some of them.
            let related = path.ancestors().take(3).filter(|above| *above != "").last();
            if let Some(parent) = path.parent().filter(|parent| *parent != "")
                && related.is_some_and(|related| previous.starts_with(related))
            {
                self.list_following(path, parent);
            }
        }
        self.last_use = Instant::now();
    }

    /// Lists the siblings that follow `path`, each with its subdirectories, in the order of git's
    /// index.
    fn list_following(&mut self, path: &Path, parent: &Path) {
        let mut pending = self.list(parent);
        pending.retain(|sibling| sibling.as_path() > path);
        pending.reverse();
        while self.budget > 0
            && let Some(directory) = pending.pop()
        {
            pending.extend(self.list(&directory).into_iter().rev());
        }
    }

    /// Returns the subdirectories in order.
    fn list(&mut self, path: &Path) -> Vec<PathBuf> {
        if let Some(directories) = self.listed.get(path) {
            return directories.clone();
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open =
            |held| with_intent(Intent::Touch, || fs::openat(held, c".", flags, Mode::empty()).ok());
        let entries =
            hold(self.root, path).ok().and_then(open).and_then(|opened| Dir::new(opened).ok());
        let mut directories = Vec::new();
        for entry in entries.into_iter().flatten().map_while(Result::ok).take(MAX_ENTRIES_AT_ONCE) {
            self.budget = self.budget.saturating_sub(1);
            let name = entry.file_name().to_bytes();
            // git tracks nothing in the last two, and they are large.
            let is_skipped = matches!(name, b"." | b".." | b".git" | b"node_modules");
            if entry.file_type() == FileType::Directory && !is_skipped {
                directories.push(path.join(OsStr::from_bytes(name)));
            }
        }
        directories.sort_unstable();
        self.listed.insert(path.into(), directories.clone());
        directories
    }
}

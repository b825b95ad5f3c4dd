//! Lists directories of a share ahead of a program that looks up their files one by one. One
//! listing request returns the attributes of about 25 files.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use rustix::fs::{self, Dir, FileType, Mode, OFlags};
use slipway_guest::replay::Intent;

use crate::share_access::{hold, with_intent};

const MAX_WAITING: usize = 16;
/// This limits the work that is wasted on one wrong guess.
const MAX_ENTRIES_AT_ONCE: usize = 2048;

/// The paths sent are relative to `root`. The thread ends when the sender is dropped.
pub fn start(root: PathBuf) -> SyncSender<PathBuf> {
    let (sender, wanted) = mpsc::sync_channel::<PathBuf>(MAX_WAITING);
    // Without the thread, programs are only slower.
    let _ = thread::Builder::new().spawn(move || {
        let mut previous = PathBuf::new();
        for path in wanted {
            let mut budget = MAX_ENTRIES_AT_ONCE;
            list(&root, &path, &mut budget);
            // A program that has gone through two related directories is probably walking a tree.
            // The directories at the top of a home are unrelated, and macOS guards some of them.
            if let Some(parent) = path.parent().filter(|parent| *parent != "")
                && previous
                    .starts_with(parent.parent().filter(|above| *above != "").unwrap_or(parent))
            {
                list_following(&root, &path, parent, &mut budget);
            }
            previous = path;
        }
    });
    sender
}

/// Lists the siblings that follow `path`, each with its subdirectories, in the order of git's index.
fn list_following(root: &Path, path: &Path, parent: &Path, budget: &mut usize) {
    let mut pending: VecDeque<PathBuf> = list(root, parent, budget).into();
    pending.retain(|sibling| sibling.as_path() > path);
    while *budget > 0
        && let Some(directory) = pending.pop_front()
    {
        list(root, &directory, budget)
            .into_iter()
            .rev()
            .for_each(|inner| pending.push_front(inner));
    }
}

/// Reads at most `budget` entries of a directory, and returns its subdirectories in order.
fn list(root: &Path, path: &Path, budget: &mut usize) -> Vec<PathBuf> {
    let Ok(held) = hold(root, path) else { return Vec::new() };
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = with_intent(Intent::Touch, || fs::openat(&held, c".", flags, Mode::empty()));
    let Ok(entries) = opened.and_then(Dir::new) else { return Vec::new() };
    let mut directories = Vec::new();
    for entry in entries.map_while(Result::ok).take(*budget) {
        *budget -= 1;
        let name = entry.file_name().to_bytes();
        // git tracks nothing in these, and they are large.
        if entry.file_type() == FileType::Directory
            && !matches!(name, b"." | b".." | b".git" | b"node_modules")
        {
            directories.push(path.join(OsStr::from_bytes(name)));
        }
    }
    directories.sort_unstable();
    directories
}

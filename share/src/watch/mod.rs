//! Learns of the host's changes to a share.

#[cfg(target_os = "linux")]
mod inotify;
mod late;

use std::ffi::CString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::io::Result;

use crate::Config;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Happened {
    Created,
    Removed,
    /// The two halves of a rename have the same number.
    MovedFrom(u32),
    MovedTo(u32),
    Written,
    Closed,
    Attributes,
}

impl Happened {
    pub fn changes_the_name(self) -> bool {
        !matches!(self, Self::Written | Self::Closed | Self::Attributes)
    }
}

/// What an exact watcher reports.
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "macOS has no exact watcher"))]
pub enum Report {
    /// Without a name, the event is of the watched directory itself.
    Event {
        watch: i32,
        name: Option<CString>,
        happened: Happened,
        is_directory: bool,
    },
    /// The watched directory has been removed.
    Ended(i32),
    Lost,
}

/// What a late watcher reports: something has happened at this path, perhaps several things.
#[derive(Default)]
pub struct Hint {
    /// Relative to the share's root. It is empty if events were lost.
    pub path: PathBuf,
    pub may_have_changed_name: bool,
    pub may_have_been_written: bool,
}

/// An exact watcher has reported a change by the time that its system call returns. A late one
/// only gives hints.
pub trait Watcher: Send + Sync {
    /// Readable while there is something to read.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    fn is_exact(&self) -> bool;

    /// Starts to watch a directory. `None` means that the watcher needs no such calls.
    fn add(&self, _directory: BorrowedFd) -> Option<Result<i32>> {
        None
    }

    fn remove(&self, _watch: i32) {}

    fn has_reports(&self) -> bool {
        false
    }

    fn reports(&self) -> Vec<Report> {
        Vec::new()
    }

    fn hints(&self) -> Vec<Hint> {
        Vec::new()
    }
}

pub fn start(config: &Config) -> io::Result<Arc<dyn Watcher>> {
    #[cfg(target_os = "linux")]
    if !config.is_portable() {
        return Ok(Arc::new(inotify::Inotify::new()));
    }
    Ok(Arc::new(late::Late::start(&config.root)?))
}

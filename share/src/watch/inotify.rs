//! Watches each directory that the guest knows.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use foldhash::HashSet;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};

use super::{Happened, Report, Watcher};

/// A host that never stops changing files must not keep the server from the guest. This is twice
/// what Linux queues by default, so all that came before a request is seen.
const MAX_EVENTS_AT_ONCE: usize = 32_768;
const BUFFER_BYTES: usize = 8192;
/// If a read returns fewer events than always fit in the buffer, it has emptied the queue.
const EVENTS_THAT_FIT: usize = 6;

pub struct Inotify {
    descriptor: Option<OwnedFd>,
    watches: Mutex<HashSet<i32>>,
    max_watches: usize,
}

impl Inotify {
    pub fn new() -> Self {
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let allowed = allowed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8192_usize);
        Self {
            descriptor: inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok(),
            watches: Mutex::default(),
            // Leave half of the watches to the user's other programs, such as an editor.
            max_watches: allowed / 2,
        }
    }

    fn translate(&self, event: &inotify::Event) -> Report {
        let happened = match event.events() - ReadFlags::ISDIR {
            ReadFlags::QUEUE_OVERFLOW => return Report::Lost,
            ReadFlags::IGNORED => {
                self.watches.lock().remove(&event.wd());
                return Report::Ended(event.wd());
            }
            ReadFlags::CREATE => Happened::Created,
            ReadFlags::DELETE => Happened::Removed,
            ReadFlags::MOVED_FROM => Happened::MovedFrom(event.cookie()),
            ReadFlags::MOVED_TO => Happened::MovedTo(event.cookie()),
            ReadFlags::MODIFY => Happened::Written,
            ReadFlags::CLOSE_WRITE => Happened::Closed,
            _ => Happened::Attributes,
        };
        Report::Event {
            watch: event.wd(),
            name: event.file_name().map(CString::from),
            happened,
            is_directory: event.events().contains(ReadFlags::ISDIR),
        }
    }
}

impl Watcher for Inotify {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    fn is_exact(&self) -> bool {
        true
    }

    fn add(&self, directory: BorrowedFd) -> Option<Result<i32>> {
        let mut watches = self.watches.lock();
        let Some(descriptor) = self.descriptor().filter(|_| watches.len() < self.max_watches)
        else {
            return Some(Err(Errno::NOSPC));
        };
        let events =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::EXCL_UNLINK;
        let events = events | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let added = inotify::add_watch(
            descriptor,
            format!("/proc/self/fd/{}", directory.as_raw_fd()),
            events,
        );
        watches.extend(added);
        Some(added)
    }

    fn remove(&self, watch: i32) {
        self.watches.lock().remove(&watch);
        if let Some(descriptor) = self.descriptor() {
            let _ = inotify::remove_watch(descriptor, watch);
        }
    }

    fn has_reports(&self) -> bool {
        self.descriptor().is_some_and(|descriptor| rustix::io::ioctl_fionread(descriptor) != Ok(0))
    }

    fn reports(&self) -> Vec<Report> {
        let mut reports = Vec::new();
        let Some(descriptor) = self.descriptor() else { return reports };
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let mut reader = inotify::Reader::new(descriptor, &mut buffer);
        while let Ok(event) = reader.next() {
            reports.push(self.translate(&event));
            if reader.is_buffer_empty()
                && !(EVENTS_THAT_FIT..MAX_EVENTS_AT_ONCE).contains(&reports.len())
            {
                break;
            }
        }
        reports
    }
}

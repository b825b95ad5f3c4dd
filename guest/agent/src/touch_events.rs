//! Raises inotify events for the host's edits to a share whose file server is not Slipway's.
//!
//! Such a server would really carry out a replayed change. So the agent only sets a file's
//! modification time to its current value, which the kernel reports as a write. It does so only for
//! watched files.

use std::io::BufReader;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{self, UtimensatFlags};
use nix::sys::time::TimeSpec;
use slipway_guest::boot::SHARES;
use slipway_guest::protocol::{self, Reply};
use slipway_guest::replay::Change;
use socket2::Socket;

use crate::share_access::{hold, refresh};
use crate::watches::Watches;

/// Listing the watches scans every process, so it may take only one part in this many of the time.
const LISTING_SHARE: u32 = 5;

pub fn follow(host: &Socket, tag: &str) -> Result<()> {
    let root = Path::new(SHARES).join(tag);
    let mut changes = BufReader::new(host);
    protocol::write(host, &Reply::Connected)?;
    let mut watched = Watches::default();
    let mut next_listing = Instant::now();
    loop {
        let is_new_batch = changes.buffer().is_empty();
        let Ok(change) = Change::read(&mut changes) else { return Ok(()) };
        // An older list would lack a watch that was added just before the change.
        if is_new_batch {
            std::thread::sleep(next_listing.saturating_duration_since(Instant::now()));
            let start = Instant::now();
            watched = Watches::of(&root)?;
            next_listing = start + start.elapsed() * LISTING_SHARE;
        }
        if !watched.is_empty() {
            // The file may have been removed since, or be read-only.
            let _ = raise_event(&root, &change.path, &watched);
        }
    }
}

fn raise_event(root: &Path, path: &Path, watches: &Watches) -> nix::Result<()> {
    let file = hold(root, path)?;
    if !watches.include(&file) && !watches.include(&hold(root, path.parent().unwrap_or(path))?) {
        return Ok(());
    }
    let found = refresh(&file)?;
    let name = format!("/proc/self/fd/{}", file.as_raw_fd());
    let modified = TimeSpec::new(found.st_mtime, found.st_mtime_nsec);
    let follow = UtimensatFlags::FollowSymlink;
    stat::utimensat(AT_FDCWD, name.as_str(), &TimeSpec::UTIME_OMIT, &modified, follow)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

    use super::*;

    #[test]
    fn only_a_watched_file_is_touched_and_it_keeps_its_time() {
        let root = tempfile::tempdir().unwrap();
        for name in ["seen", "unseen"] {
            fs::create_dir(root.path().join(name)).unwrap();
            fs::write(root.path().join(name).join("file"), "text").unwrap();
        }
        let modified = || fs::metadata(root.path().join("seen/file")).unwrap().modified().unwrap();
        let before = modified();
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        let watch = |name| inotify.add_watch(&root.path().join(name), AddWatchFlags::IN_ALL_EVENTS);
        let seen = watch("seen").unwrap();
        let watched = Watches::of(root.path()).unwrap();
        watch("unseen").unwrap();

        for name in ["unseen/file", "seen/file"] {
            raise_event(root.path(), name.as_ref(), &watched).unwrap();
        }
        let mut events = inotify.read_events().unwrap();
        events.retain(|event| {
            event.mask.intersects(AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB)
        });
        let events: Vec<_> = events.into_iter().map(|e| (e.wd, e.mask, e.name)).collect();
        assert_eq!(events, [(seen, AddWatchFlags::IN_MODIFY, Some("file".into()))]);
        assert_eq!(modified(), before);
    }
}

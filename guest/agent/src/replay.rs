//! Replays the host's changes to a share. See [`slipway_guest::replay`].

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io::BufReader;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{self, Mode, SFlag, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, UnlinkatFlags};
use slipway_guest::boot::SHARES;
use slipway_guest::protocol::{self, Reply};
use slipway_guest::replay::{Change, Intent, Kind, Query};
use socket2::Socket;

use crate::share_access::{hold, refresh, split, with_intent};
use crate::watches::Watches;
use crate::{invalidation, lock_waits, prefetch};

/// A pause of this length ends a burst of changes.
const QUIET_MILLISECONDS: u16 = 20;
/// During a longer burst, stale entries are invalidated this often, ahead of their events.
const LONGEST_LAG: Duration = Duration::from_millis(100);
const SIGNAL_INTERVAL_MILLISECONDS: u16 = 50;
/// For fewer changes, scanning every process for watches would take longer than replaying them.
const MIN_TO_SIFT: usize = 256;
const MAX_AT_ONCE: usize = 1 << 16;

fn has_more(changes: &BufReader<&Socket>, within: PollTimeout) -> bool {
    let mut readable = [PollFd::new(changes.get_ref().as_fd(), PollFlags::POLLIN)];
    !changes.buffer().is_empty() || poll(&mut readable, within) != Ok(0)
}

/// Reads all pending changes, and drops the unwatched ones from a large batch. `None` at the end of
/// the stream.
fn next_batch(root: &Path, changes: &mut BufReader<&Socket>) -> Option<VecDeque<Change>> {
    let mut batch = VecDeque::from([Change::read(changes).ok()?]);
    while batch.len() < MAX_AT_ONCE && has_more(changes, PollTimeout::ZERO) {
        batch.push_back(Change::read(changes).ok()?);
    }
    if batch.len() >= MIN_TO_SIFT {
        // Invalidate first, so that a process that adds a watch after the scan sees current files.
        invalidation::run(root, Query::Stale);
        if let Ok(watches) = Watches::of(root) {
            drop_unheard(root, &mut batch, &watches);
        }
    }
    Some(batch)
}

/// Removals and renames are kept, since the server holds on to a name until they are replayed.
fn drop_unheard(root: &Path, batch: &mut VecDeque<Change>, watches: &Watches) {
    let mut known: HashMap<PathBuf, bool> = HashMap::new();
    // A path that cannot be opened may have been renamed since, together with its watch.
    let mut is_watched = |path: &Path| {
        let look = || hold(root, path).map_or(true, |file| watches.include(&file));
        !watches.is_empty() && *known.entry(path.into()).or_insert_with(look)
    };
    batch.retain(|Change { kind, path, .. }| {
        let parent = path.parent().unwrap_or(path);
        match kind {
            Kind::Created => is_watched(parent),
            Kind::Written | Kind::Closed | Kind::Attributes => {
                is_watched(parent) || is_watched(path)
            }
            Kind::Removed | Kind::Renamed | Kind::Lost | Kind::Prompt => true,
        }
    });
}

pub fn follow(host: &Socket, tag: &str) -> Result<()> {
    let root = Path::new(SHARES).join(tag);
    protocol::write(host, &Reply::Connected)?;
    let mut changes = BufReader::with_capacity(64 << 10, host);
    let mut batch = VecDeque::new();
    let listings = prefetch::start(root.clone());
    let mut burst_began = None;
    let mut pause = PollTimeout::ZERO;
    loop {
        if batch.is_empty() && has_more(&changes, pause) {
            let Some(next) = next_batch(&root, &mut changes) else { return Ok(()) };
            batch = next;
        }
        if let Some(change) = batch.pop_front() {
            let wants_listing = change.kind == Kind::Prompt && change.path != Path::new("");
            if wants_listing {
                let _ = listings.try_send(change.path.clone());
            }
            // A change that cannot be replayed has been superseded by a later one.
            let _ = repeat(&root, &change);
            pause = QUIET_MILLISECONDS.into();
            let lag = burst_began.get_or_insert_with(Instant::now).elapsed();
            if (wants_listing || change.kind != Kind::Prompt) && lag < LONGEST_LAG {
                continue;
            }
        }
        invalidation::run(&root, Query::Stale);
        let has_waits = lock_waits::interrupt_the_signalled(&root);
        pause = has_waits.then_some(SIGNAL_INTERVAL_MILLISECONDS).into();
        burst_began = None;
    }
}

/// Drops the caches twice, since the first pass spares recently used dentries.
fn forget_all() -> nix::Result<()> {
    (0..2).try_for_each(|_| fs::write("/proc/sys/vm/drop_caches", "2").map_err(|_| Errno::EIO))
}

fn repeat(root: &Path, change: &Change) -> nix::Result<()> {
    let Change { kind, is_directory, path, new_path } = change;
    let (removal, unlinking) = match is_directory {
        true => (Intent::RemoveDirectory, UnlinkatFlags::RemoveDir),
        false => (Intent::RemoveFile, UnlinkatFlags::NoRemoveDir),
    };
    let remove = || {
        let (directory, name) = split(root, path)?;
        with_intent(removal, || unistd::unlinkat(&directory, name, unlinking))
            .or_else(|_| refresh(&directory).map(drop))
    };
    match kind {
        Kind::Prompt => Ok(()),
        Kind::Lost => forget_all(),
        Kind::Created => create(root, path, *is_directory),
        Kind::Removed => remove(),
        Kind::Renamed => {
            let rename = || {
                let (parent, name) = split(root, path)?;
                let (new_parent, new_name) = split(root, new_path)?;
                with_intent(removal, || fcntl::renameat(&parent, name, &new_parent, new_name))
            };
            rename().or_else(|_| {
                // Removing would mark a directory as dead, also under its new name.
                if !is_directory {
                    let _ = remove();
                }
                create(root, new_path, *is_directory)
            })
        }
        Kind::Written | Kind::Closed | Kind::Attributes => touch(&hold(root, path)?, *kind),
    }
}

fn create(root: &Path, path: &Path, is_directory: bool) -> nix::Result<()> {
    let (directory, name) = split(root, path)?;
    let made = with_intent(Intent::Create, || match is_directory {
        true => stat::mkdirat(&directory, name, Mode::S_IRWXU),
        false => stat::mknodat(&directory, name, SFlag::S_IFREG, Mode::S_IRUSR, 0)
            .or_else(|_| unistd::symlinkat(".", &directory, name)),
    });
    made.or_else(|_| refresh(&directory).and_then(|_| touch(&hold(root, path)?, Kind::Attributes)))
}

fn touch(file: &OwnedFd, kind: Kind) -> nix::Result<()> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let found = refresh(file)?;
    // The kernel reports a new modification time alone as a write.
    let accessed = if kind == Kind::Written { TimeSpec::UTIME_OMIT } else { TimeSpec::UTIME_NOW };
    with_intent(Intent::Touch, || match kind {
        Kind::Closed if found.st_mode & libc::S_IFMT == libc::S_IFREG => {
            File::options().write(true).open(path).map(drop).map_err(|_| Errno::EIO)
        }
        _ => {
            let follow = UtimensatFlags::FollowSymlink;
            stat::utimensat(AT_FDCWD, path.as_str(), &accessed, &TimeSpec::UTIME_NOW, follow)
        }
    })
}

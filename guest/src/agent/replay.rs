//! Repeats the host's changes of a share. See [`slipway_guest::replay`].

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::BufReader;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{self, FileStat, Mode, SFlag, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, Gid, UnlinkatFlags};
use slipway_guest::boot::SHARES;
use slipway_guest::protocol::{self, Reply};
use slipway_guest::replay::{Change, Intent, Kind, Query};
use socket2::Socket;

use crate::watches::Watches;
use crate::{invalidation, lock_waits};

/// A pause of this length ends a burst of changes.
const QUIET_MILLISECONDS: u16 = 20;
/// In a longer burst, what is stale is invalidated this often, ahead of its events.
const LONGEST_LAG: Duration = Duration::from_millis(100);
const SIGNAL_INTERVAL_MILLISECONDS: u16 = 50;
/// For fewer changes, a look at every process would take longer than to repeat them.
const MIN_TO_SIFT: usize = 256;
const MAX_AT_ONCE: usize = 1 << 16;

fn has_more(changes: &BufReader<&Socket>, within: PollTimeout) -> bool {
    let mut readable = [PollFd::new(changes.get_ref().as_fd(), PollFlags::POLLIN)];
    !changes.buffer().is_empty() || poll(&mut readable, within) != Ok(0)
}

/// All that have come, less those of a large batch that nobody would hear of. `None` at the end.
fn next_batch(root: &Path, changes: &mut BufReader<&Socket>) -> Option<VecDeque<Change>> {
    let mut batch = VecDeque::from([Change::read(changes).ok()?]);
    while batch.len() < MAX_AT_ONCE && has_more(changes, PollTimeout::ZERO) {
        batch.push_back(Change::read(changes).ok()?);
    }
    if batch.len() >= MIN_TO_SIFT {
        // First, so that whoever begins to watch too late for the list finds the files as they are now.
        invalidation::run(root, Query::Stale);
        if let Ok(watches) = Watches::of(root) {
            drop_unheard(root, &mut batch, &watches);
        }
    }
    Some(batch)
}

/// Removals and renames stay, since the server keeps a name until it has been told of those.
fn drop_unheard(root: &Path, batch: &mut VecDeque<Change>, watches: &Watches) {
    let mut known: HashMap<PathBuf, bool> = HashMap::new();
    // What cannot be opened may have been renamed since, together with its watch.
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
    let mut burst_began = None;
    let mut pause = PollTimeout::ZERO;
    loop {
        if batch.is_empty() && has_more(&changes, pause) {
            let Some(next) = next_batch(&root, &mut changes) else { return Ok(()) };
            batch = next;
        }
        if let Some(change) = batch.pop_front() {
            // One that cannot be repeated has been overtaken by a later one.
            let _ = repeat(&root, &change);
            pause = QUIET_MILLISECONDS.into();
            let lag = burst_began.get_or_insert_with(Instant::now).elapsed();
            if change.kind != Kind::Prompt && lag < LONGEST_LAG {
                continue;
            }
        }
        invalidation::run(&root, Query::Stale);
        let has_waits = lock_waits::interrupt_the_signalled(&root);
        pause = has_waits.then_some(SIGNAL_INTERVAL_MILLISECONDS).into();
        burst_began = None;
    }
}

/// Empty if the server cannot be asked.
pub fn ask(root: &Path, query: Query) -> Vec<u8> {
    let mut answer = vec![0; Query::MAX_ANSWER_BYTES];
    let get = || rustix::fs::getxattr(root, query.name(), &mut answer[..]);
    let length = with_intent(Intent::Invalidate, get).unwrap_or(0);
    answer.truncate(length);
    answer
}

/// Twice, since the kernel spares a name that was used lately the first time.
fn forget_all() -> nix::Result<()> {
    (0..2).try_for_each(|_| fs::write("/proc/sys/vm/drop_caches", "2").map_err(|_| Errno::EIO))
}

/// The group ID belongs to this thread alone.
pub fn with_intent<T>(intent: Intent, work: impl FnOnce() -> T) -> T {
    let own = unistd::setfsgid(Gid::from_raw(intent as u32));
    let result = work();
    unistd::setfsgid(own);
    result
}

/// Never through a link: beyond the share, a repetition would really be carried out.
pub fn hold(root: &Path, path: &Path) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let inside = ResolveFlag::RESOLVE_BENEATH
        | ResolveFlag::RESOLVE_NO_SYMLINKS
        | ResolveFlag::RESOLVE_NO_XDEV;
    let root = fcntl::open(root, flags, Mode::empty())?;
    fcntl::openat2(root, &Path::new(".").join(path), OpenHow::new().flags(flags).resolve(inside))
}

pub fn split<'a>(root: &Path, path: &'a Path) -> nix::Result<(OwnedFd, &'a OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok((hold(root, parent)?, name))
}

/// Has the kernel ask the host again, and drop a file's contents if they are old.
pub fn refresh(file: &OwnedFd) -> nix::Result<FileStat> {
    // Rust's bindings for musl lack statx. Its numbers are those of `linux/stat.h` and `fcntl.h`.
    const FORCE_SYNC: libc::c_int = 0x2000;
    const BASIC_STATS: libc::c_uint = 0x7ff;
    let descriptor = file.as_raw_fd();
    let flags = libc::AT_EMPTY_PATH | FORCE_SYNC;
    let mut found = [0_u64; 32];
    // SAFETY: the call writes no more than the 256 bytes of `found`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_statx, descriptor, c"".as_ptr(), flags, BASIC_STATS, &raw mut found)
    })?;
    stat::fstat(file)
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
                let from = split(root, path)?;
                let to = split(root, new_path)?;
                with_intent(removal, || fcntl::renameat(&from.0, from.1, &to.0, to.1))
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

//! Repeats the host's changes of a share. See [`slipway_guest::replay`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::BufReader;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{self, FileStat, Mode, SFlag, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, Gid, UnlinkatFlags};
use slipway_guest::boot::SHARES;
use slipway_guest::protocol::{self, Reply};
use slipway_guest::replay::{Change, Intent, Kind};
use socket2::Socket;

/// A pause of this length ends a burst of changes.
const QUIET_MILLISECONDS: u16 = 100;
const LONGEST_DOUBT: Duration = Duration::from_secs(2);

pub fn follow(host: &Socket, tag: &str) -> Result<()> {
    let root = Path::new(SHARES).join(tag);
    protocol::write(host, &Reply::Connected)?;
    let (mut changes, mut burst) = (BufReader::new(host), 0_u64);
    let mut directory_moved_at = None;
    while let Ok(change) = Change::read(&mut changes) {
        // One that cannot be repeated has been overtaken by a later one.
        let _ = repeat(&root, &change);
        burst += 1;
        if change.kind == Kind::Renamed && change.is_directory {
            directory_moved_at.get_or_insert_with(Instant::now);
        }
        let is_over = changes.buffer().is_empty() && stays_quiet(host);
        // Changes go by path, so those around a directory's move may have missed their files.
        let is_due = |time: &mut Instant| is_over || time.elapsed() > LONGEST_DOUBT;
        if directory_moved_at.take_if(is_due).is_some() && burst > 1 {
            let _ = forget_all();
        }
        if is_over {
            burst = 0;
        }
    }
    Ok(())
}

fn stays_quiet(host: &Socket) -> bool {
    poll(&mut [PollFd::new(host.as_fd(), PollFlags::POLLIN)], QUIET_MILLISECONDS) == Ok(0)
}

/// Twice, since the kernel spares a name that was used lately the first time.
fn forget_all() -> nix::Result<()> {
    (0..2).try_for_each(|_| fs::write("/proc/sys/vm/drop_caches", "2").map_err(|_| Errno::EIO))
}

/// The group ID belongs to this thread alone.
fn with_intent<T>(intent: Intent, work: impl FnOnce() -> T) -> T {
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

fn split<'a>(root: &Path, path: &'a Path) -> nix::Result<(OwnedFd, &'a OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok((hold(root, parent)?, name))
}

/// Has the kernel ask the host again, and drop a file's contents if they are old.
pub fn refresh(file: &OwnedFd) -> nix::Result<FileStat> {
    // Rust's bindings for musl lack statx. Its numbers are those of `linux/stat.h` and `fcntl.h`.
    const FORCE_SYNC: libc::c_int = 0x2000;
    const BASIC_STATS: libc::c_uint = 0x7ff;
    let (descriptor, flags, mut found) =
        (file.as_raw_fd(), libc::AT_EMPTY_PATH | FORCE_SYNC, [0_u64; 32]);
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
        Kind::Lost => forget_all(),
        Kind::Created => create(root, path, *is_directory),
        Kind::Removed => remove(),
        Kind::Renamed => {
            let rename = || {
                let (from, to) = (split(root, path)?, split(root, new_path)?);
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
    let (path, found) = (format!("/proc/self/fd/{}", file.as_raw_fd()), refresh(file)?);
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

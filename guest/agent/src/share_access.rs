//! The operations on a share that replay and invalidation are built from.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{self, FileStat, Mode};
use nix::unistd::{self, Gid};
use slipway_guest::replay::{Intent, Query};

/// Sends `query` to the file server. The response is empty if the query fails.
pub fn ask(root: &Path, query: Query) -> Vec<u8> {
    let mut answer = vec![0; Query::MAX_ANSWER_BYTES];
    let get = || rustix::fs::getxattr(root, query.name(), &mut answer[..]);
    let length = with_intent(Intent::Invalidate, get).unwrap_or(0);
    answer.truncate(length);
    answer
}

/// Runs `work` with `intent` as the file system group ID, which is set for this thread only.
pub fn with_intent<T>(intent: Intent, work: impl FnOnce() -> T) -> T {
    let previous_group = unistd::setfsgid(Gid::from_raw(intent as u32));
    let result = work();
    unistd::setfsgid(previous_group);
    result
}

/// Opens `path` without following symbolic links. Outside the share, a replayed change would really
/// be carried out.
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

/// Makes the kernel fetch the attributes from the host again, and drop the file's pages if they are
/// stale.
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

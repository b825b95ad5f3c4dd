//! The few calls of the portable implementation that macOS spells differently.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{self, AtFlags, FileType, Timespec};
use rustix::io::{Errno, Result};

use super::{Status, last_error};

pub const NO_ATTRIBUTE: Errno = Errno::NOATTR;

/// An empty name means `directory` itself, which may then be any file.
pub fn status_at(directory: BorrowedFd, name: &CStr) -> Result<Status> {
    let found = match name.is_empty() {
        true => fs::fstat(directory)?,
        false => fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?,
    };
    let time = |tv_sec: i64, tv_nsec: i64| Timespec { tv_sec, tv_nsec };
    Ok(Status {
        identity: (found.st_dev as u64, found.st_ino),
        kind: FileType::from_raw_mode(found.st_mode),
        mode: u32::from(found.st_mode) & 0o7777,
        links: found.st_nlink.into(),
        uid: found.st_uid,
        gid: found.st_gid,
        size: found.st_size as u64,
        blocks: found.st_blocks as u64,
        block_size: found.st_blksize as u32,
        device: (fs::major(found.st_rdev), fs::minor(found.st_rdev)),
        accessed: time(found.st_atime, found.st_atime_nsec),
        modified: time(found.st_mtime, found.st_mtime_nsec),
        changed: time(found.st_ctime, found.st_ctime_nsec),
        born: Some(time(found.st_birthtime, found.st_birthtime_nsec)),
    })
}

pub fn is_local(file: impl AsFd) -> bool {
    fs::fstatfs(file).is_ok_and(|found| found.f_flags & libc::MNT_LOCAL as u32 != 0)
}

pub fn make_pipe(directory: BorrowedFd, name: &CStr, mode: u32) -> Result<()> {
    // SAFETY: the call only reads `name`, which ends with a zero. macOS has it from version 13.
    let result = unsafe { libc::mkfifoat(directory.as_raw_fd(), name.as_ptr(), mode as u16) };
    if result == 0 { Ok(()) } else { Err(last_error()) }
}

/// Network file systems cannot flush the drive's write cache, and get a plain sync.
pub fn sync(file: impl AsFd, _only_data: bool, flushes_drive: bool) -> Result<()> {
    match flushes_drive.then(|| fs::fcntl_fullfsync(&file)) {
        None | Some(Err(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL)) => fs::fsync(&file),
        Some(outcome) => outcome,
    }
}

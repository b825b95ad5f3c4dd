//! System calls on the host's files, by descriptor and without following symbolic links.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

/// Device and inode number.
pub type Identity = (u64, u64);

pub fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Opens an `O_PATH` descriptor, without following a symbolic link.
pub fn hold(directory: &OwnedFd, name: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    as_owner(&[directory], || fs::openat(directory, name, flags, Mode::empty()))
}

pub fn stat_in(directory: &OwnedFd, name: &CStr) -> Result<Stat> {
    as_owner(&[directory], || fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW))
}

/// A path that resolves to exactly `file`. If `file` is a symbolic link, it is not followed.
pub fn path_of(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Runs `work`. If access is denied, retries with the owner's permissions on `files` temporarily
/// widened. The guest has already checked the permissions of its user, who may be root.
pub fn as_owner<T>(files: &[&OwnedFd], work: impl Fn() -> Result<T>) -> Result<T> {
    match work() {
        Err(Errno::ACCESS) => {}
        other => return other,
    }
    let widen = |file: &&OwnedFd| {
        let path = path_of(file);
        let stat = fs::fstat(file).ok()?;
        let mode = Mode::from_raw_mode(stat.st_mode);
        let all = match kind(&stat) {
            FileType::Directory => Mode::RWXU,
            FileType::RegularFile => Mode::RUSR | Mode::WUSR,
            _ => return None,
        };
        (!mode.contains(all) && fs::chmod(&path, mode | all).is_ok()).then_some((path, mode))
    };
    let widened: Vec<_> = files.iter().filter_map(widen).collect();
    let result = work();
    for (path, mode) in widened {
        let _ = fs::chmod(path, mode);
    }
    result
}

/// Opens the file that the descriptor `file` refers to, with new flags.
pub fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    as_owner(&[file], || fs::open(path_of(file), flags, Mode::empty()))
}

/// Selects the guest's open flags that the host's descriptor gets. These flags have the same values
/// on every architecture.
pub fn host_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::ACCMODE | OFlags::TRUNC | OFlags::SYNC)
        | OFlags::CLOEXEC
}

//! Byte-range locks that belong to an open file description.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Result;
use serde::{Deserialize, Serialize};

use super::last_error;

pub const LAST_BYTE: u64 = i64::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    Unlocked,
    Shared,
    Exclusive,
}

#[derive(Clone, Copy)]
pub struct Range {
    pub first: u64,
    pub last: u64,
    pub mode: Mode,
}

fn control(file: impl AsFd, command: libc::c_int, range: Range) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: [libc::F_UNLCK, libc::F_RDLCK, libc::F_WRLCK][range.mode as usize] as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.first as _,
        l_len: if range.last == LAST_BYTE { 0 } else { (range.last - range.first + 1) as _ },
        l_pid: 0,
    };
    // SAFETY: both commands read and write only the one `flock`. nix offers them only on Linux.
    let result = unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) };
    if result == 0 { Ok(lock) } else { Err(last_error()) }
}

/// Takes or releases a lock without waiting.
pub fn set(file: impl AsFd, range: Range) -> Result<()> {
    control(file, libc::F_OFD_SETLK, range).map(drop)
}

/// Finds a lock that conflicts with `wanted` and belongs to another open file description.
pub fn conflict(file: impl AsFd, wanted: Range) -> Option<Range> {
    let found = control(file, libc::F_OFD_GETLK, wanted).ok()?;
    let mode = match found.l_type as _ {
        libc::F_RDLCK => Mode::Shared,
        libc::F_WRLCK => Mode::Exclusive,
        _ => return None,
    };
    let first = found.l_start as u64;
    let last = if found.l_len == 0 { LAST_BYTE } else { first + found.l_len as u64 - 1 };
    Some(Range { first, last, mode })
}

//! Reserves file descriptors, so that an unbounded number of connections cannot use them all.

use std::io;
use std::os::fd::AsRawFd;

/// The highest descriptor numbers are reserved for control requests and shares. A new descriptor
/// gets the lowest free number, so a high number means that all below it are taken.
#[derive(Clone, Copy)]
pub struct DescriptorReserve {
    limit: u64,
}

impl DescriptorReserve {
    pub fn of_this_process() -> Self {
        let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: this writes one `rlimit`, or nothing if it fails.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limits) };
        Self { limit: limits.rlim_cur }
    }

    /// Returns the new descriptor, or closes it and fails if its number is in the reserve.
    pub fn admit<T: AsRawFd>(self, descriptor: T) -> io::Result<T> {
        if descriptor.as_raw_fd() as u64 + 48 + self.limit / 8 < self.limit {
            return Ok(descriptor);
        }
        Err(io::Error::other(format!(
            "too many connections for the host's limit of {} open files; close some, or raise \
             `ulimit -Hn` and restart the machine",
            self.limit
        )))
    }
}

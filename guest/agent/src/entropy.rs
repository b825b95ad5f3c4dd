//! The kernel's random number generator.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;

const RNDRESEEDCRNG: u16 = 0x5207;

/// Without the ioctl, Linux would keep using the restored key for up to a minute.
pub fn reseed(seed: &[u8]) -> Result<()> {
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    pool.write_all(seed)?;
    // SAFETY: this request has no argument.
    Errno::result(unsafe { libc::ioctl(pool.as_raw_fd(), RNDRESEEDCRNG.into()) })?;
    Ok(())
}

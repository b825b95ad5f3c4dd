//! The kernel's random generator.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;

const RNDRESEEDCRNG: u16 = 0x5207;

/// Without the second step, Linux would go on for up to a minute with the key that was saved.
pub fn reseed(seed: &[u8]) -> Result<()> {
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    pool.write_all(seed)?;
    // SAFETY: this request has no argument.
    Errno::result(unsafe { libc::ioctl(pool.as_raw_fd(), RNDRESEEDCRNG.into()) })?;
    Ok(())
}

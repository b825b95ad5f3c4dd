//! Keeps the containers' memory limit below what the rest of the guest leaves free.
//!
//! Compressed swap is charged to no cgroup, and the engine grows with its containers. So under a
//! fixed limit the whole guest could still run out of memory, which would starve its services too.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::{Current, Meminfo};

/// Memory that stays free, or caches the services' programs.
const HEADROOM_BYTES: u64 = 192 << 20;
/// Some task has waited for memory for 20 ms within half a second.
const PRESSURE_TRIGGER: &[u8] = b"some 20000 500000\0";
/// The limit is recomputed this often, so that it rises again once memory has been freed.
const CALM_INTERVAL_MILLISECONDS: u16 = 5000;

/// `held` is the containers' memory without page cache. `usable` is all free memory and page cache.
fn limit(total: u64, held: u64, usable: u64) -> u64 {
    // Containers keep at least a third of the memory, whatever else is using the rest.
    (held + usable).saturating_sub(HEADROOM_BYTES.min(total / 3)).max(total / 3)
}

fn adjust(slice: &Path) -> Result<()> {
    let all = Meminfo::current()?;
    let current: u64 = fs::read_to_string(slice.join("memory.current"))?.trim().parse()?;
    let details = fs::read_to_string(slice.join("memory.stat"))?;
    let is_cached = |(name, _): &(&str, &str)| ["active_file", "inactive_file"].contains(name);
    let cached = details.lines().filter_map(|line| line.split_once(' ')).filter(is_cached);
    let held = current.saturating_sub(cached.flat_map(|(_, bytes)| bytes.parse::<u64>()).sum());
    let usable = all.mem_free + all.active_file.unwrap_or(0) + all.inactive_file.unwrap_or(0);
    Ok(fs::write(slice.join("memory.max"), limit(all.mem_total, held, usable).to_string())?)
}

/// Sleeps until the first memory pressure event.
pub fn follow(slice: &Path) -> Result<Infallible> {
    let mut pressure = File::options().read(true).write(true).open("/proc/pressure/memory")?;
    pressure.write_all(PRESSURE_TRIGGER).context("cannot monitor memory pressure")?;
    let mut timeout = PollTimeout::NONE;
    loop {
        let _ = poll(&mut [PollFd::new(pressure.as_fd(), PollFlags::POLLPRI)], timeout);
        // The slice exists only once a container has started.
        let _ = adjust(slice);
        timeout = CALM_INTERVAL_MILLISECONDS.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_get_all_but_the_headroom_and_at_least_a_third() {
        let limit_mib =
            |total: u64, held: u64, usable: u64| limit(total << 20, held << 20, usable << 20) >> 20;
        assert_eq!(limit_mib(3000, 2000, 800), 2608);
        assert_eq!(limit_mib(3000, 2000, 20), 1828);
        assert_eq!(limit_mib(3000, 100, 20), 1000);
        assert_eq!(limit_mib(450, 0, 380), 230);
    }
}

//! Limits how many shared files the guest caches, for a file server that holds a descriptor for
//! each.

use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use slipway_guest::boot::SHARES;

use crate::mounting::attach;

const COUNTER: &str = "/sys/kernel/slab/fuse_inode/objects";
const INTERVAL: Duration = Duration::from_millis(250);

fn cached_files() -> Result<u64> {
    let text = fs::read_to_string(COUNTER).context("cannot count the shares' cached files")?;
    Ok(text.split_whitespace().next().unwrap_or_default().parse()?)
}

pub fn follow(limit: u64) -> Result<Infallible> {
    // Open files cannot be evicted, and must not cause the others to be evicted again and again.
    let mut fewest_since_a_drop = 0;
    loop {
        std::thread::sleep(INTERVAL);
        let count = cached_files()?;
        fewest_since_a_drop = count.min(fewest_since_a_drop);
        if count > limit.max(fewest_since_a_drop + limit / 8) {
            for share in fs::read_dir(SHARES)? {
                // A remount evicts the unused dentries of one file system. `drop_caches` would
                // affect them all.
                let again = MsFlags::MS_REMOUNT | MsFlags::MS_NODEV;
                attach("", &share?.path().to_string_lossy(), "", again, "")?;
            }
            fewest_since_a_drop = count;
        }
    }
}

//! Limits on all containers together, which leave the agent, SSH and the engine room to answer.

use slipway_guest::boot::{CONTAINERS_SLICE, ROOTLESS_CONTAINERS_SLICE};

use super::GuestFiles;

/// The memory that containers cannot have at first. The agent moves that limit once memory is short.
const RESERVED_BYTES: u64 = 256 << 20;

pub fn guest_files(memory_bytes: u64) -> GuestFiles {
    let reserved = RESERVED_BYTES.min(memory_bytes * 2 / 5);
    // systemd takes percentages of what the kernel allows, which is a task for each 128 KiB.
    let percent = 100 - (100 * reserved).div_ceil(memory_bytes);
    let limits = format!("[Slice]\nMemoryMax={percent}%\nTasksMax=25%\nCPUWeight=50\n");
    let protection = format!("[Slice]\nMemoryMin={reserved}\n");
    vec![
        (format!("etc/systemd/system/{CONTAINERS_SLICE}.d/slipway.conf"), limits.clone()),
        (format!("etc/systemd/user/{ROOTLESS_CONTAINERS_SLICE}.d/slipway.conf"), limits),
        ("etc/systemd/system/system.slice.d/slipway.conf".into(), protection),
    ]
}

//! Limits on all containers together, which leave the agent, SSH and the engine room to answer.

use slipway_guest::boot::{CONTAINERS_SLICE, ROOTLESS_CONTAINERS_SLICE};

use super::GuestFiles;

/// The memory that containers cannot have.
fn reserved_bytes(memory_bytes: u64) -> u64 {
    (memory_bytes / 16).clamp(160 << 20, 512 << 20)
}

pub fn guest_files(memory_bytes: u64) -> GuestFiles {
    let reserved = reserved_bytes(memory_bytes);
    // systemd takes percentages of what the kernel leaves. That allows a task for each 128 KiB.
    let percent = 100 - (100 * reserved).div_ceil(memory_bytes);
    let limits = format!("[Slice]\nMemoryMax={percent}%\nTasksMax=50%\nCPUWeight=50\n");
    // Compressed swap counts for no slice, so the whole guest can still run short.
    let protection = format!("[Slice]\nMemoryMin={reserved}\n");
    vec![
        (format!("etc/systemd/system/{CONTAINERS_SLICE}.d/slipway.conf"), limits.clone()),
        (format!("etc/systemd/user/{ROOTLESS_CONTAINERS_SLICE}.d/slipway.conf"), limits),
        ("etc/systemd/system/system.slice.d/slipway.conf".into(), protection),
    ]
}

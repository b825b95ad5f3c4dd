//! What a running machine uses, from two readings of the guest's counters.

use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;
use slipway_guest::protocol::Health;

use crate::platform::process_memory;
use crate::store::Machine;
use crate::supervisor::control;

const SECTOR_BYTES: u64 = 512;

/// What a machine uses. Rates are by the host's clock. The JSON form is stable: it only ever gains
/// keys.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Usage {
    /// CPU usage, as a percentage of all the machine's CPUs.
    pub cpu_percent: u64,
    /// Memory in use, as the guest reports it.
    pub memory_used_bytes: u64,
    /// The host memory that the machine's processes use. Not available on macOS.
    pub host_memory_bytes: Option<u64>,
    /// Disk space in use, as the guest reports it.
    pub disk_used_bytes: u64,
    /// The disk read rate.
    pub read_bytes_per_second: u64,
    /// The disk write rate.
    pub written_bytes_per_second: u64,
    /// The network receive rate.
    pub received_bytes_per_second: u64,
    /// The network send rate.
    pub sent_bytes_per_second: u64,
}

pub(in crate::ops) type Reading = (Instant, Health);

impl Usage {
    pub(in crate::ops) async fn between(
        machine: &Machine,
        earlier: &Reading,
        later: &Reading,
    ) -> Self {
        let (start, before) = earlier;
        let (end, after) = later;
        let seconds = (*end - *start).as_secs_f64();
        let rate = |counter: fn(&Health) -> u64| {
            (counter(after).saturating_sub(counter(before)) as f64 / seconds) as u64
        };
        let supervisor = control::supervisor_process(machine).await;
        Self {
            cpu_percent: after.cpu_percent_since(before.cpu_ticks).unwrap_or(0),
            memory_used_bytes: after.memory_used_bytes,
            host_memory_bytes: supervisor.and_then(process_memory::of_tree),
            disk_used_bytes: after.disk_used_bytes,
            read_bytes_per_second: rate(|health| health.sectors_read).saturating_mul(SECTOR_BYTES),
            written_bytes_per_second: rate(|health| health.sectors_written)
                .saturating_mul(SECTOR_BYTES),
            received_bytes_per_second: rate(|health| health.received_bytes),
            sent_bytes_per_second: rate(|health| health.sent_bytes),
        }
    }
}

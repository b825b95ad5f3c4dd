//! The disk, beside `pread` and `pwrite` of its file.

use std::fs::File;

use anyhow::Result;
use slipway_tests::Sandbox;

use super::frontend::{Device, room};
use super::{MIB, hosts_own_rate, offset};
use crate::report::{Row, Target};
use crate::turns::compare;

/// Without this feature, the device would sync each write.
const FLUSH_FEATURE: u64 = 1 << 9;
const STATUS: u64 = 16;
const DATA: u64 = 4096;

fn rate(disk: &mut Device, length: usize, depth: usize, writes: bool) -> f64 {
    let submit = |disk: &mut Device, slot: usize, number: usize| {
        let at = room(0, slot);
        let header = [u64::from(writes), offset(number, length) / 512, u64::MAX];
        disk.put(at, header.map(u64::to_le_bytes).as_flattened());
        disk.submit(
            0,
            slot,
            &[(at, 16, false), (at + DATA, length, !writes), (at + STATUS, 1, true)],
        );
    };
    let has_worked = |disk: &Device, slot: usize| disk.get::<u8>(room(0, slot) + STATUS) == 0;
    disk.rate(0, depth, submit, has_worked) * length as f64 / MIB as f64
}

pub fn rows(home: &Sandbox) -> Result<Vec<Row>> {
    let mut disk = Device::connect(home, "disk0.sock", 1, FLUSH_FEATURE)?;
    let file = File::options().read(true).write(true).open(home.path("disk"))?;
    let mut rows = Vec::new();
    for (kind, length, depth) in [("4 KiB random", 4096, 32), ("1 MiB sequential", MIB, 4)] {
        for (verb, writes) in [("reads", false), ("writes", true)] {
            let what = format!("With no vCPU, {kind} {verb} of the disk");
            let measure = |side, _| match side {
                0 => rate(&mut disk, length, depth, writes),
                _ => hosts_own_rate(&file, length, writes),
            };
            rows.push(compare((&what, "MiB/s"), ["Slipway", "the host"], Target::None, measure));
        }
    }
    Ok(rows)
}

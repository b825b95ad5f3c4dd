//! What a home's processes take of the host.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use slipway_tests::Sandbox;

/// The unit of the times in `/proc/PID/stat`.
const TICKS_IN_A_SECOND: f64 = 100.0;

/// The number after `key` in a file such as `/proc/meminfo`, from KiB to MiB.
pub fn mib_after(key: &str, text: &str) -> f64 {
    let kib = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    kib.and_then(|kib| kib.parse().ok()).unwrap_or(0.0) / 1024.0
}

fn sum(processes: &[PathBuf], file: &str, figure: impl Fn(&str) -> f64) -> f64 {
    let read = |process: &Path| fs::read_to_string(process.join(file)).unwrap_or_default();
    processes.iter().map(|process| figure(&read(process))).sum()
}

/// The total PSS, so a page that several processes share counts once.
pub fn memory_mib(home: &Sandbox) -> f64 {
    sum(&home.processes(), "smaps_rollup", |text| mib_after("Pss:", text))
}

/// CPU use over `time`, as a percentage of one CPU.
pub fn cpu_percent(home: &Sandbox, time: Duration) -> f64 {
    cpu_percent_of(&home.processes(), time)
}

pub fn cpu_percent_of(processes: &[PathBuf], time: Duration) -> f64 {
    let ticks = || {
        sum(processes, "stat", |text| {
            let fields = text.rsplit(')').next().unwrap_or_default().split_whitespace();
            fields.skip(11).take(2).flat_map(str::parse::<f64>).sum()
        })
    };
    let before = ticks();
    let start = Instant::now();
    std::thread::sleep(time);
    100.0 * (ticks() - before) / TICKS_IN_A_SECOND / start.elapsed().as_secs_f64()
}

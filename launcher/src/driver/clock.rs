//! Slows an emulated guest's clock, so that the fixed time limits of kubeadm, etcd and all else in
//! it suit the speed of its processor.

use std::time::{Duration, Instant};

use crate::model::backend::Slowdown;

const FREQUENCY_SAMPLE: Duration = Duration::from_millis(20);

/// An emulated guest reads the host's time stamp counter, and is told that this runs faster than it
/// does. Linux then calibrates its timer against it.
pub fn kernel_arguments(slowdown: Slowdown) -> String {
    let frequency = counter_khz() * u64::from(slowdown.0);
    format!(" tsc_early_khz={frequency} tsc=reliable clocksource=tsc")
}

/// The counter, and the time at which it was read.
fn read_counter() -> (u64, Instant) {
    let attempt = || {
        let before = Instant::now();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this reads a register that every x86-64 processor has.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        #[cfg(not(target_arch = "x86_64"))]
        let ticks = 0;
        (before.elapsed(), ticks, before)
    };
    // The thread may lose its CPU between the two readings, but hardly every time.
    let (_, ticks, time) = attempt().min(attempt()).min(attempt());
    (ticks, time)
}

pub fn counter_khz() -> u64 {
    let (first, start) = read_counter();
    std::thread::sleep(FREQUENCY_SAMPLE);
    let (last, end) = read_counter();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1000.0) as u64
}

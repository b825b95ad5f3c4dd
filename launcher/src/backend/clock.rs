//! Slows an emulated guest's clock, so that the fixed time limits of kubeadm, etcd and all else in
//! it suit the speed of its processor.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const FREQUENCY_SAMPLE: Duration = Duration::from_millis(20);

/// How many of the host's seconds make one of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Slowdown(pub u8);

impl Default for Slowdown {
    fn default() -> Self {
        Self::NONE
    }
}

impl Slowdown {
    pub const NONE: Self = Self(1);
    pub const MAX: u8 = 32;
    const STEP: u64 = 4;

    /// Enough for nodes of this weight, where a worker is 1, to share `cpus`.
    pub fn for_nodes(weight: u64, cpus: u8) -> Self {
        let steps = weight.div_ceil(2 * u64::from(cpus.max(1))).max(1);
        Self((steps * Self::STEP).min(Self::MAX.into()) as u8)
    }

    /// An emulated guest reads the host's time stamp counter, and is told that this runs faster
    /// than it does. Linux then calibrates its timer against it.
    pub(super) fn kernel_arguments(self) -> String {
        let frequency = counter_khz() * u64::from(self.0);
        format!(" tsc_early_khz={frequency} tsc=reliable clocksource=tsc")
    }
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

fn counter_khz() -> u64 {
    let (first, start) = read_counter();
    std::thread::sleep(FREQUENCY_SAMPLE);
    let (last, end) = read_counter();
    (last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1000.0) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_nodes_to_a_cpu_get_a_slower_clock() {
        let cases = [(0, 2), (2, 2), (4, 2), (6, 2), (9, 2), (9, 4), (500, 1)];
        let chosen = cases.map(|(weight, cpus)| Slowdown::for_nodes(weight, cpus).0);
        assert_eq!(chosen, [4, 4, 4, 8, 12, 8, 32]);
    }
}

//! The guest's wall clock. A slowed clock keeps falling behind, and the validity of tokens and
//! certificates depends on the date.

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::ClockId;

/// Measured in the host's time.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(2);

pub struct Clock {
    slowdown: u32,
    caught_up_at: Mutex<Instant>,
}

impl Clock {
    pub fn new(slowdown: u8) -> Self {
        Self { slowdown: slowdown.max(1).into(), caught_up_at: Instant::now().into() }
    }

    /// Adds `step` and the time lost to the slowdown, and returns the microseconds since 1970.
    pub fn advance(&self, step: i64) -> Result<i64> {
        let mut caught_up_at = self.caught_up_at.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::replace(&mut *caught_up_at, Instant::now());
        let lag = (*caught_up_at - earlier) * (self.slowdown - 1);
        let now = ClockId::CLOCK_REALTIME.now()? + TimeSpec::microseconds(step) + lag.into();
        if step != 0 || !lag.is_zero() {
            ClockId::CLOCK_REALTIME.set_time(now)?;
        }
        Ok(now.num_microseconds())
    }

    /// A timer costs an emulated guest far less than a request from the host.
    pub fn keep_catching_up(&self) -> Result<Infallible> {
        loop {
            std::thread::sleep(CATCH_UP_INTERVAL / self.slowdown);
            self.advance(0)?;
        }
    }
}

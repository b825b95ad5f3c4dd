//! The date. A slowed clock falls behind all the time, and tokens and certificates go by the date.

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::ClockId;

/// In the host's time.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(2);

pub struct Clock {
    slowdown: u32,
    caught_up_at: Mutex<Instant>,
}

impl Clock {
    pub fn new(slowdown: u8) -> Self {
        Self { slowdown: slowdown.max(1).into(), caught_up_at: Instant::now().into() }
    }

    /// Returns the microseconds since 1970, after it has added `step` and what the slowdown has cost.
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

    /// A timer costs an emulated guest far less than a request of the host.
    pub fn keep_catching_up(&self) -> Result<Infallible> {
        loop {
            std::thread::sleep(CATCH_UP_INTERVAL / self.slowdown);
            self.advance(0)?;
        }
    }
}

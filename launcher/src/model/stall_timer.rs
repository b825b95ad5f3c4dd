//! A timeout that restarts whenever there is progress, so that a slow host does not count as
//! broken.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use super::backend::{Features, Slowdown};

pub const LIMIT_VARIABLE: &str = "SLIPWAY_STALL_SECONDS";

#[derive(Clone, Copy)]
pub struct StallTimer {
    pub limit: Duration,
    state: u64,
    since: Instant,
}

impl StallTimer {
    pub fn new(features: Features, slowdown: Slowdown) -> Self {
        let two_minutes_of_the_guest = 120 * u64::from(slowdown.0);
        let usual = two_minutes_of_the_guest.max(if features.is_emulated { 300 } else { 0 });
        let chosen = std::env::var(LIMIT_VARIABLE).ok().and_then(|text| text.trim().parse().ok());
        Self {
            limit: Duration::from_secs(chosen.unwrap_or(usual)),
            state: 0,
            since: Instant::now(),
        }
    }

    /// Whether `state`, which is any value that changes with progress, has been unchanged for too
    /// long.
    pub fn has_expired(&mut self, state: impl Hash) -> bool {
        let mut hasher = DefaultHasher::new();
        state.hash(&mut hasher);
        let hash = hasher.finish();
        if hash != self.state {
            self.state = hash;
            self.since = Instant::now();
        }
        self.since.elapsed() > self.limit
    }

    /// Completes a sentence about what has stalled.
    pub fn complaint(&self) -> String {
        format!(
            "made no progress for {} s (on a very slow host, raise {LIMIT_VARIABLE})",
            self.limit.as_secs()
        )
    }
}

//! Retry loops for the supervisor's long-running tasks.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

pub const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A restored guest answers within moments.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// Work that ran this long was succeeding, so its backoff is reset.
const STEADY_TIME: Duration = Duration::from_secs(5);

/// Logs the failures of work that is tried again and again, but not the same one twice in a row.
pub struct FailureLog {
    task: &'static str,
    last: String,
}

impl FailureLog {
    pub fn new(task: &'static str) -> Self {
        Self { task, last: String::new() }
    }

    /// Returns whether `outcome` is an error.
    pub fn note(&mut self, outcome: Result<()>) -> bool {
        let cause = outcome.err().map(|error| format!("{error:#}"));
        if let Some(cause) = cause.as_ref().filter(|cause| **cause != self.last) {
            tracing::warn!("cannot {}, and will try again: {cause:.1000}", self.task);
        }
        self.last = cause.clone().unwrap_or_default();
        cause.is_some()
    }
}

/// Pauses that grow from [`FIRST_PAUSE`] to [`RETRY_PAUSE`].
pub struct Backoff {
    next_pause: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { next_pause: FIRST_PAUSE }
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause).await;
        self.next_pause = RETRY_PAUSE.min(self.next_pause * 3 / 2);
    }
}

/// Repeats work that stops whenever the guest, its agent or its engine does. Failures are logged as
/// "cannot `task`".
pub async fn forever<F: Future<Output = Result<()>>>(
    task: &'static str,
    mut work: impl FnMut() -> F,
) {
    let mut failures = FailureLog::new(task);
    let mut backoff = Backoff::default();
    loop {
        let began = Instant::now();
        failures.note(work().await);
        if began.elapsed() > STEADY_TIME {
            backoff = Backoff::default();
        }
        backoff.pause().await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_pause_is_short_again_after_work_that_has_lasted() {
        let starts = RefCell::new(Vec::new());
        let lasting = STEADY_TIME * 2;
        let work = || async {
            starts.borrow_mut().push(Instant::now());
            if starts.borrow().len() == 20 {
                tokio::time::sleep(lasting).await;
            }
            anyhow::bail!("it has ended")
        };
        let _ = tokio::time::timeout(Duration::from_secs(60), forever("work", work)).await;
        let starts = starts.into_inner();
        assert_eq!(starts[19] - starts[18], RETRY_PAUSE);
        assert_eq!(starts[20] - starts[19], lasting + FIRST_PAUSE);
    }
}

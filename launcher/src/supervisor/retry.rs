//! Work that the supervisor tries again for as long as it lives.

use std::time::Duration;

use anyhow::Result;

pub const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Logs the failures of work that is tried again and again, but not the same one twice in a row.
pub struct FailureLog {
    task: &'static str,
    last: String,
}

impl FailureLog {
    pub fn new(task: &'static str) -> Self {
        Self { task, last: String::new() }
    }

    /// Returns whether it has failed.
    pub fn note(&mut self, outcome: Result<()>) -> bool {
        let cause = outcome.err().map(|error| format!("{error:#}"));
        if let Some(cause) = cause.as_ref().filter(|cause| **cause != self.last) {
            tracing::warn!("cannot {}, and will try again: {cause:.1000}", self.task);
        }
        self.last = cause.clone().unwrap_or_default();
        cause.is_some()
    }
}

/// For work that ends whenever the guest, its agent or its engine does. `task` completes "cannot".
pub async fn forever<F: Future<Output = Result<()>>>(
    task: &'static str,
    mut work: impl FnMut() -> F,
) {
    let mut failures = FailureLog::new(task);
    // A restored guest is there within moments.
    let mut pause = Duration::from_millis(10);
    loop {
        failures.note(work().await);
        tokio::time::sleep(pause).await;
        pause = RETRY_PAUSE.min(pause * 3 / 2);
    }
}

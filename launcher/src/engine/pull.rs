//! Pulls an image with the engine's own client, which knows its mirrors and credentials.

use std::time::Duration;

use anyhow::{Result, bail};
use slipway_guest::protocol::Health;
use slipway_images::Progress;

use super::EngineApi;
use crate::model::size::Size;
use crate::model::text;

/// Before each further attempt. The engine keeps the layers that it has finished.
const BACKOFF_SECONDS: [u64; 4] = [2, 5, 15, 40];
/// Words of the engines for a failure that another attempt may not meet.
const TRANSIENT: [&str; 15] = [
    "timeout",
    "timed out",
    "deadline exceeded",
    "eof",
    "connection reset",
    "broken pipe",
    "stream error",
    "short read",
    "server misbehaving",
    "temporary failure",
    "too many requests",
    "toomanyrequests",
    "internal server error",
    "bad gateway",
    "service unavailable",
];

fn is_transient(complaint: &str) -> bool {
    let complaint = complaint.to_lowercase();
    TRANSIENT.iter().any(|words| complaint.contains(words))
}

/// The clients show no figures without a terminal, so the guest's own are given.
fn describe(first: &Health, now: &Health) -> String {
    let growth = |of: fn(&Health) -> u64| Size(of(now).saturating_sub(of(first))).roughly();
    let received = growth(|own| own.received_bytes);
    let stored = growth(|own| own.disk_used_bytes);
    format!("{received} received, {stored} stored")
}

impl EngineApi {
    pub async fn pull(&self, name: &str, progress: &dyn Progress) -> Result<()> {
        let title = format!("Pulling {}", name.split('@').next().unwrap_or(name));
        progress.step(&title);
        let mut pauses = BACKOFF_SECONDS.into_iter();
        loop {
            let pull = self.agent.exec(self.engine.client_command(&["pull", name]), |_| {});
            let show = |first: &Health, now: &Health| progress.detail(&describe(first, now));
            let output = self.agent.watching_health(pull, show).await?;
            if output.code == 0 {
                return Ok(());
            }
            let complaint = text::last_lines(&output.stderr, 3);
            let Some(pause) = pauses.next().filter(|_| is_transient(&complaint)) else {
                bail!("the engine says:\n{complaint}");
            };
            progress.step(&format!(
                "{title} again, after: {:.200}",
                text::last_lines(&complaint, 1).trim()
            ));
            tokio::time::sleep(Duration::from_secs(pause)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_that_may_pass_is_tried_again() {
        assert!(is_transient("unexpected status from GET request: 503 Service Unavailable"));
        assert!(is_transient("Error: writing blob: happened during read: unexpected EOF"));
        assert!(!is_transient("Error response from daemon: manifest unknown"));
        assert!(!is_transient("tls: failed to verify certificate: x509: unknown authority"));
    }
}

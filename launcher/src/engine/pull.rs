//! Pulls an image with the engine's own client, which knows its mirrors, and with the user's login.

use std::time::Duration;

use anyhow::{Result, bail};
use slipway_guest::protocol::Health;
use slipway_images::Progress;

use super::{EngineApi, logins};
use crate::agent::Input;
use crate::model::error::{ErrorCode, Failure};
use crate::model::size::Size;
use crate::model::text;

/// The wait before each retry. The engine keeps the layers that it has finished.
const BACKOFF_SECONDS: [u64; 4] = [2, 5, 15, 40];
/// This script reads the client's settings from its input, and keeps them in the guest's memory
/// only during the pull.
const PULL_WITH_LOGIN: &str = r#"settings=$(mktemp -d -p /run); trap 'rm -rf "$settings"' EXIT
    cat >"$settings/config.json"
    DOCKER_CONFIG=$settings REGISTRY_AUTH_FILE=$settings/config.json "$1" pull "$2""#;
const DENIALS: [&str; 4] = ["unauthorized", "denied", "authorization failed", "no basic auth"];
/// Fragments of the engines' messages for errors that are worth a retry.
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

/// The clients print no progress without a terminal, so the guest's counters are shown instead.
fn describe(first: &Health, now: &Health) -> String {
    let growth = |of: fn(&Health) -> u64| Size(of(now).saturating_sub(of(first))).roughly();
    let received = growth(|health| health.received_bytes);
    let stored = growth(|health| health.disk_used_bytes);
    format!("{received} received, {stored} stored")
}

impl EngineApi {
    pub async fn pull(&self, name: &str, progress: &dyn Progress) -> Result<()> {
        let title = format!("Pulling {}", name.split('@').next().unwrap_or(name));
        progress.step(&title);
        let image = name.to_owned();
        let gets_logins = self.gets_logins;
        let look_up = move || if gets_logins { logins::client_settings(&image) } else { Ok(None) };
        let login = tokio::task::spawn_blocking(look_up).await?;
        let hint = match &login {
            Err(cause) => format!("your login could not be read: {cause}"),
            Ok(_) if gets_logins => "if the image is private, run `docker login`".into(),
            Ok(_) => "a sandbox gets none of your logins. If the image is private, write it to a \
                      file with `docker save`, and list that file in `load`"
                .into(),
        };
        let settings =
            login.ok().flatten().map(|settings| settings.to_string()).unwrap_or_default();
        let command = match settings.is_empty() {
            true => self.engine.client_command(&["pull", name]),
            false => self.engine.script(PULL_WITH_LOGIN, &[self.engine.client(), name]),
        };
        let mut pauses = BACKOFF_SECONDS.into_iter();
        loop {
            let pull = self.agent.exec_with(command.clone(), Input::text(&settings), |_| {});
            let show = |first: &Health, now: &Health| progress.detail(&describe(first, now));
            let output = self.agent.watching_health(pull, show).await?;
            if output.code == 0 {
                return Ok(());
            }
            let complaint = text::last_lines(&output.stderr, 3);
            let Some(pause) = pauses.next().filter(|_| is_transient(&complaint)) else {
                let is_denied =
                    DENIALS.iter().any(|words| complaint.to_lowercase().contains(words));
                let cause = format!("the engine says:\n{}", complaint.trim_end());
                let hint = if is_denied { hint.as_str() } else { "" };
                bail!(Failure::new(ErrorCode::PullFailed, cause, hint));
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

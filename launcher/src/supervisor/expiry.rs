//! Ends a sandbox whose command has gone, or that nobody has used for its time to live.

use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::control::{self, Stop};
use super::idle::Sleeper;
use crate::driver;
use crate::engine::EngineApi;
use crate::store::sandbox::{self, Lifetime, SandboxState};

/// A command may change a lifetime, and a timer does not count the time for which the host sleeps.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// Directories do not count, since the mount point of a cache is one. A deletion leaves a device file.
const CHECK_COPY: &str = r#"[[ ! -e $2 ]] || since=(-cnewer "$2")
    changed=$(find "$1" ! -type d "${since[@]}" -print -quit)
    if [[ -z $changed ]]; then echo unchanged; else sync; fi"#;

/// `lock_keeper` gets the command lock, so that no command meets a sandbox that is half gone.
pub async fn end_when_unused(
    sleeper: Sleeper,
    stop: watch::Sender<Option<Stop>>,
    lock_keeper: oneshot::Sender<File>,
) {
    loop {
        let lock = until_expired(&sleeper).await;
        match prepare_to_stop(&sleeper).await {
            Ok(how) => {
                if let Some(lock) = lock {
                    let _ = lock_keeper.send(lock);
                }
                return control::ask_to_stop(&stop, how);
            }
            Err(cause) => tracing::warn!("the sandbox runs on, to keep its changes: {cause:#}"),
        }
        drop(lock);
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// Returns the command lock, unless its file cannot be opened.
async fn until_expired(sleeper: &Sleeper) -> Option<File> {
    let machine = &sleeper.machine;
    let mut last_check = Instant::now();
    let mut time_left = || {
        let idle_time = sleeper.sleep.idle_time();
        if idle_time <= last_check.elapsed() {
            sandbox::note_use(machine, SystemTime::now() - idle_time);
        }
        last_check = Instant::now();
        Lifetime::of(machine).map_or(Duration::ZERO, |lifetime| lifetime.time_left())
    };
    loop {
        let left = time_left();
        if !left.is_zero() {
            tokio::time::sleep(left.min(CHECK_INTERVAL)).await;
            continue;
        }
        let lock = sandbox::lock_when_free(machine).await;
        // The command that had the lock may have used the sandbox, or given it a lifetime.
        if time_left().is_zero() {
            return lock;
        }
    }
}

/// A guest that does not answer may have some too.
async fn may_have_changes(sleeper: &Sleeper) -> bool {
    if !sleeper.record.isolation.is_directory_copied {
        return false;
    }
    let api = EngineApi::of(&sleeper.machine, &sleeper.record);
    let check =
        api.engine.script(CHECK_COPY, &[&sandbox::upper_directory(), &sandbox::prepared_marker()]);
    let answer = timeout(ANSWER_TIMEOUT, api.agent.run(check)).await;
    !matches!(answer, Ok(Ok(said)) if said.trim() == "unchanged")
}

/// Suspends a sandbox whose working copy has changes. Returns how the guest is to stop.
async fn prepare_to_stop(sleeper: &Sleeper) -> Result<Stop> {
    let machine = &sleeper.machine;
    let Some(lifetime) = Lifetime::of(machine) else { return Ok(Stop::AtOnce) };
    if lifetime.state == SandboxState::NeedsReset {
        return Ok(Stop::AtOnce);
    }
    if !may_have_changes(sleeper).await {
        let _ = sandbox::set_lifetime(machine, None);
        return Ok(Stop::AtOnce);
    }
    sandbox::set_lifetime(machine, Some(&lifetime.in_state(SandboxState::Suspended)))?;
    if driver::of(sleeper.record.backend).why_cannot_save().is_none() {
        match sleeper.saver.suspend().await {
            Ok(()) => return Ok(Stop::AtOnce),
            Err(cause) => tracing::warn!("only the sandbox's disk is kept: {cause:#}"),
        }
    }
    Ok(Stop::Cleanly)
}

//! Stops a sandbox whose command has exited, or that has been idle for its time to live.

use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio::time::timeout;

use super::mailbox::Lifecycle;
use crate::driver;
use crate::engine::EngineApi;
use crate::store::sandbox::{self, Lifetime, SandboxState};
use crate::store::{Machine, Record};
use crate::supervisor::blocking;
use crate::supervisor::phase::Stop;
use crate::supervisor::sleep::Sleep;

/// The lifetime is polled, since a command may change it and timers stop while the host sleeps.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// Checks the working copy for changes. Directories are ignored, since a cache's mount point is
/// one. A deletion leaves a whiteout, which is a device file.
const CHECK_COPY: &str = r#"[[ ! -e $2 ]] || since=(-cnewer "$2")
    changed=$(find "$1" ! -type d "${since[@]}" -print -quit)
    if [[ -z $changed ]]; then echo unchanged; else sync; fi"#;

pub struct Expiry {
    pub machine: Machine,
    pub record: Record,
    pub sleep: Sleep,
    pub lifecycle: Lifecycle,
}

/// The lifecycle task gets the command lock, so that no command finds a half-removed sandbox.
pub async fn end_when_unused(expiry: Expiry) {
    loop {
        let lock = until_expired(&expiry).await;
        match prepare_to_stop(&expiry).await {
            Ok(how) => return expiry.lifecycle.expire(how, lock),
            Err(cause) => tracing::warn!("the sandbox runs on, to keep its changes: {cause:#}"),
        }
        drop(lock);
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// Records any use of the sandbox since `last_check`, and returns how long it may still be idle.
async fn time_left(expiry: &Expiry, last_check: &mut Instant) -> Duration {
    let idle_time = expiry.sleep.idle_time();
    let last_use = (idle_time <= last_check.elapsed()).then(|| SystemTime::now() - idle_time);
    *last_check = Instant::now();
    let check = move |machine: &Machine| {
        if let Some(time) = last_use {
            sandbox::note_use(machine, time);
        }
        Lifetime::of(machine).map_or(Duration::ZERO, |lifetime| lifetime.time_left())
    };
    blocking::with_machine(&expiry.machine, check).await.unwrap_or(CHECK_INTERVAL)
}

/// Returns the command lock, unless its file cannot be opened.
async fn until_expired(expiry: &Expiry) -> Option<File> {
    let mut last_check = Instant::now();
    loop {
        let left = time_left(expiry, &mut last_check).await;
        if !left.is_zero() {
            tokio::time::sleep(left.min(CHECK_INTERVAL)).await;
            continue;
        }
        let lock = sandbox::lock_when_free(&expiry.machine).await;
        // The command that had the lock may have used the sandbox, or given it a lifetime.
        if time_left(expiry, &mut last_check).await.is_zero() {
            return lock;
        }
    }
}

/// A guest that does not answer is assumed to have changes.
async fn may_have_changes(expiry: &Expiry) -> bool {
    if !expiry.record.isolation.is_directory_copied {
        return false;
    }
    let api = EngineApi::of(&expiry.machine, &expiry.record);
    let check =
        api.engine.script(CHECK_COPY, &[&sandbox::upper_directory(), &sandbox::prepared_marker()]);
    let answer = timeout(ANSWER_TIMEOUT, api.agent.run(check)).await;
    !matches!(answer, Ok(Ok(said)) if said.trim() == "unchanged")
}

/// Runs on a thread, since the write is synced and that can be slow on a busy disk.
async fn set_lifetime(machine: &Machine, lifetime: Option<Lifetime>) -> Result<()> {
    let write = move |machine: &Machine| sandbox::set_lifetime(machine, lifetime.as_ref());
    blocking::with_machine(machine, write).await?
}

/// Suspends a sandbox whose working copy has changes. Returns how the guest is to stop.
async fn prepare_to_stop(expiry: &Expiry) -> Result<Stop> {
    let machine = &expiry.machine;
    let lifetime = blocking::with_machine(machine, Lifetime::of).await?;
    let Some(lifetime) = lifetime else { return Ok(Stop::AtOnce) };
    if lifetime.state == SandboxState::NeedsReset {
        return Ok(Stop::AtOnce);
    }
    if !may_have_changes(expiry).await {
        let _ = set_lifetime(machine, None).await;
        return Ok(Stop::AtOnce);
    }
    set_lifetime(machine, Some(lifetime.in_state(SandboxState::Suspended))).await?;
    if driver::of(expiry.record.backend).why_cannot_save().is_none() {
        match expiry.lifecycle.suspend().await {
            Ok(()) => return Ok(Stop::AtOnce),
            Err(cause) => tracing::warn!("only the sandbox's disk is kept: {cause:#}"),
        }
    }
    Ok(Stop::Cleanly)
}

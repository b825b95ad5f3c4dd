//! Saves a machine's state, for a snapshot or to suspend it.

use std::time::Duration;

use anyhow::{Result, bail};
use slipway_guest::protocol::{Command, EngineState};
use slipway_images::Progress;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::driver;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::lifecycle::start;
use crate::platform::reporter::Reporter;
use crate::store::snapshot::Snapshot;
use crate::store::{Machine, Record, console};
use crate::supervisor::control::{self, Phases, Request};

const ENGINE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Waits while the guest boots or shuts down, and returns whether it is then running.
pub async fn wait_until_settled(machine: &Machine, record: &Record) -> Result<bool> {
    let mut timer = driver::stall_timer(record);
    let mut phases = Phases::follow(machine).await;
    while machine.try_supervisor_lock()?.is_none() {
        let supervisor = control::status(machine).await.ok().flatten();
        let is_stopping = supervisor.is_none_or(|status| status.phase.is_stopping());
        let health = timeout(timer.limit, Agent::of(machine).health()).await;
        let health = health.ok().and_then(Result::ok);
        let has_started =
            health.as_ref().is_some_and(|health| health.engine != EngineState::Starting);
        if has_started && !is_stopping {
            return Ok(true);
        }
        if timer.has_expired((console::progress(machine), health.map(|health| health.sectors_read)))
        {
            let stage = if is_stopping { "stopped" } else { "started" };
            let cause = format!(
                "the machine has not {stage}, and {}, so it cannot be saved yet",
                timer.complaint()
            );
            bail!(Failure::new(ErrorCode::Unresponsive, cause, machine.hint_for_a_hang()));
        }
        // Only the agent knows when the engine has started, so the wait is short.
        phases.until_change(ENGINE_CHECK_INTERVAL).await;
    }
    Ok(false)
}

/// Runs `sync` in the guest first, so that the disk is as complete as possible without the memory.
pub async fn ask_to_save(machine: &Machine, record: &Record, request: Request) -> Result<()> {
    let agent = Agent::of(machine);
    let sync = Command { argv: vec!["sync".into()], ..Command::default() };
    start::while_alive(machine, driver::stall_timer(record), agent.run(sync)).await?;
    match control::demand(machine, request).await {
        Err(failure) => Err(start::root_cause(machine, failure).await),
        saved => saved,
    }
}

pub async fn save(
    machine: &Machine,
    record: &Record,
    snapshot: &Snapshot,
    reporter: &Reporter,
) -> Result<()> {
    reporter.step("Saving the machine");
    if wait_until_settled(machine, record).await? {
        let saved =
            ask_to_save(machine, record, Request::Snapshot(snapshot.directory().into())).await;
        // The guest may have begun to shut down meanwhile, by itself or because of a signal.
        if saved.is_ok()
            || wait_until_settled(machine, record).await?
            || machine.failure_file().exists()
        {
            return saved;
        }
    }
    snapshot.take_at_rest(machine)
}

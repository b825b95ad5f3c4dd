//! Ends a machine's supervisor, and with it the guest.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use slipway_images::Progress;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::driver;
use crate::engine::EngineApi;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Request, Stop};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns once no supervisor is left, and whether there was one.
pub async fn stop(machine: &Machine, force: bool, reporter: &Reporter) -> Result<bool> {
    if machine.try_supervisor_lock()?.is_some() {
        return Ok(false);
    }
    reporter.step("Stopping the machine");
    halt(machine, force).await?;
    if let Ok(failure) = fs::read_to_string(machine.failure_file()) {
        reporter.say(&format!("warning: {failure}"));
        fs::remove_file(machine.failure_file())?;
    }
    Ok(true)
}

/// The same, without a word.
pub async fn halt(machine: &Machine, force: bool) -> Result<()> {
    let how = if force { Stop::AtOnce } else { Stop::Cleanly };
    let mut has_asked = false;
    // The supervisor cuts the power if the guest stalls, so this wait has an end.
    while machine.try_supervisor_lock()?.is_none() {
        has_asked = has_asked || control::ask(machine, Request::Stop(how)).await.is_ok();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Comes before the guest's power is cut, since what they write outlasts the machine.
pub async fn stop_writers_of_shares(machine: &Machine, reporter: &Reporter) {
    // That cut is also the way out of a guest that hangs.
    if let Ok(Some(record)) = Record::load(machine)
        && let Ok(Ok(_)) = timeout(ANSWER_TIMEOUT, Agent::of(machine).health()).await
    {
        let api = EngineApi::of(machine, &record);
        if !matches!(
            timeout(driver::stall_timer(&record).limit, api.stop_writers_of_shares()).await,
            Ok(Ok(()))
        ) {
            reporter.say(
                "warning: not all containers that write to shared directories could be stopped.",
            );
        }
    }
}

//! Stops a machine's supervisor, and with it the guest.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::{Signal, kill};
use slipway_images::Progress;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::driver;
use crate::engine::EngineApi;
use crate::model::error::{ErrorCode, Failure};
use crate::model::text;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record, last_failure};
use crate::supervisor;
use crate::supervisor::control::{self, Phases, Request, Stop};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a supervisor gets to answer, and then to kill its VMM.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(20);
/// Slightly longer than a container's stop timeout, by the guest's clock.
const SLOW_SHUTDOWN: Duration = Duration::from_secs(12);
const ASK_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until the supervisor has exited. Returns whether one was running.
pub async fn stop(machine: &Machine, force: bool, reporter: &Reporter) -> Result<bool> {
    if machine.try_supervisor_lock()?.is_some() {
        return Ok(false);
    }
    reporter.step("Stopping the machine");
    tokio::select! {
        outcome = halt(machine, force) => outcome?,
        Some(never) = explain_delay(machine, reporter), if !force => never,
    }
    if let Some(failure) = last_failure::read(machine) {
        reporter.say(&format!("warning: {failure}"));
        fs::remove_file(machine.failure_file())?;
    }
    Ok(true)
}

/// Periodically reports what a slow shutdown is waiting for.
async fn explain_delay(machine: &Machine, reporter: &Reporter) -> Option<()> {
    let record = Record::load(machine).ok()??;
    let mut told = String::new();
    loop {
        sleep(SLOW_SHUTDOWN * record.clock_slowdown.0.into()).await;
        let cause = cause_of_delay(machine, &record).await;
        if std::mem::replace(&mut told, cause) != told {
            reporter.say(&format!("note: {told}."));
            reporter.step("Stopping the machine");
        }
    }
}

/// Suggests a forced stop only if the guest does not respond.
async fn cause_of_delay(machine: &Machine, record: &Record) -> String {
    let api = EngineApi::of(machine, record);
    if timeout(ANSWER_TIMEOUT, api.agent.clock(0)).await.is_err() {
        return format!("the guest does not answer; {}", machine.hint_for_a_hang());
    }
    let jobs =
        api.agent.run(api.engine.command(&["systemctl", "list-jobs", "--no-legend", "--plain"]));
    // systemd accepts no new clients late in a shutdown.
    let jobs = timeout(ANSWER_TIMEOUT, jobs).await.ok().and_then(Result::ok).unwrap_or_default();
    let running = jobs.lines().filter(|line| line.trim_end().ends_with("running"));
    let units: Vec<&str> =
        running.filter_map(|line| line.split_whitespace().nth(1)).take(3).collect();
    match &units[..] {
        [] => "the guest is waiting for its containers to stop".into(),
        _ => format!("the guest is waiting for {:.300} to stop", units.join(", ")),
    }
}

/// The same as [`stop`], without messages.
pub async fn halt(machine: &Machine, force: bool) -> Result<()> {
    let how = if force { Stop::AtOnce } else { Stop::Cleanly };
    let mut last_progress = Instant::now();
    let mut has_asked = false;
    let mut has_killed = false;
    let mut phases = Phases::follow(machine).await;
    while machine.try_supervisor_lock()?.is_none() {
        let is_due = !has_asked || last_progress.elapsed() >= ASK_INTERVAL;
        // The supervisor kills a stalled guest itself, so any response counts as progress.
        if is_due
            && control::ask(machine, Request::Stop(how)).await.is_ok()
            && !(force && has_asked)
        {
            has_asked = true;
            last_progress = Instant::now();
        }
        if last_progress.elapsed() > SUPERVISOR_TIMEOUT {
            match control::supervisor_process(machine).await {
                Some(_) if !force => {
                    bail!(control::unresponsive(machine, "the machine's supervisor"))
                }
                Some(process) if !has_killed => kill(process, Signal::SIGKILL)?,
                _ => {
                    let arguments =
                        format!("{} {}", supervisor::ARGUMENT, machine.directory.display());
                    bail!(Failure::new(
                        ErrorCode::Unresponsive,
                        "the machine's supervisor does not exit",
                        format!(
                            "find it with `pgrep -f {}`, and kill it",
                            text::shell_word(&arguments)
                        )
                    ));
                }
            }
            has_killed = true;
            last_progress = Instant::now();
        }
        phases.until_change(ASK_INTERVAL).await;
    }
    Ok(())
}

/// Stops the containers that write to shares before a forced stop, since their files outlast the
/// machine.
pub async fn stop_writers_of_shares(machine: &Machine, reporter: &Reporter) {
    // A hung guest must not block the forced stop.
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

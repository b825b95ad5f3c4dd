//! Asks the guest to power off, and waits for as long as it makes progress.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::vmm::Vmm;
use crate::agent::Agent;
use crate::model::error::{ErrorCode, Failure};
use crate::model::stall_timer::{LIMIT_VARIABLE, StallTimer};
use crate::store::{Machine, console};
use crate::supervisor::blocking;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Caps a shutdown at this many stall timeouts, since a guest that is out of memory prints and
/// writes forever.
const MAX_STALL_LIMITS: u32 = 5;

/// Starts the shutdown. Returns only if it stalls, with a description of the stall.
async fn until_stalled(machine: &Machine, mut timer: StallTimer) -> String {
    let agent = Agent::of(machine);
    let began = Instant::now();
    while !matches!(timeout(ANSWER_TIMEOUT, agent.shut_down()).await, Ok(Ok(()))) {
        if began.elapsed() > timer.limit {
            return format!("the guest did not answer for {} s", timer.limit.as_secs());
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    let progress = |machine: &Machine| {
        let last_write = fs::metadata(machine.written_disk()).and_then(|disk| disk.modified());
        (console::progress(machine), last_write.ok())
    };
    while !timer.has_expired(blocking::with_machine(machine, progress).await.ok()) {
        if began.elapsed() > timer.limit * MAX_STALL_LIMITS {
            let seconds = began.elapsed().as_secs();
            return format!(
                "the guest's shutdown took over {seconds} s (to wait longer, raise {LIMIT_VARIABLE})"
            );
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    format!("the guest's shutdown {}", timer.complaint())
}

/// Kills the VMM if the shutdown stalls, or once `forced` returns.
pub async fn shut_down(
    machine: &Machine,
    mut vmm: Vmm,
    timer: StallTimer,
    unfinished_job: Option<JoinHandle<bool>>,
    forced: impl Future<Output = ()>,
) -> Result<()> {
    tracing::info!("the machine is to stop");
    let clean_shutdown = async {
        // A save continues after its command is interrupted, and must finish before the shutdown
        // begins.
        if let Some(job) = unfinished_job {
            let _ = timeout(timer.limit, job).await;
        }
        until_stalled(machine, timer).await
    };
    let stall = tokio::select! {
        _ = &mut vmm.ended => return Ok(()),
        () = forced => None,
        stall = clean_shutdown => Some(stall),
    };
    vmm.kill_in_time().await?;
    if let Some(stall) = stall {
        let cause = console::explain(machine, &format!("{stall}, so it was powered off by force"));
        bail!(Failure::new(ErrorCode::Unresponsive, cause, ""));
    }
    Ok(())
}

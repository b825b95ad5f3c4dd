//! Stops sandboxes, and keeps the logs of those that have failed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use futures_util::future::join_all;

use super::{egress, logs};
use crate::ops::lifecycle::stop;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::sandbox::Sandbox;
use crate::store::{Machine, egress_log};

/// Stops each machine, and saves its logs if it is paired with a directory.
pub async fn finish(endings: &[(&Machine, Option<PathBuf>)], reporter: &Reporter) -> Result<()> {
    let end = async |(machine, directory): &(&Machine, Option<PathBuf>)| {
        let gathered = if directory.is_some() { logs::gather(machine).await } else { Ok(()) };
        stop::stop_writers_of_shares(machine, reporter).await;
        (gathered, stop::halt(machine, true).await)
    };
    let (gathered, halted): (Vec<_>, Vec<_>) =
        join_all(endings.iter().map(end)).await.into_iter().unzip();
    // The logs are written after all guests have stopped, so that none can plant a symbolic link.
    for ((machine, directory), gathered) in endings.iter().zip(gathered) {
        let Some(directory) = directory else { continue };
        reporter.say(&match gathered.and_then(|()| logs::deliver(machine, directory)) {
            Ok(()) => format!("The sandbox's logs are in {}.", directory.display()),
            Err(error) => {
                format!("warning: cannot write logs to {}: {error:#}", directory.display())
            }
        });
    }
    halted.into_iter().collect()
}

/// Runs `work` in a temporary sandbox, for Slipway's tasks such as preparing a snapshot. `work`
/// returns an exit code.
pub async fn with_sandbox(
    paths: &Paths,
    logs: Option<&Path>,
    reporter: &Reporter,
    work: impl AsyncFnOnce(&Machine) -> Result<u8>,
) -> Result<u8> {
    let sandbox = Sandbox::create(paths)?;
    let outcome = work(&sandbox.machine).await;
    egress::report_refusals(&egress_log::read(&sandbox.machine), "allow_preparing", reporter);
    let logs = logs.filter(|_| !matches!(outcome, Ok(0))).map(PathBuf::from);
    finish(&[(&sandbox.machine, logs)], reporter).await?;
    outcome
}

//! The background process that owns a running machine: its guest, its sockets and its ports.

mod blocking;
pub mod control;
mod control_server;
mod descriptors;
pub mod forward;
mod lifecycle;
mod phase;
mod ports;
mod proxies;
mod retry;
mod services;
mod sleep;
mod sync;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use self::lifecycle::{Lifecycle, Mailbox, Task};
pub use self::ports::{PortStatus, web_ports};
pub use self::proxies::names::NamesStatus;
use crate::driver::Launch;
use crate::platform::logging;
use crate::store::{Machine, Record, last_failure, sandbox};

pub const ARGUMENT: &str = "__supervise";

/// The main function of `slipway __supervise`, whose standard input is the supervisor's lock. A
/// failure is written to a file for the next command.
pub async fn run(machine: &Machine, mut launch: Launch) -> Result<()> {
    // On a full disk the machine runs without its log.
    let _log = logging::trace_to_file(machine.supervisor_log());
    tracing::info!(
        "Slipway {} supervises a guest on {}",
        env!("CARGO_PKG_VERSION"),
        launch.backend
    );
    // The directory is held open, so that no later one gets its inode number.
    let directory = fs::File::open(&machine.directory)?;
    let (mut mailbox, lifecycle) = Mailbox::new();
    let outcome = supervise(machine, &mut launch, &mut mailbox, &lifecycle).await;
    if inode(&machine.directory) != Some(directory.metadata()?.ino()) {
        return outcome;
    }
    machine.remove_sockets();
    if launch.saved.is_some()
        && let Err(cause) = machine.suspend_again()
    {
        tracing::error!("the saved memory is lost: {cause:#}");
    }
    let _ = fs::remove_dir_all(machine.resumed());
    if let Err(failure) = &outcome {
        tracing::error!("{failure:#}");
        let _ = last_failure::write(machine, failure);
    }
    if machine.policy.is_temporary {
        // Without the lock, the removal could hit a new sandbox of the same name.
        let command_lock = match mailbox.into_command_lock() {
            Some(lock) => Some(lock),
            None => machine.try_command_lock()?,
        };
        if command_lock.is_some() && !sandbox::is_kept(machine) {
            sandbox::remove(machine);
        }
    }
    outcome
}

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.ino())
}

async fn supervise(
    machine: &Machine,
    launch: &mut Launch,
    mailbox: &mut Mailbox,
    lifecycle: &Lifecycle,
) -> Result<()> {
    let record = &Record::load(machine)?.context("the machine does not exist")?;
    // This path still works after an upgrade has replaced the program.
    if cfg!(target_os = "linux") {
        launch.helper = "/proc/self/exe".into();
    }
    machine.sweep_layers();
    let (sleep, clock) = services::start(machine, record, launch, lifecycle)?;
    Task { machine, record, launch, mailbox, sleep, clock }.run().await
}

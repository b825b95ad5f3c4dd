//! Saves a machine into a snapshot, or into its suspension.

use anyhow::Result;
use slipway_guest::protocol::Command;
use slipway_images::Progress;

use super::start;
use crate::agent::Agent;
use crate::driver;
use crate::platform::reporter::Reporter;
use crate::store::snapshot::Snapshot;
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Request};

/// The guest syncs first, so that its disk alone holds as much as it can.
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
    if machine.try_supervisor_lock()?.is_some() {
        return snapshot.take_at_rest(machine);
    }
    ask_to_save(machine, record, Request::Snapshot(snapshot.directory().into())).await
}

//! Updates a sandbox's guest after it was resumed from another machine's memory.

use anyhow::Result;
use russh::keys::ssh_key::LineEnding;
use slipway_guest::boot::ANYONES_OVERLAY;
use slipway_guest::protocol::Identity;

use crate::agent::Agent;
use crate::engine::EngineApi;
use crate::store::{Keys, Machine, Record};

/// Overlayfs caches failed lookups in the host's directory. A remount drops those negative
/// dentries. The overlay is at $1 if that exists, and else at $2.
const FORGET_NAMES: &str =
    r#"[[ -d $1 ]] || shift; mount --options-source disable -o remount "$1""#;

/// A fork would otherwise keep its source's machine ID and SSH host key, even after a reboot.
pub async fn give_identity(machine: &Machine) -> Result<()> {
    let keys = Keys::of(machine)?;
    let host_key = keys.host.to_openssh(LineEnding::LF)?.to_string();
    Agent::of(machine).give_identity(Identity { machine_id: keys.machine_id()?, host_key }).await
}

/// Updates a resumed guest. It does nothing unless the machine is a sandbox.
pub async fn settle(machine: &Machine, record: &Record) -> Result<()> {
    if record.isolation.is_directory_copied {
        let directory = record.isolation.directory.to_string_lossy();
        let EngineApi { agent, engine, .. } = EngineApi::of(machine, record);
        agent.run(engine.script(FORGET_NAMES, &[ANYONES_OVERLAY, &directory])).await?;
    }
    if machine.policy.may_be_a_fork { give_identity(machine).await } else { Ok(()) }
}

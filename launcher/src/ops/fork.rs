//! Starts a sandbox from a snapshot of another.

use std::fs;

use anyhow::Result;
use russh::keys::ssh_key::LineEnding;
use slipway_guest::protocol::Command;

use super::Slipway;
use super::resolve::ResolvedConfig;
use super::up::{self, Occasion};
use crate::agent::Agent;
use crate::driver;
use crate::store::snapshot::Snapshot;
use crate::store::{Keys, Machine, Record};

/// Takes a machine ID and a host key. The ID comes last, since it says that both are there.
const TAKE_IDENTITY: &str = r#"read -r id </etc/machine-id; key=/etc/ssh/ssh_host_ed25519_key
    if [ "$id" != "$1" ]; then
        umask 077; printf %s "$2" >"$key.$$"; mv "$key.$$" "$key"; echo "$1" >/etc/machine-id
    fi"#;
/// The overlay has cached which names the host's directory lacked. Linux drops that at a remount.
const FORGET_NAMES: [&str; 5] = ["mount", "--options-source", "disable", "-o", "remount"];

fn command(words: &[&str]) -> Command {
    Command { argv: words.iter().copied().map(String::from).collect(), ..Command::default() }
}

/// A guest that has gone on from another's memory has that one's identity, also after it reboots.
pub async fn give_identity(machine: &Machine) -> Result<()> {
    let keys = Keys::of(machine)?;
    let (id, key) = (keys.machine_id()?, keys.host.to_openssh(LineEnding::LF)?);
    Agent::of(machine).run(command(&["sh", "-ec", TAKE_IDENTITY, "sh", &id, &key])).await.map(drop)
}

/// For a guest that has been resumed. It does nothing unless that is a sandbox's.
pub async fn settle(machine: &Machine, record: &Record) -> Result<()> {
    if record.isolation.is_directory_copied {
        let directory = record.isolation.directory.to_string_lossy();
        Agent::of(machine).run(command(&[&FORGET_NAMES[..], &[&directory]].concat())).await?;
    }
    if machine.is_sandbox { give_identity(machine).await } else { Ok(()) }
}

impl Slipway {
    /// Makes the stopped `machine` a copy of `snapshot` under the rules of `resolved`, with a new identity.
    pub(super) fn install_fork(
        &self,
        snapshot: &Snapshot,
        machine: &Machine,
        resolved: &ResolvedConfig,
    ) -> Result<()> {
        let mut record = snapshot.record(machine)?;
        record.isolation = resolved.isolation.clone();
        let features = driver::of(record.backend).features();
        snapshot.install(machine, &record, features, true, &self.reporter)?;
        Ok(fs::remove_file(Keys::host_key_file(machine))?)
    }

    /// Boots its disk if the host refuses its memory.
    pub(super) async fn start_fork(
        &self,
        machine: &Machine,
        resolved: &ResolvedConfig,
    ) -> Result<Record> {
        let Self { paths, reporter, .. } = self;
        let start = || up::bring_up(machine, paths, resolved, Occasion::Up, reporter);
        match start().await {
            Err(cause) if machine.suspension().exists() => {
                let cause = cause.root_cause();
                reporter.say(&format!(
                    "warning: the sandbox boots, since it cannot be resumed: {cause}"
                ));
                machine.suspension().0.clear()?;
                start().await
            }
            outcome => outcome,
        }
    }
}

//! What a sandbox's guest must be told when it has gone on from another's memory.

use anyhow::Result;
use russh::keys::ssh_key::LineEnding;
use slipway_guest::protocol::Command;

use crate::agent::Agent;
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

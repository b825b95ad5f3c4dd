//! The throwaway machines of `run`, and the snapshots that they are forked from.
//!
//! A sandbox lasts while its command holds the machine's lock. If the command is killed, the
//! supervisor sees the lock come free, and removes it.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::snapshot::Snapshot;
use super::{CommandLock, Machine, SANDBOXES};
use crate::platform::atomic_dir::AtomicDir;
use crate::platform::files;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;

const PREPARED: &str = ".prepared";
const LOCKS: [&str; 2] = ["supervisor", "command"];

pub struct Sandbox {
    pub machine: Machine,
    _lock: File,
}

/// Those with a dot are ours in another way.
fn names_in(directory: PathBuf) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.contains('.'))
}

impl Sandbox {
    pub fn create(paths: &Paths) -> Result<Self> {
        let all = paths.machines.join(SANDBOXES);
        // What a crash of the host has left, or a command that was killed before its machine started.
        for other in names_in(all.clone()).map(|name| Machine::sandbox_at(all.join(name))) {
            if let Some(_command) = other.try_command_lock()?
                && let Some(_supervisor) = other.try_supervisor_lock()?
            {
                remove(&other);
            }
        }
        let machine = Machine::sandbox_at(all.join(format!("{:08x}", getrandom::u32()?)));
        machine.check_socket_paths()?;
        let lock = machine.try_command_lock()?.context("two sandboxes drew one name")?;
        files::create_private_directory(&machine.directory)?;
        Ok(Self { machine, _lock: lock })
    }
}

/// Its machine must have stopped.
impl Drop for Sandbox {
    fn drop(&mut self) {
        remove(&self.machine);
    }
}

pub async fn until_abandoned(machine: &Machine) {
    if let Ok(Ok(lock)) = machine.lock_file("command").map(File::open) {
        let _ = tokio::task::spawn_blocking(move || lock.lock()).await;
    }
}

pub fn remove(machine: &Machine) {
    let _ = machine.remove_directory();
    LOCKS
        .iter()
        .flat_map(|purpose| machine.lock_file(purpose))
        .for_each(|lock| drop(fs::remove_file(lock)));
}

/// The snapshot for sandboxes with one `key`, to which only the holder of this value has access.
pub struct Prepared {
    pub snapshot: Snapshot,
    _lock: CommandLock,
}

impl Prepared {
    pub fn keys(paths: &Paths) -> impl Iterator<Item = String> {
        names_in(paths.machines.join(PREPARED))
    }

    pub fn peek(paths: &Paths, key: &str) -> Snapshot {
        Snapshot(AtomicDir(paths.machines.join(PREPARED).join(key)))
    }

    pub async fn hold(paths: &Paths, key: &str, reporter: &Reporter) -> Result<Self> {
        let snapshot = Self::peek(paths, key);
        let lock = Machine::sandbox_at(snapshot.directory().into()).lock(reporter).await?;
        Ok(Self { snapshot, _lock: lock })
    }
}

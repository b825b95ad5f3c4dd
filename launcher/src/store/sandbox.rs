//! Throwaway machines, and the snapshots that they are forked from.
//!
//! A sandbox lasts while its command holds the machine's lock, and then for as long as its
//! [`Lifetime`] says, if it has one. So the supervisor removes that of a command which is killed.
//! A sandbox is removed only by the holder of that lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use slipway_guest::boot::DATA_DISK;

use super::snapshot::Snapshot;
use super::{CommandLock, LOCK_DIRECTORY, Machine};
use crate::config::values::Name;
use crate::model::error::Failure;
use crate::model::text;
use crate::platform::files;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;

/// These are next to the machines' directories, whose names have no dot.
const NAMELESS: &str = ".run";
const NAMED: &str = ".sandboxes";
const PREPARED: &str = ".prepared";
const LOCKS: [&str; 3] = ["supervisor", "activity", "command"];
const LIFETIME_FORMAT: u32 = 1;
const LOCK_RETRY_PAUSE: Duration = Duration::from_millis(10);

/// The state of a named sandbox. A sandbox that is not running is kept until it is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    /// The sandbox runs until it has been idle for its time to live.
    #[default]
    Running,
    /// The sandbox expired with changes in its working copy. The next command for it resumes it.
    Suspended,
    /// A reset failed or was interrupted. The sandbox can only be reset or deleted.
    NeedsReset,
}

/// `sandbox.json`, which a named sandbox gets once it is ready. Times are in seconds since 1970.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lifetime {
    format: u32,
    pub created: u64,
    /// When the sandbox expires, unless it is used before then.
    pub expires: u64,
    pub parent: Option<Name>,
    /// The allowed idle time, in seconds. Older releases did not store it.
    #[serde(default)]
    time_to_live: Option<u64>,
    #[serde(default)]
    pub state: SandboxState,
}

fn seconds_since_1970(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn now() -> u64 {
    seconds_since_1970(SystemTime::now())
}

impl Lifetime {
    pub fn from_now(time_to_live: Duration, parent: Option<Name>) -> Self {
        let created = now();
        Self {
            format: LIFETIME_FORMAT,
            created,
            expires: created.saturating_add(time_to_live.as_secs()),
            parent,
            time_to_live: Some(time_to_live.as_secs()),
            state: SandboxState::Running,
        }
    }

    /// How long the sandbox may be idle.
    pub fn time_to_live(&self) -> Duration {
        Duration::from_secs(self.time_to_live.unwrap_or(self.expires.saturating_sub(self.created)))
    }

    /// Returns the lifetime of a running sandbox whose idle time starts now.
    pub fn renewed(&self, time_to_live: Duration) -> Self {
        Self { created: self.created, ..Self::from_now(time_to_live, self.parent.clone()) }
    }

    pub fn in_state(&self, state: SandboxState) -> Self {
        Self { state, ..self.clone() }
    }

    /// How much longer the guest may run.
    pub fn time_left(&self) -> Duration {
        match self.state {
            SandboxState::Running => Duration::from_secs(self.expires.saturating_sub(now())),
            SandboxState::Suspended | SandboxState::NeedsReset => Duration::ZERO,
        }
    }

    pub fn check_format(&self) -> Result<()> {
        let format = self.format;
        ensure!(format <= LIFETIME_FORMAT, Failure::newer_format("the sandbox", format));
        Ok(())
    }

    pub fn of(machine: &Machine) -> Option<Self> {
        let mut lifetime: Self =
            serde_json::from_slice(&fs::read(machine.lifetime_file()).ok()?).ok()?;
        let time_to_live = lifetime.time_to_live().as_secs();
        lifetime.time_to_live = Some(time_to_live);
        if let Ok(used) = fs::metadata(machine.last_use_file()).and_then(|file| file.modified()) {
            let after_use = seconds_since_1970(used).saturating_add(time_to_live);
            lifetime.expires = lifetime.expires.max(after_use);
        }
        Some(lifetime)
    }
}

/// The caller must hold the command lock. With no lifetime, the sandbox is removed when that lock
/// is released.
pub fn set_lifetime(machine: &Machine, lifetime: Option<&Lifetime>) -> Result<()> {
    let file = machine.lifetime_file();
    match lifetime {
        Some(lifetime) => files::replace(&file, &serde_json::to_vec(lifetime)?),
        None if file.exists() => Ok(fs::remove_file(file)?),
        None => Ok(()),
    }
}

/// Records the last use as a file's modification time, which needs no lock and no sync.
pub fn note_use(machine: &Machine, time: SystemTime) {
    if machine.sandbox_name().is_some() {
        let _ = File::create(machine.last_use_file()).and_then(|file| file.set_modified(time));
    }
}

/// Whether the sandbox is kept although it has no supervisor.
pub fn is_kept(machine: &Machine) -> bool {
    Lifetime::of(machine).is_some_and(|lifetime| lifetime.state != SandboxState::Running)
}

/// Where the guest's overlay keeps what has been written to a working copy.
pub fn upper_directory() -> String {
    format!("{DATA_DISK}/copy/upper")
}

/// A marker file in the guest. Older files in the upper directory were written by `provision`.
pub fn prepared_marker() -> String {
    format!("{DATA_DISK}/copy/prepared")
}

/// Lists the sandboxes or snapshots in `directory`. Names with a dot are auxiliary files.
fn names_in(directory: PathBuf) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.contains('.'))
}

impl Machine {
    pub fn named_sandbox(paths: &Paths, name: &Name) -> Self {
        Self::sandbox_at(paths.machines.join(NAMED).join(&name.0))
    }

    pub fn named_sandboxes(paths: &Paths) -> impl Iterator<Item = Self> {
        let all = paths.machines.join(NAMED);
        names_in(all.clone()).map(move |name| Self::sandbox_at(all.join(name)))
    }

    pub fn sandbox_name(&self) -> Option<Name> {
        let is_named = self.directory.parent()?.ends_with(NAMED);
        self.directory.file_name().filter(|_| is_named)?.to_str()?.parse().ok()
    }

    /// The file that says why a sandbox of this name last stopped unexpectedly. It outlives the
    /// sandbox's directory.
    pub fn last_failure_file(&self) -> PathBuf {
        self.directory.with_extension("failure")
    }

    fn lifetime_file(&self) -> PathBuf {
        self.directory.join("sandbox.json")
    }

    fn last_use_file(&self) -> PathBuf {
        self.directory.join("last-use")
    }

    /// Returns the sandbox command that is closest to a machine's `subcommand`.
    pub(super) fn sandbox_command(&self, subcommand: &str) -> String {
        let (verb, rest) = subcommand.split_at(subcommand.find(' ').unwrap_or(subcommand.len()));
        let line = match (verb, self.sandbox_name()) {
            ("restart" | "up", Some(name)) if rest.is_empty() => format!("sandbox reset {name}"),
            ("restart" | "up", Some(_)) => format!("sandbox create NAME{rest}"),
            ("restart" | "up", None) => format!("run{rest}"),
            ("ssh", Some(name)) => format!("sandbox exec {name}{rest}"),
            ("logs", Some(_)) => {
                return format!("less {}", text::shell_word(&self.console_log().to_string_lossy()));
            }
            ("ssh" | "logs", None) => "run --logs DIRECTORY".into(),
            (_, Some(name)) => format!("sandbox delete {name}"),
            // All of a nameless sandbox's state comes from its prepared snapshot.
            (_, None) => "image prune".into(),
        };
        format!("slipway {line}")
    }
}

/// Removes sandboxes left by a host crash, or by killing both a command and its supervisor.
pub fn sweep(paths: &Paths) -> Result<()> {
    let places = [NAMELESS, NAMED].map(|name| paths.machines.join(name));
    // A command takes its lock before it creates the directory, and removes the lock file last.
    let locked = |place: &PathBuf| -> BTreeSet<PathBuf> {
        let locks = fs::read_dir(place.join(LOCK_DIRECTORY)).into_iter().flatten().flatten();
        let names = locks.map(|lock| PathBuf::from(lock.file_name()).with_extension(""));
        names
            .chain(names_in(place.clone()).map(PathBuf::from))
            .map(|name| place.join(name))
            .collect()
    };
    for other in places.iter().flat_map(locked).map(Machine::sandbox_at) {
        if let Some(_command) = other.try_command_lock()?
            && !is_kept(&other)
            && let Some(_supervisor) = other.try_supervisor_lock()?
        {
            remove(&other);
        }
    }
    Ok(())
}

/// A sandbox whose lock this command holds. Dropping the value removes a sandbox that has no
/// lifetime, so the machine must have stopped by then.
pub struct Sandbox {
    pub machine: Machine,
    _lock: CommandLock,
}

impl Sandbox {
    pub fn create(paths: &Paths) -> Result<Self> {
        sweep(paths)?;
        loop {
            let name = format!("{:08x}", getrandom::u32()?);
            let machine = Machine::sandbox_at(paths.machines.join(NAMELESS).join(name));
            // Another command's sweep may have taken the new lock first.
            if let Some(lock) = machine.try_command_lock()? {
                let sandbox = Self { machine, _lock: CommandLock { _activity: None, _lock: lock } };
                sandbox.make_directory()?;
                return Ok(sandbox);
            }
        }
    }

    /// Locks the named sandbox, which need not exist.
    pub async fn hold(paths: &Paths, name: &Name, reporter: &Reporter) -> Result<Self> {
        sweep(paths)?;
        let machine = Machine::named_sandbox(paths, name);
        Ok(Self { _lock: machine.lock(reporter).await?, machine })
    }

    pub fn make_directory(&self) -> Result<()> {
        let _ = fs::remove_file(self.machine.last_failure_file());
        files::create_private_directory(&self.machine.directory)?;
        Ok(self.machine.link_sockets()?)
    }

    /// With no lifetime, the sandbox is removed when this command ends.
    pub fn set_lifetime(&self, lifetime: Option<&Lifetime>) -> Result<()> {
        set_lifetime(&self.machine, lifetime)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let is_running = matches!(self.machine.try_supervisor_lock(), Ok(None));
        let goes_on = is_running && Lifetime::of(&self.machine).is_some();
        if !goes_on && !is_kept(&self.machine) {
            remove(&self.machine);
        }
    }
}

/// Takes the command lock as soon as no command has it. `None` if its file cannot be opened.
pub async fn lock_when_free(machine: &Machine) -> Option<File> {
    loop {
        let machine = machine.clone();
        let wait_and_try = move || {
            if let Ok(Ok(lock)) = machine.lock_file("command").map(File::open) {
                let _ = lock.lock();
            }
            machine.try_command_lock()
        };
        match tokio::task::spawn_blocking(wait_and_try).await.ok()? {
            Ok(None) => tokio::time::sleep(LOCK_RETRY_PAUSE).await,
            outcome => return outcome.ok().flatten(),
        }
    }
}

/// Removes a sandbox. The caller must hold the command lock. That lock's file is removed last, so
/// the next holder finds nothing.
pub fn remove(machine: &Machine) {
    if machine.sandbox_name().is_some() {
        let _ = fs::rename(machine.failure_file(), machine.last_failure_file());
    }
    let _ = machine.remove_directory();
    for lock in LOCKS.iter().flat_map(|purpose| machine.lock_file(purpose)) {
        let _ = fs::remove_file(lock);
    }
}

/// The prepared snapshot for sandboxes with one `key`. This value holds its lock.
pub struct Prepared {
    pub snapshot: Snapshot,
    _lock: CommandLock,
}

impl Prepared {
    pub fn keys(paths: &Paths) -> impl Iterator<Item = String> {
        names_in(paths.machines.join(PREPARED))
    }

    pub fn peek(paths: &Paths, key: &str) -> Snapshot {
        Snapshot::at(paths.machines.join(PREPARED).join(key))
    }

    pub async fn hold(paths: &Paths, key: &str, reporter: &Reporter) -> Result<Self> {
        let snapshot = Self::peek(paths, key);
        let lock = Machine::sandbox_at(snapshot.directory().into()).lock(reporter).await?;
        Ok(Self { snapshot, _lock: lock })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_use_puts_off_the_end_of_a_lifetime_that_an_older_slipway_has_stored() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine::sandbox_at(root.path().join(NAMED).join("one"));
        let stored = br#"{"format":1,"created":1000,"expires":1060,"parent":null}"#;
        files::replace(&machine.lifetime_file(), stored).unwrap();
        assert!(Lifetime::of(&machine).unwrap().time_left().is_zero() && !is_kept(&machine));
        note_use(&machine, UNIX_EPOCH + Duration::from_secs(5000));
        let lifetime = Lifetime::of(&machine).unwrap();
        assert_eq!((lifetime.expires, lifetime.time_to_live().as_secs()), (5060, 60));
    }

    #[test]
    fn a_hint_for_a_sandbox_names_a_command_that_does_what_it_says() {
        let [nameless, named] =
            [NAMELESS, NAMED].map(|parent| Machine::sandbox_at([parent, "one"].iter().collect()));
        assert_eq!(nameless.command("restart --memory 8"), "slipway run --memory 8");
        assert!(!nameless.hint_for_a_hang().contains('`'));
        assert_eq!(named.command("ssh -- id"), "slipway sandbox exec one -- id");
        assert_eq!(named.hint_for_a_hang(), "`slipway sandbox reset one` starts it afresh");
    }
}

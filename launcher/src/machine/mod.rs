//! A machine's directory, and what is stored in it.

mod boot_files;
pub mod console;
mod disk;
mod keys;
mod narrowing;
mod record;
pub mod snapshot;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use slipway_images::Progress;

pub use self::boot_files::write_initramfs;
pub use self::keys::Keys;
pub use self::record::{ClusterRecord, Record};
use crate::activity::{Activity, ActivityFile};
use crate::agent::Agent;
use crate::config::Size;
use crate::config::values::Name;
use crate::engine::{CONTAINERD_SOCKET, DOCKER_SOCKET};
use crate::error::FULL_DISK_CURE;
use crate::files;
use crate::host::MAX_SOCKET_PATH;
use crate::paths::Paths;
use crate::ui::Ui;

pub const DEFAULT_PROFILE: &str = "default";
/// Beside the machines' directories, none of which has a dot.
pub const SANDBOXES: &str = ".run";
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Machine {
    pub profile: Name,
    pub directory: PathBuf,
}

/// Keeps other commands from changing a machine.
pub struct CommandLock {
    /// Dropped first, so that the next holder finds it free.
    _activity: Option<Arc<ActivityFile>>,
    _lock: File,
}

macro_rules! files_in_directory {
    ($($(#[$meta:meta])* $method:ident = $name:literal;)*) => {
        $($(#[$meta])* pub fn $method(&self) -> PathBuf {
            self.directory.join($name)
        })*
    };
}

impl Machine {
    pub fn new(paths: &Paths, profile: Name) -> Self {
        Self { directory: paths.machines.join(&profile.0), profile }
    }

    pub fn all(paths: &Paths) -> Vec<Self> {
        let entries = fs::read_dir(&paths.machines).into_iter().flatten().flatten();
        let mut names: Vec<Name> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        names
            .into_iter()
            .map(|name| Self::new(paths, name))
            .filter(|machine| machine.record_file().exists())
            .collect()
    }

    files_in_directory! {
        record_file = "machine.json";
        /// The data disk, unless it has layers.
        raw_disk = "data.img";
        /// The saved guest that the running one has gone on from.
        resumed = "resumed";
        /// The only one that the VMM may write, and empty but during a save.
        saving = "saving";
        snapshots = "snapshots";
        initramfs = "initramfs";
        kubeconfig = "kubeconfig";
        /// The namespaces that the user had set in our contexts, while those are gone.
        namespaces = "namespaces.json";
        console_log = "console.log";
        supervisor_log = "supervisor.log";
        /// Why the machine last stopped without being asked to.
        failure_file = "failure.txt";
        control_socket = "control.sock";
    }

    /// It is thrown away when its command ends, and is in none of the user's files.
    pub fn is_sandbox(&self) -> bool {
        self.directory.with_file_name("").ends_with(SANDBOXES)
    }

    pub fn agent(&self) -> Agent {
        Agent { socket: self.directory.join("agent.sock") }
    }

    pub fn docker_host(&self) -> String {
        self.socket_url(DOCKER_SOCKET)
    }

    pub fn socket_url(&self, name: &str) -> String {
        format!("unix://{}", self.directory.join(name).display())
    }

    /// The guest's host name, and the name of its contexts.
    pub fn name(&self) -> String {
        if self.profile.0 == DEFAULT_PROFILE {
            "slipway".into()
        } else {
            format!("slipway-{}", self.profile)
        }
    }

    /// The command line that runs `subcommand` on this machine.
    pub fn command(&self, subcommand: &str) -> String {
        if self.is_sandbox() {
            return match subcommand.strip_prefix("restart") {
                Some(flags) => format!("slipway run{flags}"),
                None => "slipway run --logs DIRECTORY".into(),
            };
        }
        let profile = if self.profile.0 == DEFAULT_PROFILE {
            String::new()
        } else {
            format!(" --profile {}", self.profile)
        };
        format!("slipway{profile} {subcommand}")
    }

    pub fn check_socket_paths(&self) -> Result<()> {
        // No socket has a longer name.
        let socket = self.directory.join(CONTAINERD_SOCKET);
        let length = socket.as_os_str().len();
        ensure!(
            length <= MAX_SOCKET_PATH,
            "the socket path {} has {length} bytes, and the system allows {MAX_SOCKET_PATH}; set \
             SLIPWAY_HOME to a shorter directory, or use a shorter profile name",
            socket.display()
        );
        ensure!(
            !socket.to_string_lossy().contains(['%', '?', '#']),
            "Docker's clients read {} as a URL, where %, ? and # are not plain text; set \
             SLIPWAY_HOME to a directory without them",
            self.docker_host()
        );
        Ok(())
    }

    /// Lock files lie beside the directory, so that they outlast its deletion.
    fn lock_path(&self, purpose: &str) -> PathBuf {
        let name = self.directory.file_name().unwrap_or_default().display();
        self.directory.with_file_name(".locks").join(format!("{name}.{purpose}"))
    }

    pub fn lock_file(&self, purpose: &str) -> Result<PathBuf> {
        let path = self.lock_path(purpose);
        files::create_private_directory(&path.with_file_name("")).map(|()| path)
    }

    /// What the command that is changing this machine is doing.
    pub fn activity(&self) -> Option<Activity> {
        Activity::read(&self.lock_path("activity"))
    }

    /// Waits until no other command is changing this machine, and then shows others the steps of `ui`.
    pub async fn lock(&self, ui: &Ui) -> Result<CommandLock> {
        let mut awaited = None;
        loop {
            if let Some(lock) = self.try_command_lock()? {
                let activity = ActivityFile::create(&self.lock_path("activity")).ok().map(Arc::new);
                activity.iter().for_each(|file| ui.publish_to(file));
                return Ok(CommandLock { _activity: activity, _lock: lock });
            }
            let Activity { command, step, .. } = self.activity().unwrap_or_else(|| Activity {
                command: awaited.clone().unwrap_or("another slipway command".into()),
                ..Activity::default()
            });
            if awaited.as_ref() != Some(&command) {
                ui.step(&format!("Waiting for {command} on this machine"));
            }
            step.inspect(|step| ui.detail(&format!("its step: {step}")));
            awaited = Some(command);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub fn try_command_lock(&self) -> Result<Option<File>> {
        files::try_lock(&self.lock_file("command")?)
    }

    /// The lock that a supervisor holds for its whole life. `None` while one does.
    pub fn try_supervisor_lock(&self) -> Result<Option<File>> {
        files::try_lock(&self.lock_file("supervisor")?)
    }
}

/// Fails if the file system of `path` is as good as full.
pub fn check_free_space(path: &Path) -> Result<()> {
    let Ok(space) = nix::sys::statvfs::statvfs(path) else { return Ok(()) };
    #[allow(clippy::useless_conversion, reason = "macOS counts blocks in 32 bits")]
    let free = u64::from(space.blocks_available()) * space.fragment_size();
    ensure!(
        space.blocks() == 0 || free >= LEAST_FREE_BYTES,
        "only {} is free at {}. {FULL_DISK_CURE}",
        Size(free).roughly(),
        path.display()
    );
    Ok(())
}

//! A machine's directory, and what is stored in it.

mod boot_files;
pub mod console;
mod keys;
mod record;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use slipway_images::Progress;

pub use self::boot_files::write_initramfs;
pub use self::keys::Keys;
pub use self::record::{ClusterRecord, Record};
use crate::agent::Agent;
use crate::config::Size;
use crate::config::values::Name;
use crate::engine::{CONTAINERD_SOCKET, DOCKER_SOCKET};
use crate::error::{FULL_DISK_CURE, bad_input};
use crate::files;
use crate::host::MAX_SOCKET_PATH;
use crate::paths::Paths;

pub const DEFAULT_PROFILE: &str = "default";
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Machine {
    pub profile: Name,
    pub directory: PathBuf,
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
        data_disk = "data.img";
        initramfs = "initramfs";
        kubeconfig = "kubeconfig";
        console_log = "console.log";
        supervisor_log = "supervisor.log";
        /// Why the machine last stopped without being asked to.
        failure_file = "failure.txt";
        control_socket = "control.sock";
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
    fn lock_file(&self, purpose: &str) -> Result<PathBuf> {
        let directory = self.directory.with_file_name(".locks");
        files::create_private_directory(&directory)?;
        Ok(directory.join(format!("{}.{purpose}", self.profile)))
    }

    /// Waits until no other command is changing this machine.
    pub async fn lock(&self, progress: &dyn Progress) -> Result<File> {
        let (path, mut has_said) = (self.lock_file("command")?, false);
        loop {
            if let Some(lock) = files::try_lock(&path)? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut has_said, true) {
                progress.step("Waiting for another slipway command on this machine");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// The lock that a supervisor holds for its whole life. `None` while one does.
    pub fn try_supervisor_lock(&self) -> Result<Option<File>> {
        files::try_lock(&self.lock_file("supervisor")?)
    }

    pub fn check_disk_size(&self, bytes: u64) -> Result<()> {
        let current = fs::metadata(self.data_disk()).map_or(0, |disk| disk.len());
        if bytes < current {
            bad_input!(
                "the data disk is {} and cannot shrink to {}; keep `disk` at that or more, or \
                 start afresh with `{}`",
                Size(current),
                Size(bytes),
                self.command("delete")
            );
        }
        Ok(())
    }

    /// Creates the sparse data disk, or grows it. The guest formats it or grows its file system.
    pub fn prepare_data_disk(&self, bytes: u64, is_new: bool) -> Result<()> {
        let path = self.data_disk();
        if !is_new && !path.exists() {
            bail!(
                "the data disk {} is missing; put it back, or start afresh with `{}`",
                path.display(),
                self.command("delete")
            );
        }
        let disk = File::options().create(true).append(true).open(&path);
        disk.and_then(|disk| disk.set_len(bytes)).with_context(|| {
            format!("cannot make {} a sparse file of {}", path.display(), Size(bytes))
        })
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

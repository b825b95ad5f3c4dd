//! A machine's directory, and what is stored in it.

pub mod authority;
pub mod binds;
pub mod caches;
pub mod console;
mod disk;
pub mod egress_log;
mod keys;
pub mod last_failure;
pub mod layers;
pub mod loaded;
mod narrowing;
pub mod pins;
mod policy;
mod profiles;
mod record;
pub mod sandbox;
pub mod snapshot;
pub mod socket_grants;

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sha2::{Digest, Sha256};
use slipway_images::Progress;

pub use self::keys::Keys;
pub use self::policy::Policy;
pub use self::record::{Addons, ClusterRecord, Record, SavedCluster};
use crate::config::cluster::plan::DEFAULT_NAME;
use crate::config::values::Name;
use crate::model::error::{ErrorCode, FULL_DISK_HINT, Failure};
use crate::model::size::Size;
use crate::model::text;
use crate::platform::activity::{Activity, ActivityFile};
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::platform::{files, socket_links};

/// The profile of commands that name none.
pub const DEFAULT_PROFILE: &str = "default";
/// Sockets in a machine's directory.
pub const DOCKER_SOCKET: &str = "docker.sock";
pub const CONTAINERD_SOCKET: &str = "containerd.sock";
pub const BUILDKIT_SOCKET: &str = "buildkit.sock";
const LOCK_DIRECTORY: &str = ".locks";
const RECORD_FILE: &str = "machine.json";
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug)]
pub struct Machine {
    pub profile: Name,
    pub directory: PathBuf,
    pub policy: Policy,
    /// The profile that may have been meant, if this one does not exist.
    pub similar_profile: Option<Name>,
    /// Operations must neither wake the machine nor keep it awake.
    pub is_left_to_sleep: bool,
}

/// Prevents other commands from changing a machine.
pub struct CommandLock {
    /// Dropped before the lock, so that the next lock holder finds the activity file free.
    _activity: Option<Arc<ActivityFile>>,
    _lock: File,
}

macro_rules! files_in_directory {
    ($($(#[$meta:meta])* $method:ident = $name:expr;)*) => {
        $($(#[$meta])* pub fn $method(&self) -> PathBuf {
            self.directory.join($name)
        })*
    };
}

impl Machine {
    pub fn new(paths: &Paths, profile: Name) -> Self {
        let similar_profile = profiles::similar(paths, &profile);
        Self { similar_profile, ..Self::of_known_profile(paths, profile) }
    }

    fn of_known_profile(paths: &Paths, profile: Name) -> Self {
        let directory = paths.machines.join(&profile.0);
        Self::at(profile, directory)
    }

    pub fn at(profile: Name, directory: PathBuf) -> Self {
        Self {
            profile,
            directory,
            policy: Policy::MACHINE,
            similar_profile: None,
            is_left_to_sleep: false,
        }
    }

    pub fn sandbox_at(directory: PathBuf) -> Self {
        Self { policy: Policy::SANDBOX, ..Self::at(Name("sandbox".into()), directory) }
    }

    /// Opens a machine by its directory, which is all that a helper process is given.
    pub fn open(directory: PathBuf) -> Result<Self> {
        let profile = Name(directory.file_name().unwrap_or_default().to_string_lossy().into());
        let machine = Self::at(profile, directory);
        let is_sandbox = Record::load(&machine)?.is_some_and(|record| record.is_sandbox);
        Ok(if is_sandbox { Self::sandbox_at(machine.directory) } else { machine })
    }

    /// Lists all machines, including those of profiles that have only a settings file.
    pub fn all(paths: &Paths) -> Vec<Self> {
        profiles::all(paths).into_iter().map(|name| Self::of_known_profile(paths, name)).collect()
    }

    /// Suggests a similar profile, to follow a "no such machine" message.
    pub fn typo_hint(&self) -> Option<String> {
        self.similar_profile.as_ref().map(|name| format!("Did you mean `--profile {name}`?"))
    }

    files_in_directory! {
        record_file = RECORD_FILE;
        /// The data disk, unless it has layers.
        raw_disk = "data.img";
        /// The saved state from which the running guest was resumed.
        resumed = "resumed";
        /// The only directory that the VMM may write to. It is empty except during a save.
        saving = "saving";
        snapshots = "snapshots";
        initramfs = "initramfs";
        kubeconfig = "kubeconfig";
        /// The namespaces that the user had set in our kubectl contexts, kept while those contexts
        /// are removed.
        namespaces = "namespaces.json";
        console_log = "console.log";
        /// The log of a sandbox's egress, such as refused connections.
        egress_log = "egress.log";
        supervisor_log = "supervisor.log";
        /// The supervisor's standard error: a panic, or a device's warning.
        supervisor_errors = "supervisor-errors.log";
        /// Why the machine last stopped without being asked to.
        failure_file = "failure.txt";
        /// The port on which the name proxy last listened.
        names_port_file = "names-port";
    }

    /// The host's files that the guest has used on the share with this tag.
    pub fn use_log(&self, tag: &str) -> PathBuf {
        self.directory.join(format!("{tag}.uses"))
    }

    /// Where the share of `root` stores the owners of symbolic links and pipes. A tag would not do
    /// as its name, since tags change with `mounts`.
    pub fn owner_log(&self, root: &Path) -> PathBuf {
        let digest = Sha256::digest(root.as_os_str().as_encoded_bytes());
        self.directory.join(format!("{}.owners", hex::encode(&digest[..8])))
    }

    /// The machine's directory, by a path that is short enough for its sockets.
    pub fn socket_directory(&self) -> PathBuf {
        socket_links::short_path(&self.directory).unwrap_or_else(|_| self.directory.clone())
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.socket_directory().join(name)
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.socket("agent.sock")
    }

    pub fn control_socket(&self) -> PathBuf {
        self.socket("control.sock")
    }

    pub fn egress_socket(&self) -> PathBuf {
        self.socket("egress.sock")
    }

    pub fn remove_directory(&self) -> std::io::Result<()> {
        fs::remove_dir_all(&self.directory).map(|()| socket_links::remove(&self.directory))
    }

    /// The caller must hold the supervisor's lock.
    pub fn remove_sockets(&self) {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        for socket in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket())) {
            let _ = fs::remove_file(socket.path());
        }
    }

    pub fn docker_host(&self) -> String {
        self.socket_url(DOCKER_SOCKET)
    }

    pub fn socket_url(&self, name: &str) -> String {
        format!("unix://{}", self.socket(name).display())
    }

    /// The guest's host name, and the name of its contexts.
    pub fn name(&self) -> String {
        if self.profile.0 == DEFAULT_PROFILE {
            "slipway".into()
        } else {
            format!("slipway-{}", self.profile)
        }
    }

    /// Neither part of the name can contain a dot, so no two clusters share a context name.
    pub fn context_name(&self, cluster: &Name) -> String {
        if cluster.0 == DEFAULT_NAME { self.name() } else { format!("{}.{cluster}", self.name()) }
    }

    /// The command line that runs `subcommand` on this machine.
    pub fn command(&self, subcommand: &str) -> String {
        if self.policy.is_temporary {
            return self.sandbox_command(subcommand);
        }
        let profile = if self.profile.0 == DEFAULT_PROFILE {
            String::new()
        } else {
            format!(" --profile {}", self.profile)
        };
        format!("slipway{profile} {subcommand}")
    }

    /// Adds this machine's profile to each `slipway` command quoted in `text`. Messages from the
    /// guest and the drivers need this, since they do not know the profile.
    pub fn qualify_commands(&self, text: &str) -> String {
        text::map_commands(text, |subcommand| self.command(subcommand))
    }

    /// What to do about a guest or a supervisor that does not answer.
    pub fn hint_for_a_hang(&self) -> String {
        match self.sandbox_name() {
            Some(name) => format!("`slipway sandbox reset {name}` starts it afresh"),
            None if self.policy.is_temporary => {
                "check the host's load and free memory, and run the command again".into()
            }
            None => format!("`{}` powers it off at once", self.command("down --force")),
        }
    }

    /// Creates the short link to the machine's sockets, if they need one. Call it after the
    /// directory has been created.
    pub fn link_sockets(&self) -> Result<(), Failure> {
        socket_links::create(&self.directory).map(drop).map_err(|cause| {
            let cause = format!(
                "sockets in {} need a shorter or plainer path, and {cause:#}",
                self.directory.display()
            );
            let hint = "fix that, or set SLIPWAY_HOME to a short path of ASCII letters and digits";
            Failure::new(ErrorCode::SocketPath, cause, hint)
        })
    }

    /// Lock files lie beside the directory, so that they outlast its deletion.
    fn lock_path(&self, purpose: &str) -> PathBuf {
        let name = self.directory.file_name().unwrap_or_default().display();
        self.directory.with_file_name(LOCK_DIRECTORY).join(format!("{name}.{purpose}"))
    }

    pub fn lock_file(&self, purpose: &str) -> Result<PathBuf> {
        let path = self.lock_path(purpose);
        files::create_private_directory(&path.with_file_name("")).map(|()| path)
    }

    /// The progress of the command that is changing this machine, if any.
    pub fn activity(&self) -> Option<Activity> {
        Activity::read(&self.lock_path("activity"))
    }

    /// Waits until no other command is changing this machine. Then publishes the steps of
    /// `reporter` to other commands.
    pub async fn lock(&self, reporter: &Reporter) -> Result<CommandLock> {
        let mut awaited = None;
        loop {
            if let Some(lock) = self.try_command_lock()? {
                let activity = ActivityFile::create(&self.lock_path("activity")).ok().map(Arc::new);
                activity.iter().for_each(|file| reporter.publish_to(file));
                return Ok(CommandLock { _activity: activity, _lock: lock });
            }
            let Activity { command, step, .. } = self.activity().unwrap_or_else(|| Activity {
                command: awaited.clone().unwrap_or("another slipway command".into()),
                ..Activity::default()
            });
            if awaited.as_ref() != Some(&command) {
                reporter.step(&format!("Waiting for {command} on this machine"));
            }
            step.inspect(|step| reporter.detail(&format!("its step: {step}")));
            awaited = Some(command);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub fn try_command_lock(&self) -> Result<Option<File>> {
        files::try_lock(&self.lock_file("command")?)
    }

    /// Takes the lock that a supervisor holds for its whole life. Returns `None` if it is held.
    pub fn try_supervisor_lock(&self) -> Result<Option<File>> {
        files::try_lock(&self.lock_file("supervisor")?)
    }
}

/// The free bytes on the file system of `path`, if it reports them.
pub fn free_space(path: &Path) -> Option<u64> {
    let space = nix::sys::statvfs::statvfs(path).ok().filter(|space| space.blocks() > 0)?;
    #[allow(clippy::useless_conversion, reason = "macOS counts blocks in 32 bits")]
    Some(u64::from(space.blocks_available()) * space.fragment_size())
}

/// Fails if the file system of `path` is nearly full.
pub fn check_free_space(path: &Path) -> Result<()> {
    if let Some(free) = free_space(path).filter(|free| *free < LEAST_FREE_BYTES) {
        let cause = format!("only {} is free at {}", Size(free).roughly(), path.display());
        return Err(Failure::new(ErrorCode::DiskFull, cause, FULL_DISK_HINT).into());
    }
    Ok(())
}

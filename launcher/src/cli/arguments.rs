//! The commands and their flags.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use slipway::config::{Loadable, Name, Sha256, Version};
use slipway::{DEFAULT_PROFILE, Endpoint, ServiceManager, StorageKind, VolumePath};

use super::colima::StartFlags;
use super::flags::{Format, MachineFlags, NodeFlags, Shell};
use super::sandboxes::{RunFlags, SandboxCommand};

/// Run Docker and Kubernetes in a small, fast virtual machine
#[derive(Parser)]
#[command(name = "slipway", version)]
pub struct Cli {
    /// The machine to act on
    #[arg(short, long, global = true, env = "SLIPWAY_PROFILE", default_value = DEFAULT_PROFILE, value_name = "NAME")]
    pub profile: Name,
    /// Print debug logs; SLIPWAY_LOG sets a finer filter
    #[arg(short, long, global = true)]
    pub verbose: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Command {
    pub fn prints_json(&self) -> bool {
        match self {
            Self::List(format)
            | Self::Status { format, .. }
            | Self::Events { format, .. }
            | Self::Ps(format)
            | Self::Df(format)
            | Self::Doctor { format, .. }
            | Self::Cluster(ClusterCommand::List(format) | ClusterCommand::Show { format, .. })
            | Self::Snapshot(SnapshotCommand::List(format))
            | Self::Image(ImageCommand::List(format))
            | Self::Volume(VolumeCommand::Ls { format, .. })
            | Self::Config(ConfigCommand::Show { format, .. }) => format.json,
            Self::Sandbox(command) => command.prints_json(),
            _ => false,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Create or start the machine, and point docker and kubectl at it
    #[command(visible_alias = "start")]
    Up(StartFlags),
    /// Stop the machine, and remove its docker and kubectl contexts
    #[command(visible_alias = "stop")]
    Down {
        /// Stop it at once, without a clean shutdown
        #[arg(short, long)]
        force: bool,
        /// Save its memory, so that `up` resumes it
        #[arg(long, conflicts_with = "force")]
        suspend: bool,
    },
    /// Stop the machine and start it again, with any new settings
    Restart(StartFlags),
    /// Remove the machine, with its images, containers, volumes and clusters
    Delete {
        /// Do not ask for confirmation
        #[arg(short, long)]
        force: bool,
    },
    /// List all machines
    List(Format),
    /// Show the machine's state
    Status {
        /// Show it again at each change, until interrupted
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Stream the events of all machines, containers and sandboxes
    Events {
        /// Also print each machine's resource usage, every two seconds
        #[arg(long)]
        usage: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List the containers, with their CPU, memory, ports and URLs
    Ps(Format),
    /// Show disk usage, and how much can be reclaimed
    Df(Format),
    /// Remove unused images, containers, volumes or caches
    Prune {
        /// images, containers, volumes, build-cache, prepared-sandboxes or cache
        kind: StorageKind,
        /// Also remove named volumes, and not only anonymous ones
        #[arg(short, long)]
        all: bool,
        /// Do not ask for confirmation
        #[arg(short, long)]
        force: bool,
    },
    /// Open the web dashboard, and serve it until interrupted
    Dashboard {
        /// The local port to listen on [default: any free port]
        #[arg(long)]
        port: Option<u16>,
        /// Only print its link
        #[arg(long)]
        no_browser: bool,
    },
    /// Serve the HTTP API on a Unix socket, until interrupted
    Api {
        /// Only print its OpenAPI document
        #[arg(long)]
        openapi: bool,
    },
    /// Show the guest's console
    Logs {
        /// Follow the log until the machine stops
        #[arg(short, long)]
        follow: bool,
        /// Show the container engine's log instead
        #[arg(long, conflicts_with = "follow")]
        engine: bool,
        /// Show the log of the process that serves the machine's sockets and ports instead
        #[arg(long, conflicts_with_all = ["follow", "engine"])]
        supervisor: bool,
    },
    /// Print the variables that point clients at the machine, for `eval`
    Env {
        /// [default: from SHELL]
        #[arg(long, ignore_case = true)]
        shell: Option<Shell>,
    },
    /// Print a kubeconfig with only this machine's clusters
    Kubeconfig {
        /// Print where it is stored instead
        #[arg(long)]
        path: bool,
    },
    /// Open a shell in the guest, or run a command there
    #[command(visible_alias = "shell")]
    Ssh {
        /// The command and its arguments. No shell interprets them; for pipes, use `sh -c`
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Print an entry for ~/.ssh/config
    SshConfig,
    /// Open a shell with debugging tools in any container or pod
    Debug {
        #[arg(value_name = "CONTAINER|pod/NAME|deploy/NAME")]
        target: String,
        /// The pod's container [default: its first]
        #[arg(short, long, value_name = "NAME")]
        container: Option<String>,
        /// The command and its arguments. No shell interprets them; for pipes, use `sh -c`
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// List, copy, export and import the files of volumes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Forward a local port to a container, a pod or a Service
    Forward {
        /// Such as db:5432, pod/api:9229, deploy/api:80 or postgres.shop:5432
        #[arg(value_name = "TARGET:PORT")]
        endpoint: Endpoint,
        /// The host's port [default: the same one if it is free]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Serve a SOCKS5 and HTTP proxy to all containers, pods and Services
    Proxy {
        /// The host's port [default: 1080 if it is free]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Make your browsers trust https://NAME.slipway.localhost
    Trust {
        /// Remove the CA certificate from the trust stores
        #[arg(long)]
        remove: bool,
        /// Change the system's trust store instead, for curl and other programs. This uses sudo
        #[arg(long)]
        system: bool,
        /// Only print the CA certificate
        #[arg(long, conflicts_with_all = ["remove", "system"])]
        print: bool,
    },
    /// Install docker, kubectl and other clients
    #[command(subcommand)]
    Tools(ToolsCommand),
    /// Check that Slipway can run on this host, or check a running guest
    Doctor {
        /// Check the running machine instead of the host
        #[arg(long)]
        guest: bool,
        /// Write a tar archive for a bug report, with no key or token in it
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "slipway-report.tar")]
        #[arg(conflicts_with_all = ["guest", "json"])]
        bundle: Option<PathBuf>,
        /// Try a container, a share, a port, DNS and a snapshot on a throwaway machine
        #[arg(long, conflicts_with_all = ["guest", "bundle"])]
        selftest: bool,
        #[command(flatten)]
        format: Format,
        #[command(flatten, next_help_heading = "The machine of --selftest")]
        machine: MachineFlags,
    },
    /// Manage the machine's Kubernetes clusters
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Save and restore snapshots of the machine
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Run a command with a throwaway machine (a sandbox)
    Run(RunFlags),
    /// Create, fork and manage named sandboxes
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// Pin the guest's packages and the settings' images in slipway.lock
    Lock(MachineFlags),
    /// Manage guest and node images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Check or show the settings
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Allow this directory's slipway.yaml to access the host, until it changes
    Allow {
        /// Withdraw the permission
        #[arg(long)]
        revoke: bool,
    },
    /// Migrate from Colima, Rancher Desktop or Docker Desktop
    #[command(subcommand)]
    Import(ImportCommand),
    /// Enable or disable starting at login
    Autostart {
        #[arg(ignore_case = true)]
        action: Action,
        /// systemd, openrc or launchd [default: this host's service manager]
        #[arg(long, value_name = "NAME")]
        with: Option<ServiceManager>,
    },
    /// Print the version
    Version,
    /// Print the completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write a page for each command here instead
        directory: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Add a cluster to the running machine
    Create {
        /// [default: the one in the kind configuration, else slipway]
        name: Option<Name>,
        /// The Kubernetes version
        #[arg(long, value_name = "VERSION")]
        kubernetes: Option<Version>,
        #[command(flatten)]
        nodes: NodeFlags,
    },
    /// List the clusters, including those that you created with kind
    List(Format),
    /// Show a cluster's nodes, pods and addresses, with problems first
    Show {
        #[arg(default_value = "slipway")]
        name: Name,
        #[command(flatten)]
        format: Format,
    },
    /// Put a cluster and its PersistentVolumes back to their first or last saved state
    Reset {
        /// [default: the only one, else that of --kubernetes]
        name: Option<Name>,
        /// Do not ask for confirmation
        #[arg(short, long)]
        force: bool,
    },
    /// Save a cluster's present state, for `cluster reset`
    Save {
        /// [default: the only one, else that of --kubernetes]
        name: Option<Name>,
    },
    /// Remove a cluster with all that is in it
    Delete { name: Name },
    /// Load the engine's images, or archives of images, into every node of a cluster
    Load {
        #[arg(required = true, value_name = "IMAGE|ARCHIVE")]
        images: Vec<Loadable>,
        /// The cluster [default: the only one, else that of --kubernetes]
        #[arg(short, long)]
        name: Option<Name>,
    },
}

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// List the volumes, or the files in one
    #[command(visible_alias = "list")]
    Ls {
        #[arg(value_name = "VOLUME[:PATH]")]
        place: Option<VolumePath>,
        /// Print only the volumes' names
        #[arg(short, long, conflicts_with_all = ["place", "json"])]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Copy a file or a directory into a volume, or out of one
    Cp {
        #[arg(value_name = "PATH|VOLUME:PATH")]
        source: PathBuf,
        #[arg(value_name = "VOLUME:PATH|PATH")]
        target: PathBuf,
    },
    /// Write a volume to a tar archive, which is compressed if its name ends in gz
    Export {
        #[arg(value_parser = volume_name)]
        volume: String,
        file: PathBuf,
    },
    /// Fill a new or empty volume from a tar archive
    Import {
        #[arg(value_parser = volume_name)]
        volume: String,
        file: PathBuf,
    },
}

fn volume_name(text: &str) -> Result<String, String> {
    match text.parse()? {
        VolumePath { volume, path } if path.is_empty() => Ok(volume),
        _ => Err("this takes a whole volume; for a part of one, use `volume cp`".into()),
    }
}

#[derive(Subcommand)]
pub enum ToolsCommand {
    /// Download the clients that you lack into ~/.local/bin and Docker's plugin directory
    Install {
        /// docker, buildx, compose, kubectl, helm or kind [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save the machine's disk and settings, and its memory if it is running
    Save {
        /// A snapshot of this name is replaced
        #[arg(default_value = "latest")]
        name: Name,
    },
    /// Discard all that has happened since a snapshot, and run the machine from there
    Restore {
        #[arg(default_value = "latest")]
        name: Name,
        /// Boot from the snapshot's disk, without restoring its memory
        #[arg(long)]
        cold: bool,
    },
    /// List the machine's snapshots
    List(Format),
    /// Remove a snapshot
    Delete { name: Name },
}

#[derive(Subcommand)]
pub enum ImportCommand {
    /// Turn a colima.yaml into this profile's settings, and start nothing
    Colima {
        /// [default: that of Colima's profile of the same name]
        file: Option<PathBuf>,
        /// Replace the profile's settings if it has some
        #[arg(long)]
        force: bool,
    },
    /// Copy the images and volumes of another engine into the running machine
    Docker {
        /// Its socket, as a path or a unix:// URL
        socket: String,
    },
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Build the images that `up` would, and print where they are
    Build(MachineFlags),
    /// Write the images that `up` would use to one file, and print its SHA-256
    Export {
        /// Such as images.tar.zst
        bundle: PathBuf,
        #[command(flatten)]
        flags: MachineFlags,
    },
    /// Import the images of an exported file, so that `up` need not build them
    Import {
        #[arg(value_name = "FILE|URL")]
        bundle: String,
        /// The file's expected SHA-256. Required for a URL
        #[arg(long, value_name = "HASH")]
        sha256: Option<Sha256>,
    },
    /// List the cache's images, and the snapshots that `run` has prepared
    List(Format),
    /// Remove the snapshots that `run` has prepared, and cached files that no machine needs
    Prune,
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check the settings that `up` would use
    Check(MachineFlags),
    /// Print the settings that `up` would use, and where each comes from
    Show {
        #[command(flatten)]
        flags: MachineFlags,
        #[command(flatten)]
        format: Format,
    },
    /// Make the machine forget settings that it remembers from earlier flags and files
    Forget {
        /// Such as cpus, or kubernetes.version
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Print a slipway.yaml that explains every key
    Template,
    /// Print the JSON Schema of slipway.yaml
    Schema,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Action {
    Enable,
    Disable,
}

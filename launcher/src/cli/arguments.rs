//! The commands and their flags.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, ValueEnum};
use slipway::config::{
    BackendChoice, Cpus, DiskSize, EngineKind, ImageName, Kubernetes, Loadable, Memory, Mount,
    Name, Registry, Section, Settings, Several, Sha256, Switch, Version,
};
use slipway::{DEFAULT_PROFILE, Endpoint, Overrides, ServiceManager, StorageKind, VolumePath};

use super::sandboxes::{RunFlags, SandboxCommand};

/// Docker and kind in a small virtual machine that has all they need
#[derive(Parser)]
#[command(name = "slipway", version)]
pub struct Cli {
    /// Which machine to act on
    #[arg(short, long, global = true, env = "SLIPWAY_PROFILE", default_value = DEFAULT_PROFILE, value_name = "NAME")]
    pub profile: Name,
    /// Say what is being done in detail; SLIPWAY_LOG chooses more finely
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
    /// Start the machine, creating it if need be, and point docker and kubectl at it
    #[command(visible_alias = "start")]
    Up(MachineFlags),
    /// Stop the machine, and remove its contexts
    #[command(visible_alias = "stop")]
    Down {
        /// Cut the power rather than shut down
        #[arg(short, long)]
        force: bool,
        /// Save its memory, so that `up` goes on from here
        #[arg(long, conflicts_with = "force")]
        suspend: bool,
    },
    /// Stop the machine and start it again, with any new settings
    Restart(MachineFlags),
    /// Remove the machine, with its images, containers, volumes and clusters
    Delete {
        /// Do not ask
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
    /// Follow what happens to all machines, their containers and the sandboxes
    Events {
        /// Also what each machine uses, every two seconds
        #[arg(long)]
        usage: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List the containers, with what they use and where they answer
    Ps(Format),
    /// Show what takes the disk, and how much of it is unused
    Df(Format),
    /// Remove what is unused of one kind, after showing it
    Prune {
        /// images, containers, volumes, build-cache, prepared-sandboxes or cache
        kind: StorageKind,
        /// Also remove named volumes, and not only anonymous ones
        #[arg(short, long)]
        all: bool,
        /// Do not ask
        #[arg(short, long)]
        force: bool,
    },
    /// Open a page with the machines, containers, clusters, storage and snapshots, until interrupted
    Dashboard {
        /// The port of the loopback [default: any that is free]
        #[arg(long)]
        port: Option<u16>,
        /// Only print its link
        #[arg(long)]
        no_browser: bool,
    },
    /// Serve the API on a socket whose path is printed, until interrupted
    Api {
        /// Only print its OpenAPI document
        #[arg(long)]
        openapi: bool,
    },
    /// Show the guest's console
    Logs {
        /// Go on until the machine stops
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
    Ssh {
        /// Each word is passed as it is; for shell syntax use `sh -c`
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Print an entry for ~/.ssh/config
    SshConfig,
    /// Open a shell with the usual tools in any container or pod, without changing it
    Debug {
        #[arg(value_name = "CONTAINER|pod/NAME")]
        target: String,
        /// Which of a pod's containers [default: its first]
        #[arg(short, long, value_name = "NAME")]
        container: Option<String>,
        /// Each word is passed as it is; for shell syntax use `sh -c`
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Reach the files of the engine's volumes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Lead a port of the host's loopback to a container, a pod or a Service, until interrupted
    Forward {
        /// Such as db:5432, pod/api:9229 or postgres.shop:5432
        #[arg(value_name = "TARGET:PORT")]
        endpoint: Endpoint,
        /// The host's port [default: the same one if it is free]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Serve a SOCKS5 and HTTP proxy to all containers, pods and Services, until interrupted
    Proxy {
        /// The host's port [default: 1080 if it is free]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Make your browsers trust https://NAME.slipway.localhost
    Trust {
        /// Take that back
        #[arg(long)]
        remove: bool,
        /// Change the system's store instead, for curl and other programs. This uses sudo
        #[arg(long)]
        system: bool,
        /// Only print the authority's certificate
        #[arg(long, conflicts_with_all = ["remove", "system"])]
        print: bool,
    },
    /// Get docker, kubectl and other clients
    #[command(subcommand)]
    Tools(ToolsCommand),
    /// Check this host, or a running guest, for what containers and kind need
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
    /// Save the machine as it is, and go back to that
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Run a command with a throwaway machine of its own
    Run(RunFlags),
    /// Keep throwaway machines by name, and fork them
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
    /// Let this directory's slipway.yaml reach the host, for as long as it is unchanged
    Allow {
        /// Take that back
        #[arg(long)]
        revoke: bool,
    },
    /// Move over from Colima, Rancher Desktop or Docker Desktop
    #[command(subcommand)]
    Import(ImportCommand),
    /// Start the machine at login, or cease to
    Autostart {
        #[arg(ignore_case = true)]
        action: Action,
        /// systemd, openrc or launchd [default: the one that runs this host]
        #[arg(long, value_name = "NAME")]
        with: Option<ServiceManager>,
    },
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
    /// List the clusters, also those made by your own kind
    List(Format),
    /// Show a cluster's nodes, pods and addresses, with what is in trouble first
    Show {
        #[arg(default_value = "slipway")]
        name: Name,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a cluster with all that is in it
    Delete { name: Name },
    /// Put the engine's images, or archives of images, on every node of a cluster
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
    /// Fetch pinned clients into ~/.local/bin and Docker's plugins, but none that you have
    Install {
        /// docker, buildx, compose, kubectl, helm or kind [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save its disk and settings, and its memory if it is running
    Save {
        /// A snapshot of this name is replaced
        #[arg(default_value = "latest")]
        name: Name,
    },
    /// Discard all that has happened since a snapshot, and run the machine from there
    Restore {
        #[arg(default_value = "latest")]
        name: Name,
        /// Boot the snapshot's disk, and leave its memory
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
    /// Take the images of an exported file, so that `up` need not build them
    Import {
        #[arg(value_name = "FILE|URL")]
        bundle: String,
        /// What its SHA-256 must be. A URL needs this
        #[arg(long, value_name = "HASH")]
        sha256: Option<Sha256>,
    },
    /// List the cache's images, and the snapshots that `run` has prepared
    List(Format),
    /// Remove those snapshots, and all of the cache that no machine needs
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Shell {
    Sh,
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Default)]
pub struct NodeFlags {
    /// kind's own configuration for the cluster
    #[arg(long, value_name = "FILE")]
    kind_config: Option<PathBuf>,
    /// The nodes' image, or `assembled` for one built here [default: kind's published one]
    #[arg(long, value_name = "IMAGE")]
    node_image: Option<ImageName>,
    /// Install Traefik, so that an Ingress or an HTTPRoute for NAME.localhost answers on the host
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    ingress: Option<Switch>,
}

impl NodeFlags {
    pub fn settings(&self, version: Option<Version>) -> Result<Kubernetes> {
        let kind_config = self.kind_config.clone();
        let node_image = self.node_image.clone();
        let mut settings = Kubernetes {
            enabled: Some(Switch(true)),
            version,
            kind_config,
            node_image,
            ingress: self.ingress.clone(),
            ..Kubernetes::default()
        };
        settings.anchor_paths(&std::env::current_dir()?)?;
        Ok(settings)
    }
}

/// What `--kubernetes=` may say.
#[derive(Clone)]
enum KubernetesFlag {
    Switch(Switch),
    Version(Version),
}

fn kubernetes_flag(text: &str) -> Result<KubernetesFlag, String> {
    text.parse().map(KubernetesFlag::Switch).or_else(|_| text.parse().map(KubernetesFlag::Version))
}

/// The machine remembers these, so they need be given only once.
#[derive(Args, Default)]
pub struct MachineFlags {
    /// Run a Kubernetes cluster too
    #[arg(short, long, value_name = "VERSION", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = kubernetes_flag)]
    kubernetes: Option<KubernetesFlag>,
    #[command(flatten)]
    nodes: NodeFlags,
    /// docker, podman, podman-rootless or containerd [default: docker]
    #[arg(long, visible_alias = "runtime", short_alias = 'r')]
    engine: Option<EngineKind>,
    /// Run a registry, known everywhere as localhost:PORT [default port: 5001]
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    registry: Option<Registry>,
    /// [default: the host's, up to 4]
    #[arg(short, long, visible_alias = "cpu", value_name = "N")]
    cpus: Option<Cpus>,
    /// Such as 4GiB; a bare number is GiB [default: half the host's, up to 4GiB]
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<Memory>,
    /// The size of the sparse data disk [default: 100GiB]
    #[arg(short, long, value_name = "SIZE")]
    disk: Option<DiskSize>,
    /// Share this too, or with :ro or :off narrow what is shared [default: the home directory]
    #[arg(long, short_alias = 'V', value_name = "PATH[:ro|:off|:any-owner]")]
    mount: Vec<Mount>,
    /// Let the guest use this host's SSH agent
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    ssh_agent: Option<Switch>,
    /// auto, kvm, vz or qemu [default: auto]
    #[arg(long)]
    backend: Option<BackendChoice>,
    /// Refuse anything that slipway.lock does not pin
    #[arg(long)]
    pub locked: bool,
    /// A settings file to use in place of ./slipway.yaml and the profile's file, whose restrictions still apply
    #[arg(short, long)]
    pub file: Option<PathBuf>,
}

impl MachineFlags {
    pub fn are_given(&self) -> Result<bool> {
        let Overrides { settings, file, locked } = self.overrides()?;
        Ok(settings != Settings::default() || file.is_some() || locked)
    }

    pub fn overrides(&self) -> Result<Overrides> {
        let implied = self.nodes.kind_config.is_some()
            || self.nodes.node_image.is_some()
            || self.nodes.ingress == Some(Switch(true));
        let kubernetes = match &self.kubernetes {
            Some(KubernetesFlag::Version(version)) => {
                Some(self.nodes.settings(Some(version.clone()))?)
            }
            Some(KubernetesFlag::Switch(enabled)) => {
                Some(Kubernetes { enabled: Some(enabled.clone()), ..self.nodes.settings(None)? })
            }
            None if implied => Some(self.nodes.settings(None)?),
            None if self.nodes.ingress.is_some() => {
                Some(Kubernetes { enabled: None, ..self.nodes.settings(None)? })
            }
            None => None,
        };
        let cpus = self.cpus.clone();
        let memory = self.memory.clone();
        let disk = self.disk.clone();
        let mut settings = Settings {
            cpus,
            memory,
            disk,
            backend: self.backend,
            engine: self.engine,
            kubernetes: kubernetes.map(Section),
            registry: self.registry,
            mounts: (!self.mount.is_empty()).then(|| Several(self.mount.clone())),
            forward_agent: self.ssh_agent.clone(),
            ..Settings::default()
        };
        settings.anchor_paths(&std::env::current_dir()?)?;
        Ok(Overrides { settings, file: self.file.clone(), locked: self.locked })
    }
}

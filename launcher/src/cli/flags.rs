//! The flags that several commands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use slipway::Overrides;
use slipway::config::{
    BackendChoice, Cpus, DiskSize, EngineKind, ImageName, Kubernetes, Memory, Mount, Registry,
    Section, Settings, Several, Switch, Version,
};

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
    /// A kind configuration file for the cluster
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

/// The value of `--kubernetes=`.
#[derive(Clone)]
enum KubernetesFlag {
    Switch(Switch),
    Version(Version),
}

fn kubernetes_flag(text: &str) -> Result<KubernetesFlag, String> {
    text.parse().map(KubernetesFlag::Switch).or_else(|_| text.parse().map(KubernetesFlag::Version))
}

/// The flags that shape a machine or a sandbox.
#[derive(Args, Default)]
pub struct MachineFlags {
    /// Also run a Kubernetes cluster
    #[arg(short, long, value_name = "VERSION", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = kubernetes_flag)]
    kubernetes: Option<KubernetesFlag>,
    #[command(flatten)]
    nodes: NodeFlags,
    /// docker, podman, podman-rootless or containerd [default: docker]
    #[arg(long, visible_alias = "runtime", short_alias = 'r')]
    engine: Option<EngineKind>,
    /// Run a local registry at localhost:PORT [default port: 5001]
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    registry: Option<Registry>,
    /// The number of CPUs [default: the host's, up to 4]
    #[arg(short, long, visible_alias = "cpu", value_name = "N")]
    cpus: Option<Cpus>,
    /// The memory, such as 4GiB; a bare number is GiB [default: half the host's, up to 4GiB]
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<Memory>,
    /// The size of the sparse data disk [default: 100GiB]
    #[arg(short, long, value_name = "SIZE")]
    disk: Option<DiskSize>,
    /// Also share this path, or restrict a share with :ro or :off [default: the home directory]
    #[arg(long, short_alias = 'V', value_name = "PATH[:ro|:off|:any-owner]")]
    mount: Vec<Mount>,
    /// Forward this host's SSH agent to the guest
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

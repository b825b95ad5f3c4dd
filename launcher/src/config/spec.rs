//! The settings with their defaults filled in.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_images::{Cache, Mirrors, OwnKernel};

use super::certificates;
use super::mount::{Mount, MountRules};
use super::settings::{DaemonSettings, Environment, RegistryMirrors, Settings};
use super::table::Table;
use super::values::{DiskSize, Host, IdleSleep, Kernel, Memory, Names, Url};
use crate::model::backend::{BackendChoice, Slowdown};
use crate::model::engine::EngineKind;
use crate::model::ports::Exposure;
use crate::model::size::Size;
use crate::platform::host;
use crate::platform::paths::Paths;

/// What a machine is started with. It cannot change while the machine runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineSpec {
    pub cpus: u8,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub backend: BackendChoice,
    /// `None` means `auto`. It has an effect only under emulation.
    pub clock_slowdown: Option<Slowdown>,
    pub engine: EngineKind,
    #[serde(default = "Exposure::usual")]
    pub ports: Exposure,
    #[serde(default)]
    pub names: Names,
    #[serde(default)]
    pub idle_sleep: IdleSleep,
    #[serde(default)]
    pub clusters_sleep: bool,
    pub dns: Vec<SocketAddr>,
    #[serde(default)]
    pub dns_hosts: Table<Host, Host>,
    /// Whether forwarding from the guest's loopback to the host's is disabled.
    #[serde(default)]
    pub has_private_loopback: bool,
    /// The port of the local registry, if there is one.
    pub registry: Option<u16>,
    pub registry_mirrors: RegistryMirrors,
    /// The entries of `mounts`. The default share of the home directory is not among them.
    pub mounts: Vec<Mount>,
    pub ca_certificates: Vec<PathBuf>,
    pub env: Environment,
    pub forward_agent: bool,
    /// Whether containers are also forbidden to mount the SSH agent's socket.
    #[serde(default)]
    pub withholds_agent: bool,
    pub docker: DaemonSettings,
    /// Has an effect only on Apple silicon.
    pub rosetta: bool,
    /// Has an effect only on a Mac.
    #[serde(default = "usual_full_sync")]
    pub full_sync: bool,
    /// The directory of an [`OwnKernel`].
    pub kernel: Option<PathBuf>,
    #[serde(default)]
    pub has_generic_kernel: bool,
    /// Directories of the guest that containers may mount too. Only a sandbox has any.
    #[serde(default)]
    pub caches: Vec<PathBuf>,
}

fn usual_full_sync() -> bool {
    true
}

impl Settings {
    pub(crate) fn mount_list(&self) -> &[Mount] {
        self.mounts.as_ref().map_or(&[], |list| &list.0)
    }

    pub(crate) fn spec(&self) -> MachineSpec {
        let host_cpus = std::thread::available_parallelism().map_or(2, usize::from);
        let half_the_host = (host::memory_bytes() / 2) >> 28 << 28;
        MachineSpec {
            cpus: self.cpus.as_ref().map_or(host_cpus.min(4) as u8, |cpus| cpus.0),
            memory_bytes: self
                .memory
                .as_ref()
                .map_or(half_the_host.clamp(1 << 30, 4 << 30), |Memory(Size(bytes))| *bytes),
            disk_bytes: self.disk.as_ref().map_or(100 << 30, |DiskSize(Size(bytes))| *bytes),
            backend: self.backend.unwrap_or(BackendChoice::Auto),
            clock_slowdown: self.clock_slowdown.and_then(|choice| choice.0),
            engine: self.engine.unwrap_or(EngineKind::Docker),
            ports: self.ports.unwrap_or(Exposure::usual()),
            names: self.names.unwrap_or_default(),
            idle_sleep: self.idle_sleep.unwrap_or_default(),
            clusters_sleep: self.clusters_sleep.as_ref().is_some_and(|switch| switch.0),
            dns: self.dns.iter().flatten().map(|server| server.0).collect(),
            dns_hosts: self.dns_hosts.clone().unwrap_or_default(),
            has_private_loopback: self.host_loopback.as_ref().is_some_and(|switch| !switch.0),
            registry: self.registry.and_then(|registry| registry.0),
            registry_mirrors: self.registry_mirrors.clone().unwrap_or_default(),
            mounts: MountRules::of(self.mount_list()).into_list(),
            ca_certificates: self
                .ca_certificates
                .iter()
                .flat_map(|list| &list.0)
                .map(|path| path.0.clone().into())
                .collect(),
            env: self.env.clone().unwrap_or_default(),
            forward_agent: self.forward_agent.as_ref().is_some_and(|switch| switch.0),
            withholds_agent: self.forward_agent.as_ref().is_some_and(|switch| !switch.0),
            docker: self.docker.clone().unwrap_or_default(),
            rosetta: self.rosetta.as_ref().is_none_or(|switch| switch.0),
            full_sync: self.full_sync.as_ref().map_or(usual_full_sync(), |switch| switch.0),
            kernel: self.kernel.as_ref().and_then(Kernel::directory).cloned(),
            has_generic_kernel: self.kernel == Some(Kernel::Generic),
            caches: Vec::new(),
        }
    }

    /// Returns the download and image cache, set up with these mirrors and CA certificates.
    pub(crate) fn cache(&self, paths: &Paths) -> Result<Cache> {
        let ca_certificates = certificates::named(&self.spec().ca_certificates)?;
        Ok(Cache::new(&paths.cache, self.package_mirrors()).trusting(ca_certificates))
    }

    pub(crate) fn package_mirrors(&self) -> Mirrors {
        let chosen = self.mirrors.clone().unwrap_or_default();
        let usual = Mirrors::default();
        let pick = |chosen: Option<Url>, usual: String| chosen.map_or(usual, |url| url.0);
        let debian = pick(chosen.debian, usual.debian);
        Mirrors {
            debian_security: pick(chosen.debian_security, Mirrors::security_beside(&debian)),
            debian,
            debian_snapshot: pick(chosen.debian_snapshot, usual.debian_snapshot),
            conda_forge: pick(chosen.conda_forge, usual.conda_forge),
        }
    }
}

impl MachineSpec {
    pub fn own_kernel(&self) -> Option<OwnKernel<'_>> {
        self.kernel.as_deref().map(OwnKernel)
    }

    /// The flags or keys whose values differ in `other`, and so need a restart.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let [current, other] =
            [self, other].map(|spec| serde_json::to_value(spec).unwrap_or_default());
        // The caller compares the backends that were selected, since `auto` may mean the same.
        let fields =
            current.as_object().into_iter().flatten().filter(|(name, _)| *name != "backend");
        let changed = fields.filter(|(name, value)| other[name] != **value);
        let key_of = |field: &str| match field {
            "has_generic_kernel" => "kernel".into(),
            "has_private_loopback" => "host_loopback".into(),
            "withholds_agent" => "forward_agent".into(),
            _ => field.trim_end_matches("_bytes").into(),
        };
        let mut keys: Vec<String> = changed.map(|(field, _)| key_of(field)).collect();
        keys.sort();
        keys.dedup();
        keys
    }
}

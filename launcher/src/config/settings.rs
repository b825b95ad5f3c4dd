//! One layer of settings: a `slipway.yaml`, the flags, or what a machine remembers.

use std::path::Path;

use anyhow::Result;
use merge::Merge;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::allowance::{Allowance, Allowed, Secret};
use super::kubernetes::{Kubernetes, Loadable, Section, anchored};
use super::mount::Mount;
use super::table::{Several, Table};
use super::values::{
    ClockSlowdown, Cpus, DiskSize, FilePath, Host, IdleSleep, Kernel, Line, Memory, Name,
    NameServer, Names, Registry, RegistryName, Sha256, Switch, Url, Variable,
};
use crate::model::backend::BackendChoice;
use crate::model::engine::EngineKind;
use crate::model::ports::Exposure;
use crate::model::scalar::choice;
use crate::platform::{paths, yaml};

/// Variables with their values.
pub type Environment = Table<Variable, Line>;
/// For each registry, the mirrors to try before it.
pub type RegistryMirrors = Table<RegistryName, Several<Url>>;

/// One layer of settings. What is not set here is taken from a lower layer, or is the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Merge)]
#[serde(deny_unknown_fields, expecting = "settings such as `cpus: 4`, one on each line")]
#[merge(strategy = merge::option::overwrite_none)]
pub struct Settings {
    /// The number of CPUs.
    pub cpus: Option<Cpus>,
    /// The guest's memory, such as 4GiB. A bare number is GiB.
    pub memory: Option<Memory>,
    /// The size of the sparse data disk. It can grow, but not shrink.
    pub disk: Option<DiskSize>,
    /// The virtualization backend that runs the machine.
    pub backend: Option<BackendChoice>,
    /// How many times slower an emulated guest's clock runs.
    pub clock_slowdown: Option<ClockSlowdown>,
    /// Whether Rosetta runs amd64 images on Apple silicon.
    pub rosetta: Option<Switch>,
    /// On a Mac, whether a sync in the guest also flushes the drive's write cache.
    pub full_sync: Option<Switch>,
    /// `debian`, `generic` for Debian's kernel with all drivers, or the directory of a custom
    /// kernel.
    pub kernel: Option<Kernel>,
    /// The container engine.
    pub engine: Option<EngineKind>,
    /// Tar archives of programs, in place of the pinned nerdctl, BuildKit and crictl.
    pub containerd_tools: Option<Vec<Tool>>,
    /// DNS servers to use instead of the host's resolver.
    pub dns: Option<Vec<NameServer>>,
    /// Custom DNS names, each mapped to an IP address or to another name.
    pub dns_hosts: Option<Table<Host, Host>>,
    /// Whether an unused port on the guest's loopback is forwarded to the host's loopback.
    pub host_loopback: Option<Switch>,
    /// The main cluster, made by kind.
    #[merge(strategy = merge::option::recurse)]
    pub kubernetes: Option<Section>,
    /// Additional clusters, by name.
    pub clusters: Option<Table<Name, Section>>,
    /// A local registry, at localhost:5001 or at this port.
    pub registry: Option<Registry>,
    /// For each registry, the mirror URLs to try first.
    pub registry_mirrors: Option<RegistryMirrors>,
    /// Where the guest's packages come from.
    pub mirrors: Option<Mirrors>,
    /// Paths to share besides the home directory, each with an optional `:ro`, `:off` or
    /// `:any-owner`.
    pub mounts: Option<Several<Mount>>,
    /// Files with additional CA certificates to trust.
    pub ca_certificates: Option<Several<FilePath>>,
    /// Environment variables for the engine, SSH sessions and provision scripts.
    pub env: Option<Environment>,
    /// Images to pull, or archives to load, into the engine.
    pub load: Option<Several<Loadable>>,
    /// Whether the guest can use the host's SSH agent.
    pub forward_agent: Option<Switch>,
    /// Which of the guest's ports are forwarded to the host, and which of those the LAN can reach.
    pub ports: Option<Exposure>,
    /// Whether containers and Services have names under slipway.localhost, or the port that serves
    /// those names.
    pub names: Option<Names>,
    /// How long a machine with no container and no client stays awake, such as 5m.
    pub idle_sleep: Option<IdleSleep>,
    /// Whether the machine also sleeps while clusters run.
    pub clusters_sleep: Option<Switch>,
    /// Additional destinations that a sandbox may reach: `host`, `host:PORT`, `lan`, `link-local`,
    /// or a private name or network.
    pub sandbox_allows: Option<Several<Allowance>>,
    /// A sandbox's egress allowlist: the only public names and networks that it may reach.
    pub allow: Option<Several<Allowed>>,
    /// Additional `allow` entries for the run that prepares a sandbox's snapshot.
    pub allow_preparing: Option<Several<Allowed>>,
    /// Host environment variables that a sandbox can send to the listed servers without seeing
    /// their values.
    pub secrets: Option<Table<Variable, Secret>>,
    /// Directories in a sandbox whose contents persist between runs.
    pub cache: Option<Several<FilePath>>,
    /// Keys of Docker's `daemon.json`.
    pub docker: Option<DaemonSettings>,
    /// Scripts that run once in each boot.
    pub provision: Option<Vec<Script>>,
}

/// Keys of Docker's `daemon.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Table<String, Value>")]
pub struct DaemonSettings(pub Table<String, Value>);

impl TryFrom<Table<String, Value>> for DaemonSettings {
    type Error = String;

    fn try_from(keys: Table<String, Value>) -> Result<Self, String> {
        match ["hosts", "data-root"].into_iter().find(|key| keys.0.contains_key(*key)) {
            Some(key) => Err(format!("Slipway depends on the engine's own `{key}`; remove it")),
            None => Ok(Self(keys)),
        }
    }
}

choice!(/// Who runs a provision script.
Runner, "a mode", { System = "system", User = "user" });

/// An entry of `provision`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "the keys script and mode")]
pub struct Script {
    /// The user that runs the script. The default is root.
    pub mode: Option<Runner>,
    /// The script's text. Without a `#!` line it runs under `bash -e`.
    pub script: String,
}

/// A tar archive of programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "the keys url and sha256")]
pub struct Tool {
    /// The archive's URL.
    pub url: Url,
    /// The archive's SHA-256 hash.
    pub sha256: Sha256,
}

/// Mirrors of the packages that images are built from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "the keys debian, debian_security, debian_snapshot or conda_forge"
)]
pub struct Mirrors {
    /// A mirror of Debian's archive.
    pub debian: Option<Url>,
    /// A mirror of Debian's security archive.
    pub debian_security: Option<Url>,
    /// A mirror of Debian's snapshot archive, for packages that the other archives have dropped.
    pub debian_snapshot: Option<Url>,
    /// A mirror of conda-forge, which has the programs of an assembled node image.
    pub conda_forge: Option<Url>,
}

impl Settings {
    /// Reads a settings file. Relative paths in it are resolved against the file's directory.
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Self = yaml::read_file(path)?.unwrap_or_default();
        settings.anchor_paths(std::path::absolute(path)?.parent().unwrap_or(path))?;
        Ok(settings)
    }

    /// Makes every path absolute, taking it as relative to `directory`.
    pub fn anchor_paths(&mut self, directory: &Path) -> Result<()> {
        let further = self.clusters.iter_mut().flat_map(|clusters| clusters.0.values_mut());
        for Section(cluster) in self.kubernetes.iter_mut().chain(further) {
            cluster.anchor_paths(directory)?;
        }
        for path in self.load.iter_mut().flat_map(|list| &mut list.0).filter_map(Loadable::archive)
        {
            *path = anchored(path, directory)?;
        }
        for mount in self.mounts.iter_mut().flat_map(|list| &mut list.0) {
            mount.path = paths::cleaned(&anchored(&mount.path, directory)?)?;
        }
        if let Some(Kernel::At(path)) = &mut self.kernel {
            *path = anchored(path, directory)?;
        }
        for FilePath(path) in self.ca_certificates.iter_mut().flat_map(|list| &mut list.0) {
            *path = anchored(path.as_ref(), directory)?.to_string_lossy().into();
        }
        for FilePath(path) in self.cache.iter_mut().flat_map(|list| &mut list.0) {
            // A cache is a guest path, and commands there run as root, so `~` is `/root`.
            let in_guest = match Path::new(path).strip_prefix("~") {
                Ok(rest) => Path::new("/root").join(rest),
                Err(_) => directory.join(&path),
            };
            *path = paths::cleaned(&in_guest)?.to_string_lossy().into();
        }
        Ok(())
    }

    /// The main cluster, followed by the additional ones.
    pub(crate) fn cluster_sections(&self) -> impl Iterator<Item = &Kubernetes> {
        let further = self.clusters.iter().flat_map(|clusters| clusters.0.values());
        self.kubernetes.iter().chain(further).map(|Section(cluster)| cluster)
    }

    /// Returns these settings, with unset keys taken from `lower`.
    pub fn over(mut self, lower: Self) -> Self {
        self.merge(lower);
        self
    }
}

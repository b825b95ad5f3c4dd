//! One layer of settings: a `slipway.yaml`, the flags, or what a machine remembers.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::allowance::Allowance;
use super::kubernetes::{Loadable, Section, anchored};
use super::mount::Mount;
use super::table::{Several, Table};
use super::values::{
    ClockSlowdown, Cpus, DiskSize, FilePath, Kernel, Line, Memory, Name, NameServer, Registry,
    RegistryName, Sha256, Switch, Url, Variable, choice,
};
use crate::backend::BackendChoice;
use crate::engine::Engine;
use crate::supervisor::Exposure;
use crate::{paths, yaml};

pub type Environment = Table<Variable, Line>;
pub type RegistryMirrors = Table<RegistryName, Several<Url>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "settings such as `cpus: 4`, one on each line")]
pub struct Settings {
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    pub disk: Option<DiskSize>,
    pub backend: Option<BackendChoice>,
    pub clock_slowdown: Option<ClockSlowdown>,
    pub rosetta: Option<Switch>,
    pub kernel: Option<Kernel>,
    pub engine: Option<Engine>,
    pub containerd_tools: Option<Vec<Tool>>,
    pub dns: Option<Vec<NameServer>>,
    pub kubernetes: Option<Section>,
    pub clusters: Option<Table<Name, Section>>,
    pub registry: Option<Registry>,
    pub registry_mirrors: Option<RegistryMirrors>,
    pub mirrors: Option<Mirrors>,
    pub mounts: Option<Several<Mount>>,
    pub ca_certificates: Option<Several<FilePath>>,
    pub env: Option<Environment>,
    pub load: Option<Several<Loadable>>,
    pub forward_agent: Option<Switch>,
    pub ports: Option<Exposure>,
    pub sandbox_allows: Option<Several<Allowance>>,
    pub docker: Option<DaemonSettings>,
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

choice!(Runner, "a mode", { System = "system", User = "user" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys script and mode")]
pub struct Script {
    pub mode: Option<Runner>,
    pub script: String,
}

/// A tar archive of programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys url and sha256")]
pub struct Tool {
    pub url: Url,
    pub sha256: Sha256,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "the keys debian, debian_security, debian_snapshot or conda_forge"
)]
pub struct Mirrors {
    pub debian: Option<Url>,
    pub debian_security: Option<Url>,
    pub debian_snapshot: Option<Url>,
    pub conda_forge: Option<Url>,
}

impl Settings {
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
        if let Some(Kernel(Some(path))) = &mut self.kernel {
            *path = anchored(path, directory)?;
        }
        for FilePath(path) in self.ca_certificates.iter_mut().flat_map(|list| &mut list.0) {
            *path = anchored(path.as_ref(), directory)?.to_string_lossy().into();
        }
        Ok(())
    }

    /// These settings, with those of `lower` where these are silent.
    pub fn over(self, lower: Self) -> Self {
        let kubernetes = match (self.kubernetes, lower.kubernetes) {
            (Some(Section(upper)), Some(Section(lower))) => Some(Section(upper.over(lower))),
            (upper, lower) => upper.or(lower),
        };
        Self {
            cpus: self.cpus.or(lower.cpus),
            memory: self.memory.or(lower.memory),
            disk: self.disk.or(lower.disk),
            backend: self.backend.or(lower.backend),
            clock_slowdown: self.clock_slowdown.or(lower.clock_slowdown),
            rosetta: self.rosetta.or(lower.rosetta),
            kernel: self.kernel.or(lower.kernel),
            engine: self.engine.or(lower.engine),
            containerd_tools: self.containerd_tools.or(lower.containerd_tools),
            load: self.load.or(lower.load),
            ports: self.ports.or(lower.ports),
            dns: self.dns.or(lower.dns),
            kubernetes,
            clusters: self.clusters.or(lower.clusters),
            registry: self.registry.or(lower.registry),
            registry_mirrors: self.registry_mirrors.or(lower.registry_mirrors),
            mirrors: self.mirrors.or(lower.mirrors),
            mounts: self.mounts.or(lower.mounts),
            ca_certificates: self.ca_certificates.or(lower.ca_certificates),
            env: self.env.or(lower.env),
            forward_agent: self.forward_agent.or(lower.forward_agent),
            sandbox_allows: self.sandbox_allows.or(lower.sandbox_allows),
            docker: self.docker.or(lower.docker),
            provision: self.provision.or(lower.provision),
        }
    }
}

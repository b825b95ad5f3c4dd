//! One layer of settings: a `slipway.yaml`, the flags, or what a machine remembers.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::kubernetes::Section;
use super::table::{Several, Table};
use super::values::{
    Cpus, DiskSize, Memory, Name, NameServer, Registry, RegistryName, Sha256, Url,
};
use crate::backend::BackendChoice;
use crate::engine::Engine;
use crate::yaml;

pub type RegistryMirrors = Table<RegistryName, Several<Url>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "settings such as `cpus: 4`, one on each line")]
pub struct Settings {
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    pub disk: Option<DiskSize>,
    pub backend: Option<BackendChoice>,
    pub engine: Option<Engine>,
    pub containerd_tools: Option<Vec<Tool>>,
    pub dns: Option<Vec<NameServer>>,
    pub kubernetes: Option<Section>,
    pub clusters: Option<Table<Name, Section>>,
    pub registry: Option<Registry>,
    pub registry_mirrors: Option<RegistryMirrors>,
    pub mirrors: Option<Mirrors>,
}

/// A tar archive of programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys url and sha256")]
pub struct Tool {
    pub url: Url,
    pub sha256: Sha256,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys debian, debian_snapshot or conda_forge")]
pub struct Mirrors {
    pub debian: Option<Url>,
    pub debian_snapshot: Option<Url>,
    pub conda_forge: Option<Url>,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Self = yaml::read_file(path)?.unwrap_or_default();
        let further = settings.clusters.iter_mut().flat_map(|clusters| clusters.0.values_mut());
        for Section(cluster) in settings.kubernetes.iter_mut().chain(further) {
            cluster.anchor_paths(std::path::absolute(path)?.parent().unwrap_or(path))?;
        }
        Ok(settings)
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
            engine: self.engine.or(lower.engine),
            containerd_tools: self.containerd_tools.or(lower.containerd_tools),
            dns: self.dns.or(lower.dns),
            kubernetes,
            clusters: self.clusters.or(lower.clusters),
            registry: self.registry.or(lower.registry),
            registry_mirrors: self.registry_mirrors.or(lower.registry_mirrors),
            mirrors: self.mirrors.or(lower.mirrors),
        }
    }
}

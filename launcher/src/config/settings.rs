//! One layer of settings: a `slipway.yaml`, the flags, or what a machine remembers.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::values::{Cpus, DiskSize, ImageName, Memory, NameServer, Switch, Url, Version};
use crate::backend::BackendChoice;
use crate::engine::Engine;
use crate::{paths, yaml};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "settings such as `cpus: 4`, one on each line")]
pub struct Settings {
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    pub disk: Option<DiskSize>,
    pub backend: Option<BackendChoice>,
    pub engine: Option<Engine>,
    pub dns: Option<Vec<NameServer>>,
    #[serde(default, deserialize_with = "switch_or_section")]
    pub kubernetes: Option<Kubernetes>,
    pub mirrors: Option<Mirrors>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    pub enabled: Option<Switch>,
    pub version: Option<Version>,
    pub kind_config: Option<PathBuf>,
    pub node_image: Option<ImageName>,
    pub binaries: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "the keys debian, debian_snapshot or conda_forge")]
pub struct Mirrors {
    pub debian: Option<Url>,
    pub debian_snapshot: Option<Url>,
    pub conda_forge: Option<Url>,
}

/// `kubernetes: true` is short for a section, and a section is enabled unless it says otherwise.
fn switch_or_section<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Kubernetes>, D::Error> {
    struct Either;

    impl<'de> Visitor<'de> for Either {
        type Value = Option<Kubernetes>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("true, false, or a section with keys such as `version`")
        }

        fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_bool<E: de::Error>(self, enabled: bool) -> Result<Self::Value, E> {
            Ok(Some(Kubernetes { enabled: Some(Switch(enabled)), ..Kubernetes::default() }))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            let Switch(enabled) =
                text.parse().map_err(|_| E::invalid_type(de::Unexpected::Str(text), &self))?;
            self.visit_bool(enabled)
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
            let mut section = Kubernetes::deserialize(MapAccessDeserializer::new(map))?;
            section.enabled.get_or_insert(Switch(true));
            Ok(Some(section))
        }
    }
    from.deserialize_any(Either)
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Self = yaml::read_file(path)?.unwrap_or_default();
        if let Some(kubernetes) = &mut settings.kubernetes {
            kubernetes.anchor_paths(std::path::absolute(path)?.parent().unwrap_or(path))?;
        }
        Ok(settings)
    }

    /// These settings, with those of `lower` where these are silent.
    pub fn over(self, lower: Self) -> Self {
        let kubernetes = match (self.kubernetes, lower.kubernetes) {
            (Some(upper), Some(lower)) => Some(upper.over(lower)),
            (upper, lower) => upper.or(lower),
        };
        Self {
            cpus: self.cpus.or(lower.cpus),
            memory: self.memory.or(lower.memory),
            disk: self.disk.or(lower.disk),
            backend: self.backend.or(lower.backend),
            engine: self.engine.or(lower.engine),
            dns: self.dns.or(lower.dns),
            kubernetes,
            mirrors: self.mirrors.or(lower.mirrors),
        }
    }
}

impl Kubernetes {
    /// Makes its paths absolute, taking them as relative to `directory`.
    pub fn anchor_paths(&mut self, directory: &Path) -> Result<()> {
        for path in [&mut self.kind_config, &mut self.binaries].into_iter().flatten() {
            *path = match path.strip_prefix("~") {
                Ok(rest) => paths::home()?.join(rest),
                Err(_) => directory.join(&path),
            };
        }
        Ok(())
    }

    pub fn over(self, lower: Self) -> Self {
        Self {
            enabled: self.enabled.or(lower.enabled),
            version: self.version.or(lower.version),
            kind_config: self.kind_config.or(lower.kind_config),
            node_image: self.node_image.or(lower.node_image),
            binaries: self.binaries.or(lower.binaries),
        }
    }
}

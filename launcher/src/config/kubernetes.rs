//! The settings of one cluster.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use merge::Merge;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::table::Several;
use super::values::{ImageName, Switch, Version};
use crate::model::scalar::stored_as_text;
use crate::platform::paths;

/// The settings of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Merge)]
#[serde(deny_unknown_fields)]
#[merge(strategy = merge::option::overwrite_none)]
pub struct Kubernetes {
    /// Whether `up` creates the cluster.
    pub enabled: Option<Switch>,
    /// The version of Kubernetes, such as 1.34.
    pub version: Option<Version>,
    /// The path of a kind configuration file.
    pub kind_config: Option<PathBuf>,
    /// A node image's name, or `assembled` to build the image locally.
    pub node_image: Option<ImageName>,
    /// A directory of Kubernetes binaries, for an assembled image.
    pub binaries: Option<PathBuf>,
    /// Images or archives to load into the nodes.
    pub load: Option<Several<Loadable>>,
    /// Whether pods use the engine's images in preference to a registry's.
    pub engine_images: Option<Switch>,
    /// Whether the nodes pull layers through the machine's cache.
    pub image_cache: Option<Switch>,
    /// Whether to install Traefik, for Ingress and the Gateway API.
    pub ingress: Option<Switch>,
    /// An image of Traefik, in place of the pinned one.
    pub ingress_image: Option<ImageName>,
    /// Whether to install metrics-server, for `kubectl top` and autoscalers.
    pub metrics: Option<Switch>,
    /// An image of metrics-server, in place of the pinned one.
    pub metrics_image: Option<ImageName>,
}

/// What can be loaded into a cluster's nodes.
#[derive(Clone, Debug, PartialEq)]
pub enum Loadable {
    /// An image in the engine or in a registry.
    Image(ImageName),
    /// A file that `docker save` has written.
    Archive(PathBuf),
}

impl FromStr for Loadable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_archive =
            [".tar", ".tar.gz", ".tgz"].iter().any(|end| text.to_lowercase().ends_with(end));
        match text.parse::<ImageName>() {
            Ok(name) if !is_archive => Ok(Self::Image(name)),
            _ => Ok(Self::Archive(text.into())),
        }
    }
}

impl fmt::Display for Loadable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Image(name) => name.fmt(formatter),
            Self::Archive(path) => path.display().fmt(formatter),
        }
    }
}

stored_as_text!(Loadable: "an image's name, or the path of an archive");

/// A setting's path, taken as relative to `directory`.
pub fn anchored(path: &Path, directory: &Path) -> Result<PathBuf> {
    Ok(match path.strip_prefix("~") {
        Ok(rest) => paths::home()?.join(rest),
        Err(_) => directory.join(path),
    })
}

/// A cluster's section. `true` stands for an empty section, and `enabled` defaults to true.
#[derive(Clone, Debug, PartialEq, Serialize, Merge)]
pub struct Section(pub Kubernetes);

impl<'de> Deserialize<'de> for Section {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Kubernetes;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("true, false, or a section with keys such as `version`")
            }

            fn visit_unit<E: de::Error>(self) -> Result<Kubernetes, E> {
                self.visit_bool(true)
            }

            fn visit_bool<E: de::Error>(self, enabled: bool) -> Result<Kubernetes, E> {
                Ok(Kubernetes { enabled: Some(Switch(enabled)), ..Kubernetes::default() })
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Kubernetes, E> {
                let Switch(enabled) =
                    text.parse().map_err(|_| E::invalid_type(de::Unexpected::Str(text), &self))?;
                self.visit_bool(enabled)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Kubernetes, A::Error> {
                let mut section = Kubernetes::deserialize(MapAccessDeserializer::new(map))?;
                section.enabled.get_or_insert(Switch(true));
                Ok(section)
            }
        }
        from.deserialize_any(Either).map(Self)
    }
}

impl Loadable {
    pub(super) fn archive(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::Archive(path) => Some(path),
            Self::Image(_) => None,
        }
    }
}

impl Kubernetes {
    /// Whether `enabled` is set to true. An unset value counts as false.
    pub fn is_enabled(&self) -> bool {
        self.enabled == Some(Switch(true))
    }

    /// Makes its paths absolute, taking them as relative to `directory`.
    pub fn anchor_paths(&mut self, directory: &Path) -> Result<()> {
        let archives =
            self.load.iter_mut().flat_map(|list| &mut list.0).filter_map(Loadable::archive);
        for path in
            [&mut self.kind_config, &mut self.binaries].into_iter().flatten().chain(archives)
        {
            *path = anchored(path, directory)?;
        }
        Ok(())
    }
}

//! `slipway.lock`: a project's machine, pinned by hash.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use slipway_images::Architecture;
use slipway_images::debian::Lock;
use slipway_images::node::Binaries;

use crate::config::cluster::node_image::{NodeSource, PUBLISHED_REPOSITORY};
use crate::config::cluster::plan::Plan;
use crate::config::values::ImageName;
use crate::config::{Loadable, Settings};
use crate::model::error::{BadInput, bad_input};
use crate::platform::{files, yaml};

const FORMAT: i64 = 1;
const FILE: &str = "slipway.lock";
const MAX_BYTES: u64 = 4 << 20;
const HINT: &str = "run `slipway lock`";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pins {
    format: i64,
    /// The fingerprint of the scripts that build images from the packages.
    recipe: String,
    /// Maps each image name in the settings to that name with a digest.
    pub images: BTreeMap<String, ImageName>,
    /// Maps each Kubernetes version in the settings to kind's published image.
    nodes: BTreeMap<String, ImageName>,
    /// The SHA-256 of archives, a custom kernel and Kubernetes binaries, by path relative to this
    /// file.
    files: BTreeMap<String, String>,
    /// The guest's packages, including its kernel and kind, by architecture.
    packages: BTreeMap<String, Lock>,
}

/// The lock file's path, which is next to the settings file.
pub fn path_for(settings_file: Option<&Path>) -> Result<PathBuf> {
    Ok(std::path::absolute(settings_file.unwrap_or(Path::new(FILE)))?.with_file_name(FILE))
}

fn loadables<'a>(settings: &'a Settings, plans: &'a [Plan]) -> impl Iterator<Item = &'a Loadable> {
    let of_the_engine = settings.load.iter().flat_map(|list| &list.0);
    of_the_engine.chain(plans.iter().flat_map(|plan| &plan.load))
}

/// The images that have no digest, and that a registry could therefore change.
pub fn loose_images(settings: &Settings, plans: &[Plan]) -> Vec<String> {
    let loaded = loadables(settings, plans).filter_map(|item| match item {
        Loadable::Image(name) => Some(name.0.as_str()),
        Loadable::Archive(_) => None,
    });
    let all = loaded.chain(plans.iter().flat_map(Plan::named_images));
    all.filter(|name| !name.contains('@')).map(String::from).collect()
}

pub fn hashes_of_files(
    settings: &Settings,
    plans: &[Plan],
    lock: &Path,
) -> Result<BTreeMap<String, String>> {
    let key = |path: &Path| {
        path.strip_prefix(lock.with_file_name("")).unwrap_or(path).display().to_string()
    };
    let mut hashes = BTreeMap::new();
    let archives = loadables(settings, plans).filter_map(|item| match item {
        Loadable::Archive(path) => Some(path.clone()),
        Loadable::Image(_) => None,
    });
    for path in archives.chain(settings.spec().own_kernel().map(|kernel| kernel.file())) {
        let hash = slipway_images::sha256_of_file(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        hashes.insert(key(&path), hash);
    }
    for plan in plans {
        if let Some(NodeSource::Assembled(binaries @ Binaries::Directory { path, .. })) =
            &plan.source
        {
            hashes.insert(key(path), binaries.fingerprints()?.join(" "));
        }
    }
    Ok(hashes)
}

impl Pins {
    /// Pins this release's built-in choices. `images` has the digests for [`loose_images`].
    pub fn new(
        settings: &Settings,
        plans: &[Plan],
        images: BTreeMap<String, ImageName>,
        path: &Path,
    ) -> Result<Self> {
        let packages = Architecture::ALL
            .map(|architecture| Ok((architecture.to_string(), Lock::built_in_for(architecture)?)));
        let node = |plan: &Plan| match (plan.published_version(), &plan.source) {
            (Some(version), Some(NodeSource::Named(image))) => {
                Some((version, ImageName(image.clone())))
            }
            _ => None,
        };
        Ok(Self {
            format: FORMAT,
            recipe: slipway_images::recipe_fingerprint(),
            images,
            nodes: plans.iter().filter_map(node).collect(),
            files: hashes_of_files(settings, plans, path)?,
            packages: packages.into_iter().collect::<Result<_>>()?,
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = format!("# Written by `slipway lock`. Do not edit.\n{}", toml::to_string(self)?);
        files::replace(path, text.as_bytes())
    }

    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
            bad_input!("{} is larger than the limit of 4 MiB; {HINT}", path.display());
        }
        let Some(bytes) = files::read(path)? else { return Ok(None) };
        let damaged = |cause: &dyn std::fmt::Display| {
            BadInput(format!(
                "{} is damaged: {}; {HINT}",
                path.display(),
                cause.to_string().trim_end()
            ))
        };
        let text = yaml::decode(&bytes).map_err(|_| damaged(&"it is not text"))?;
        let table: toml::Table = text.parse().map_err(|error| damaged(&error))?;
        if let Some(format) =
            table.get("format").and_then(toml::Value::as_integer).filter(|format| *format > FORMAT)
        {
            bad_input!(
                "{} has format {format}, from a newer Slipway; upgrade Slipway",
                path.display()
            );
        }
        let pins: Self = table.try_into().map_err(|error| damaged(&error))?;
        pins.packages.values().try_for_each(Lock::check).map_err(|error| damaged(&error))?;
        // A project's lock file needs no consent, so it must not switch an image to another
        // repository.
        let images = pins.images.iter().map(|(name, image)| (format!("{name}@"), image));
        let nodes = pins.nodes.values().map(|image| (format!("{PUBLISHED_REPOSITORY}:"), image));
        match images.chain(nodes).find(|(start, image)| !image.0.starts_with(start)) {
            Some((start, image)) => {
                Err(damaged(&format!("{image} does not begin with {start}")).into())
            }
            None => Ok(Some(pins)),
        }
    }

    pub fn packages(&self) -> Option<&Lock> {
        self.packages.get(&Architecture::HOST.to_string())
    }

    pub fn pin_nodes(&self, plans: &mut [Plan]) {
        for plan in plans {
            if let Some(image) =
                plan.published_version().and_then(|version| self.nodes.get(&version))
            {
                plan.source = Some(NodeSource::Named(image.0.clone()));
            }
        }
    }

    /// Fails unless every input of the machine matches its pin.
    pub fn refuse_drift(
        pins: Option<&Self>,
        settings: &Settings,
        plans: &[Plan],
        path: &Path,
    ) -> Result<()> {
        let Some(pins) = pins else { bad_input!("--locked needs {}; {HINT}", path.display()) };
        let mut drift: Vec<String> = Vec::new();
        if pins.recipe != slipway_images::recipe_fingerprint() || pins.packages().is_none() {
            drift.push("this Slipway builds its images in another way".into());
        }
        let images = loose_images(settings, plans)
            .into_iter()
            .filter(|name| !pins.images.contains_key(name));
        drift.extend(images.map(|name| format!("the image {name} is not pinned")));
        let nodes = plans
            .iter()
            .filter_map(Plan::published_version)
            .filter(|version| !pins.nodes.contains_key(version));
        drift.extend(
            nodes.map(|version| format!("no node image is pinned for Kubernetes {version}")),
        );
        let hashes = hashes_of_files(settings, plans, path)?;
        let changed = hashes.iter().filter(|(name, hash)| pins.files.get(*name) != Some(hash));
        drift.extend(changed.map(|(name, _)| format!("{name} has changed")));
        if !drift.is_empty() {
            bad_input!("{} is out of date: {}; {HINT}", path.display(), drift.join(", and "));
        }
        Ok(())
    }
}

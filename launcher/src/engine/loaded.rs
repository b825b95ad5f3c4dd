//! What the settings' `load` has put into an engine or a cluster, so that only a change is loaded again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use slipway_images::Progress;

use super::EngineApi;
use crate::config::Loadable;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Loaded {
    loaded: Vec<Loadable>,
    /// By item, the SHA-256 of an archive or the ID of an image.
    loaded_contents: BTreeMap<String, String>,
    /// The tags that came from a registry, which can move them.
    pub pulled_tags: BTreeSet<String>,
}

impl Loaded {
    /// An item that has since gone, and so has no `contents`, stays as it was loaded.
    pub fn has(&self, item: &Loadable, contents: &Option<String>) -> bool {
        self.loaded.contains(item)
            && (contents.is_none()
                || self.loaded_contents.get(&item.to_string()) == contents.as_ref())
    }

    pub fn add(&mut self, item: &Loadable, contents: Option<String>) {
        self.loaded.retain(|other| other != item);
        self.loaded.push(item.clone());
        self.loaded_contents.extend(contents.map(|contents| (item.to_string(), contents)));
    }

    /// Does nothing if the engine has the image.
    pub async fn pull(
        &mut self,
        api: &EngineApi,
        name: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        if !api.has_image(name).await? {
            api.pull(name, progress).await?;
            self.pulled_tags.extend((!name.contains('@')).then(|| name.into()));
        }
        Ok(())
    }

    /// Gives the engine `item`, and returns whether that was needed.
    pub async fn provide(
        &mut self,
        api: &EngineApi,
        item: &Loadable,
        progress: &dyn Progress,
    ) -> Result<bool> {
        let contents = match item {
            Loadable::Archive(path) => slipway_images::sha256_of_file(path).ok(),
            Loadable::Image(_) => None,
        };
        if self.has(item, &contents) {
            return Ok(false);
        }
        match item {
            Loadable::Image(image) => self
                .pull(api, &image.0, progress)
                .await
                .with_context(|| format!("cannot pull {image}, of `load`"))?,
            Loadable::Archive(archive) => {
                progress.step(&format!("Loading {item}"));
                api.load_image(archive, progress).await?;
            }
        }
        self.add(item, contents);
        Ok(true)
    }
}

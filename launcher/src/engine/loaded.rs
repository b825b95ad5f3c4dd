//! Gives the engine what the settings' `load` lists.

use anyhow::{Context, Result};
use slipway_images::Progress;

use super::api::EngineApi;
use crate::config::Loadable;
use crate::store::loaded::Loaded;

impl EngineApi {
    /// Does nothing if the engine has the image.
    pub async fn pull_if_missing(
        &self,
        loaded: &mut Loaded,
        name: &str,
        progress: &dyn Progress,
    ) -> Result<()> {
        if !self.has_image(name).await? {
            self.pull(name, progress).await?;
            if !name.contains('@') {
                loaded.pulled_tags.insert(name.into());
            }
        }
        Ok(())
    }

    /// Gives the engine `item`, and returns whether that was needed.
    pub async fn provide(
        &self,
        loaded: &mut Loaded,
        item: &Loadable,
        progress: &dyn Progress,
    ) -> Result<bool> {
        let contents = match item {
            Loadable::Archive(path) => slipway_images::sha256_of_file(path).ok(),
            Loadable::Image(_) => None,
        };
        if loaded.has(item, &contents) {
            return Ok(false);
        }
        match item {
            Loadable::Image(image) => self
                .pull_if_missing(loaded, &image.0, progress)
                .await
                .with_context(|| format!("cannot pull {image}, which `load` lists"))?,
            Loadable::Archive(archive) => {
                progress.step(&format!("Loading {item}"));
                self.load_image(archive, progress).await?;
            }
        }
        loaded.add(item, contents);
        Ok(true)
    }
}

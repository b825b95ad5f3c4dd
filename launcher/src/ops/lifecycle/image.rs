//! `image`, and the building of images that `up` shares with it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use slipway_images::guest::GuestImage;
use slipway_images::kernel::KernelFlavor;
use slipway_images::node::NodeImage;
use slipway_images::{Artifact, bundle};

use crate::config::cluster::node_image::NodeSource;
use crate::config::consent::Purpose;
use crate::config::values::{Sha256, Url};
use crate::driver::Builder;
use crate::engine::{self, tools};
use crate::model::backend::Backend;
use crate::model::error::bad_input;
use crate::ops::Slipway;
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::platform::reporter::Reporter;
use crate::store::Record;

/// Builds what the cache lacks. This comes before the boot, so that two guests never run at once.
pub fn ensure(
    resolved: &ResolvedConfig,
    record: Option<&Record>,
    backend: Backend,
    helper: &Path,
    reporter: &Reporter,
) -> Result<(GuestImage, Vec<NodeImage>)> {
    let mut nodes = Vec::new();
    let cache = &resolved.cache;
    let builder = Builder { backend, cache, helper };
    // An existing machine with the same engine already has the tools.
    if record.is_none_or(|record| record.spec.engine != resolved.spec.engine) {
        tools::fetch(&tools::wanted(&resolved.settings)?, cache, reporter)?;
    }
    let flavor =
        if resolved.spec.has_generic_kernel { KernelFlavor::Generic } else { KernelFlavor::Cloud };
    let image = GuestImage::ensure(
        engine::of(resolved.spec.engine).packages(),
        flavor,
        &builder,
        cache,
        reporter,
    )
    .context("cannot build the guest's image")?;
    for plan in resolved
        .clusters
        .iter()
        .filter(|plan| record.is_none_or(|record| !record.clusters.contains_key(&plan.name)))
    {
        if let Some(NodeSource::Assembled(binaries)) = &plan.source {
            let node = NodeImage::ensure(binaries, &builder, cache, reporter);
            nodes.push(node.context("cannot assemble the node image")?);
        }
    }
    Ok((image, nodes))
}

impl Slipway {
    fn build(&self, overrides: &Overrides) -> Result<(GuestImage, Vec<NodeImage>)> {
        let resolved = self.resolve(overrides, Purpose::Images)?;
        ensure(
            &resolved,
            None,
            resolved.choose_backend(&self.reporter)?,
            &self.paths.helper,
            &self.reporter,
        )
    }

    /// Builds the images that `up` would. Returns the guest's directory, then each node image's
    /// archive.
    pub fn build_images(&self, overrides: &Overrides) -> Result<Vec<PathBuf>> {
        let (guest, nodes) = self.build(overrides)?;
        self.reporter.say("The images are ready.");
        Ok([guest.directory().into()]
            .into_iter()
            .chain(nodes.into_iter().map(|node| node.archive))
            .collect())
    }

    /// Writes the images that `up` would use to one file, and returns its SHA-256.
    pub fn export_images(&self, overrides: &Overrides, bundle: &Path) -> Result<String> {
        let (guest, nodes) = self.build(overrides)?;
        let nodes = nodes.iter().map(|node| node.archive.with_file_name(""));
        let images: Vec<PathBuf> = nodes.chain([guest.directory().into()]).collect();
        let sha256 = bundle::export(&images, bundle, &self.reporter)
            .with_context(|| format!("cannot write {}", bundle.display()))?;
        self.reporter.say("The images are exported.");
        Ok(sha256)
    }

    /// Takes the images of an exported file or URL into the cache, and returns their names.
    pub fn import_images(&self, source: &str, sha256: Option<Sha256>) -> Result<Vec<String>> {
        let resolved = self.resolve(&Overrides::default(), Purpose::Images)?;
        import(source, sha256, &resolved, &self.reporter)
            .with_context(|| format!("cannot import {source}"))
    }
}

fn import(
    source: &str,
    sha256: Option<Sha256>,
    resolved: &ResolvedConfig,
    reporter: &Reporter,
) -> Result<Vec<String>> {
    let sha256 = sha256.map(|hash| hash.0);
    let manifest = match (source.parse::<Url>(), sha256) {
        (Ok(_), None) => bad_input!("a download must be checked; give its hash with --sha256"),
        (Ok(Url(url)), Some(sha256)) => {
            let artifact =
                Artifact { name: "the images".into(), urls: vec![url], sha256, size: None };
            resolved.cache.import(artifact, reporter)?
        }
        (Err(_), sha256) => {
            bundle::import(Path::new(source), sha256.as_deref(), &resolved.cache, reporter)?
        }
    };
    reporter.say("The images are ready.");
    if manifest.slipway != env!("CARGO_PKG_VERSION") {
        reporter.say(&format!(
            "warning: the images are from Slipway {}; if this version needs different ones, `up` \
             will build them.",
            manifest.slipway
        ));
    }
    Ok(manifest.images.into_keys().collect())
}

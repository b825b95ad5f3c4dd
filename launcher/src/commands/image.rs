//! `image`, and the building of images that `up` shares with it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use slipway_images::guest::GuestImage;
use slipway_images::node::NodeImage;
use slipway_images::{Artifact, bundle};

use super::cache;
use super::wishes::Wishes;
use crate::backend::{Backend, Builder};
use crate::cli::{ImageCommand, MachineFlags};
use crate::cluster::NodeSource;
use crate::config::consent::Purpose;
use crate::config::values::{Sha256, Url};
use crate::engine::tools;
use crate::error::bad_input;
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::ui::{self, Ui};

/// Builds what the cache lacks. This comes before the boot, so that two guests never run at once.
pub fn ensure(
    wishes: &Wishes,
    record: Option<&Record>,
    backend: Backend,
    ui: &Ui,
) -> Result<(GuestImage, Vec<NodeImage>)> {
    let (mut nodes, cache) = (Vec::new(), &wishes.cache);
    // A machine that has them needs no download.
    if record.is_none_or(|record| record.spec.engine != wishes.spec.engine) {
        tools::fetch(&tools::wanted(&wishes.settings)?, cache, ui)?;
    }
    let image =
        GuestImage::ensure(wishes.spec.engine.packages(), &Builder(backend, cache), cache, ui)
            .context("cannot build the guest's image")?;
    for plan in wishes
        .clusters
        .iter()
        .filter(|plan| record.is_none_or(|record| !record.clusters.contains_key(&plan.name)))
    {
        if let Some(NodeSource::Assembled(binaries)) = &plan.source {
            let node = NodeImage::ensure(binaries, &Builder(backend, cache), cache, ui);
            nodes.push(node.context("cannot assemble the node image")?);
        }
    }
    Ok((image, nodes))
}

pub async fn run(machine: &Machine, paths: &Paths, command: ImageCommand) -> Result<()> {
    let ui = &Ui::new();
    let gather = |flags: &MachineFlags| {
        Wishes::read(machine, paths, flags, false)?.allowed(paths, Purpose::Images)
    };
    let build = |flags: &MachineFlags| {
        let wishes = gather(flags)?;
        ensure(&wishes, None, wishes.choose_backend(ui)?, ui)
    };
    match command {
        ImageCommand::Build(flags) => {
            let (guest, nodes) = build(&flags)?;
            ui.say("The images are ready.");
            ui::print(guest.directory().display())?;
            nodes.iter().try_for_each(|node| ui::print(node.archive.display()))
        }
        ImageCommand::Export { bundle, flags } => {
            let (guest, nodes) = build(&flags)?;
            let nodes = nodes.iter().map(|node| node.archive.with_file_name(""));
            let images: Vec<PathBuf> = nodes.chain([guest.directory().into()]).collect();
            let sha256 = bundle::export(&images, &bundle, ui)
                .with_context(|| format!("cannot write {}", bundle.display()))?;
            ui.say("The images are exported.");
            ui::print(format_args!("{sha256}  {}", bundle.display()))
        }
        ImageCommand::List(format) => cache::list(paths, &format),
        ImageCommand::Prune => cache::prune(paths, ui).await,
        ImageCommand::Import { bundle, sha256 } => {
            let wishes = gather(&MachineFlags::default())?;
            import(&bundle, sha256, &wishes, ui).with_context(|| format!("cannot import {bundle}"))
        }
    }
}

fn import(source: &str, sha256: Option<Sha256>, wishes: &Wishes, ui: &Ui) -> Result<()> {
    let sha256 = sha256.map(|hash| hash.0);
    let manifest = match (source.parse::<Url>(), sha256) {
        (Ok(_), None) => bad_input!("a download must be checked; give its hash with --sha256"),
        (Ok(Url(url)), Some(sha256)) => {
            let artifact =
                Artifact { name: "the images".into(), urls: vec![url], sha256, size: None };
            let download = wishes.cache.fetch(&[artifact], ui)?.remove(0);
            let manifest = bundle::import(&download, None, &wishes.cache, ui)?;
            std::fs::remove_file(download)?;
            manifest
        }
        (Err(_), sha256) => {
            bundle::import(Path::new(source), sha256.as_deref(), &wishes.cache, ui)?
        }
    };
    ui.say("The images are ready.");
    if manifest.slipway != env!("CARGO_PKG_VERSION") {
        ui.say(&format!(
            "warning: they are from Slipway {}; if this one needs others, `up` will build those.",
            manifest.slipway
        ));
    }
    manifest.images.keys().try_for_each(ui::print)
}

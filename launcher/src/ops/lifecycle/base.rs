//! The base layer: a data disk that has only a node image. New machines start from it, so that the
//! image is pulled and unpacked once for the user.
//!
//! The first machine that needs the image leaves the base behind, before it has run anything.

use anyhow::Result;
use slipway_guest::boot::DATA_DISK;
use slipway_images::node::{Binaries, NodeImage};
use slipway_images::{Progress, sha256_of_bytes};

use super::save;
use crate::cluster::Clusters;
use crate::config::cluster::node_image::NodeSource;
use crate::config::cluster::plan::Plan;
use crate::driver::{self, Builder};
use crate::engine::{self, EngineApi};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths::Paths;
use crate::platform::reporter::Reporter;
use crate::store::sandbox::Prepared;
use crate::store::{Machine, Record};
use crate::supervisor::control::Request;

/// Begins the key of each base among the prepared snapshots.
pub const KEY_PREFIX: &str = "base-";
/// Raise this when a base of an earlier release must no longer be used.
const REVISION: u32 = 1;
const SCRIPT: &str = include_str!("base.sh");

pub struct Base<'a> {
    pub machine: &'a Machine,
    pub paths: &'a Paths,
    pub resolved: &'a ResolvedConfig,
    pub reporter: &'a Reporter,
}

impl Base<'_> {
    /// The first cluster whose node image is public and cannot change.
    fn plan(&self) -> Option<&Plan> {
        let Self { resolved, .. } = self;
        let restrictions = resolved.isolation.restrictions();
        // A record of a sandbox's egress must include the pull.
        let is_recorded = restrictions.is_some_and(|restrictions| restrictions.is_recorded);
        if is_recorded || !engine::of(resolved.spec.engine).features().has_docker_api {
            return None;
        }
        resolved.clusters.iter().find(|plan| {
            plan.published_version().is_some()
                || matches!(plan.source, Some(NodeSource::Assembled(Binaries::CondaForge)))
        })
    }

    /// The key covers each setting that can run code in the guest before the base is saved, so that
    /// one project cannot prepare a disk for another.
    fn key(&self, record: &Record) -> Result<Option<String>> {
        let Self { paths, resolved, reporter, .. } = self;
        let image = match self.plan().and_then(|plan| plan.source.as_ref()) {
            None => return Ok(None),
            Some(NodeSource::Named(name)) => name.clone(),
            Some(NodeSource::Assembled(binaries)) => {
                let cache = &resolved.cache;
                let builder = Builder { backend: record.backend, cache, helper: &paths.helper };
                NodeImage::ensure(binaries, &builder, cache, *reporter)?.tag
            }
        };
        let spec = &record.spec;
        let guest = (record.image.file_name(), &spec.kernel, spec.engine, &spec.docker, &spec.env);
        let disk = (spec.disk_bytes, record.has_containerd_image_store());
        let inputs = format!("{:?}", (REVISION, image, guest, disk));
        Ok(Some(format!("{KEY_PREFIX}{:.16}", sha256_of_bytes(inputs.as_bytes()))))
    }

    /// Gives a machine that has no disk yet the base as its disk, if there is one.
    pub async fn install(&self, record: &Record) -> Result<()> {
        let Self { machine, paths, reporter, .. } = self;
        let Some(key) = self.key(record)? else { return Ok(()) };
        if !Prepared::peek(paths, &key).exists() {
            return Ok(());
        }
        let prepared = Prepared::hold(paths, &key, reporter).await?;
        if prepared.snapshot.exists() {
            let features = driver::of(record.backend).features();
            machine.replace_disk(&prepared.snapshot.disk(), features, *reporter)?;
        }
        Ok(())
    }

    /// Has a machine that was just created get its node image, and saves its disk as the base. That
    /// is left to a later machine if the user has put anything else on the disk meanwhile.
    pub async fn create(&self, record: &mut Record) -> Result<()> {
        let Self { machine, paths, resolved, reporter } = self;
        let Some((key, plan)) = self.key(record)?.zip(self.plan()) else { return Ok(()) };
        // A script may set up the way to the registry, and `load` may bring the image itself.
        let has_earlier_steps =
            resolved.settings.provision.is_some() || resolved.settings.load.is_some();
        if has_earlier_steps && matches!(plan.source, Some(NodeSource::Named(_))) {
            return Ok(());
        }
        let api = EngineApi::of(machine, record);
        if Prepared::peek(paths, &key).exists() || !api.containers().await?.is_empty() {
            return Ok(());
        }
        let script = |action: &str| api.engine.script(SCRIPT, &[action, DATA_DISK]);
        api.agent.run(script("begin")).await?;
        let mut clusters = Clusters::new(machine, record, &paths.helper, reporter);
        clusters.provide_node_image(plan, &resolved.cache).await?;

        let prepared = Prepared::hold(paths, &key, reporter).await?;
        let is_clean = async || -> Result<bool> {
            Ok(api.storage().await?.has_only_one_image()
                && api.agent.succeeds(script("check")).await?)
        };
        if prepared.snapshot.exists() || !is_clean().await? {
            return Ok(());
        }
        reporter.step("Keeping the node image for later machines");
        api.agent.run(script("hide-identity")).await?;
        let request = Request::SnapshotDisk(prepared.snapshot.directory().into());
        let saved = save::ask_to_save(machine, record, request).await;
        api.agent.run(script("restore-identity")).await?;
        match saved {
            Ok(()) if is_clean().await? => Ok(()),
            Ok(()) => prepared.snapshot.0.clear(),
            Err(cause) => {
                reporter.say(&format!(
                    "warning: cannot keep the node image for later machines: {cause:#}"
                ));
                Ok(())
            }
        }
    }
}

//! The base layer: a data disk that has only a node image. New machines start from it, so that the
//! image is pulled and unpacked once for the user.
//!
//! The first machine that needs the image leaves the base behind, before it has run anything.

use anyhow::{Result, ensure};
use slipway_guest::boot::DATA_DISK;
use slipway_guest::protocol::Command;
use slipway_images::node::{Binaries, NodeImage};
use slipway_images::{Progress, sha256_of_bytes};

use super::save;
use crate::cluster::Clusters;
use crate::config::cluster::node_image::NodeSource;
use crate::config::cluster::plan::Plan;
use crate::driver::Builder;
use crate::engine::{self, EngineApi};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::platform::paths::Paths;
use crate::platform::reporter::{Observer, Reporter};
use crate::store::sandbox::Prepared;
use crate::store::snapshot::Snapshot;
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

fn script(api: &EngineApi, action: &str) -> Command {
    api.engine.script(SCRIPT, &[action, DATA_DISK])
}

/// The command's own reporter would publish its later steps under this lock, and not the machine's.
async fn hold(paths: &Paths, key: &str) -> Result<Prepared> {
    struct Nobody;
    impl Observer for Nobody {}
    Prepared::hold(paths, key, &Reporter::new(Box::new(Nobody))).await
}

impl Base<'_> {
    /// The first cluster whose node image is public and cannot change.
    fn plan(&self) -> Option<&Plan> {
        let Self { resolved, .. } = self;
        let restrictions = resolved.isolation.restrictions();
        // A record of a sandbox's egress must include the pull.
        let is_recorded = restrictions.is_some_and(|restrictions| restrictions.is_recorded);
        // These can name programs, whose contents the key would not cover.
        let project = resolved.project.as_ref().map(|project| &project.settings);
        let runs_own_code = resolved.spec.kernel.is_some()
            || project.is_some_and(|settings| settings.env.is_some() || settings.docker.is_some());
        if is_recorded
            || runs_own_code
            || !engine::of(resolved.spec.engine).features().has_docker_api
        {
            return None;
        }
        resolved.clusters.iter().find(|plan| {
            plan.published_version().is_some()
                || matches!(plan.source, Some(NodeSource::Assembled(Binaries::CondaForge)))
        })
    }

    /// The key covers the guest, so that one project's lock file cannot prepare a disk for another.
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
        let guest = (record.image.file_name(), spec.engine, &spec.docker, &spec.env);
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
        let prepared = hold(paths, &key).await?;
        if prepared.snapshot.exists() {
            machine.copy_disk_from(&prepared.snapshot.disk(), *reporter)?;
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
        let mut clusters = Clusters::new(machine, record, &paths.helper, reporter);
        clusters.provide_node_image(plan, &resolved.cache).await?;

        reporter.step("Keeping the node image for later machines");
        if let Err(cause) = self.publish(&api, record, &key).await {
            reporter
                .say(&format!("note: the node image is not kept for later machines: {cause:#}"));
        }
        self.discard_candidate()
    }

    fn candidate(&self) -> Snapshot {
        Snapshot::at(self.machine.directory.join("base-candidate"))
    }

    /// An interrupted first start may also have left one.
    pub fn discard_candidate(&self) -> Result<()> {
        self.candidate().0.clear()
    }

    /// Others see the disk only once it is known to hold nothing of the user's.
    async fn publish(&self, api: &EngineApi, record: &Record, key: &str) -> Result<()> {
        let candidate = self.candidate();
        api.agent.run(script(api, "hide-identity")).await?;
        let request = Request::SnapshotUnusedDisk(candidate.directory().into());
        let saved = save::ask_to_save(self.machine, record, request).await;
        api.agent.run(script(api, "restore-identity")).await?;
        saved?;
        ensure!(api.agent.succeeds(script(api, "check")).await?, "the machine was used meanwhile");
        candidate.share_with(&hold(self.paths, key).await?.snapshot)
    }
}

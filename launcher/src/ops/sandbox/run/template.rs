//! The snapshot that sandboxes with the same settings start from: it is prepared once, and kept
//! current.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use slipway_net::{EgressPolicy, Event, GATEWAY};

use super::inputs::Inputs;
use super::options::Workdir;
use super::{key, with_sandbox};
use crate::config::consent::Purpose;
use crate::driver;
use crate::engine::EngineApi;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::up::{self, Occasion};
use crate::ops::lifecycle::{save, stop};
use crate::ops::settings::resolve::{Overrides, ResolvedConfig};
use crate::platform::reporter::Reporter;
use crate::store::sandbox::{Prepared, prepared_marker};
use crate::store::snapshot::Snapshot;
use crate::store::{Machine, Record, egress_log};

impl Slipway {
    pub(in crate::ops) fn resolve_sandbox(
        &self,
        overrides: &Overrides,
        workdir: Workdir,
    ) -> Result<ResolvedConfig> {
        let mut resolved = self.resolve(overrides, Purpose::Sandbox)?.pinned(overrides.locked)?;
        resolved.isolation.secret_values()?;
        if workdir == Workdir::Copy {
            resolved.copy_the_directory()?;
        }
        Ok(resolved)
    }
}

pub struct Template<'a> {
    slipway: &'a Slipway,
    /// The configuration of the sandboxes that start from the snapshot.
    pub resolved: ResolvedConfig,
    preparing: ResolvedConfig,
    key: String,
    /// The directory that receives the logs if preparing fails.
    logs: Option<PathBuf>,
    pub events_of_preparing: Vec<Event>,
}

impl<'a> Template<'a> {
    pub fn new(
        slipway: &'a Slipway,
        mut resolved: ResolvedConfig,
        no_network: bool,
        logs: Option<PathBuf>,
    ) -> Result<Self> {
        resolved.name_the_file(&slipway.reporter);
        warn_of_a_proxy_out_of_reach(&resolved, &slipway.reporter);
        let backend = driver::select(resolved.spec.backend)?.backend;
        let key = key::of(&resolved, backend, &slipway.paths)?;
        let mut preparing = resolved.for_preparing();
        let has_scripts =
            resolved.settings.provision.as_ref().is_some_and(|scripts| !scripts.is_empty());
        preparing.logs_file_use = has_scripts;
        // The key covers these images, so the snapshot already contains them.
        resolved.settings.load = None;
        resolved.clusters.iter_mut().for_each(|plan| plan.load.clear());
        if no_network {
            resolved.isolation.egress = EgressPolicy::Closed;
        }
        Ok(Self { slipway, resolved, preparing, key, logs, events_of_preparing: Vec::new() })
    }

    /// Starts each of `machines` from the snapshot. The caller stops them, also after a failure.
    pub async fn start(&mut self, machines: &[&Machine]) -> Result<Vec<Record>> {
        // Recorded egress includes the preparing run, so recording forces a new snapshot.
        let is_recorded = self
            .preparing
            .isolation
            .restrictions()
            .is_some_and(|restrictions| restrictions.is_recorded);
        for is_outdated in [is_recorded, true] {
            if let Some(records) = self.attempt(machines, is_outdated).await? {
                return Ok(records);
            }
            for machine in machines {
                stop::halt(machine, true).await?;
            }
        }
        bail!(Failure::new(
            ErrorCode::PullFailed,
            "an image keeps changing in its registry",
            "pin it with `slipway lock`"
        ))
    }

    /// `None` if the snapshot has an image that is out of date.
    async fn attempt(
        &mut self,
        machines: &[&Machine],
        is_outdated: bool,
    ) -> Result<Option<Vec<Record>>> {
        let slipway @ Slipway { paths, reporter, .. } = self.slipway;
        let prepared = Prepared::hold(paths, &self.key, reporter).await?;
        let snapshot = &prepared.snapshot;
        let mut tags = BTreeSet::new();
        if is_outdated || !self.can_start_from(snapshot) {
            snapshot.0.clear()?;
            self.prepare(&prepared).await?;
        } else {
            tags = snapshot
                .record(&Machine::sandbox_at(snapshot.directory().into()))?
                .loaded
                .pulled_tags;
        }
        // The registries may be open only to the preparing run.
        if self.resolved.isolation != self.preparing.isolation && !tags.is_empty() {
            let mut resolved = self.resolved.clone();
            resolved.isolation = self.preparing.isolation.clone();
            let mut is_current = true;
            let check = async |machine: &Machine| {
                slipway.install_fork(snapshot, machine, &resolved)?;
                let api = EngineApi::of(machine, &slipway.start_fork(machine, &resolved).await?);
                is_current = are_current(&api, &std::mem::take(&mut tags), reporter).await?;
                Ok(0)
            };
            with_sandbox(paths, self.logs.as_deref(), reporter, check).await?;
            if !is_current {
                return Ok(None);
            }
        }
        for machine in machines {
            slipway.install_fork(snapshot, machine, &self.resolved)?;
            if machine.sandbox_name().is_some() {
                snapshot.share_with(&machine.fork_point())?;
            }
        }
        drop(prepared);
        let starts = machines.iter().map(|machine| slipway.start_fork(machine, &self.resolved));
        let records = join_all(starts).await.into_iter().collect::<Result<Vec<_>>>()?;
        let is_current =
            are_current(&EngineApi::of(machines[0], &records[0]), &tags, reporter).await?;
        Ok(is_current.then_some(records))
    }

    /// Whether the snapshot is usable and current. Tells the user if one of its inputs has changed.
    fn can_start_from(&self, snapshot: &Snapshot) -> bool {
        let is_usable = snapshot.exists() && driver::check_memory(snapshot).is_ok();
        let Some(inputs) = Inputs::of(snapshot).filter(|_| is_usable) else { return false };
        let Some(changes) = inputs.changes() else { return true };
        self.slipway.reporter.say(&changes);
        false
    }

    async fn prepare(&mut self, prepared: &Prepared) -> Result<()> {
        let Slipway { paths, reporter, .. } = self.slipway;
        reporter.say("Preparing a snapshot, from which later runs with these settings will start.");
        let began = SystemTime::now();
        let work = async |machine: &Machine| {
            let record =
                up::bring_up(machine, paths, &self.preparing, Occasion::Up, reporter).await?;
            self.events_of_preparing = egress_log::read(machine);
            if record.isolation.is_directory_copied {
                let EngineApi { agent, engine, .. } = EngineApi::of(machine, &record);
                agent.run(engine.command(&["touch", &prepared_marker()])).await?;
            }
            let driver = driver::of(record.backend);
            if driver.why_cannot_save().is_none() {
                save::save(machine, &record, &prepared.snapshot, reporter).await?;
            } else {
                stop::stop(machine, false, reporter).await?;
                prepared.snapshot.take_at_rest(machine)?;
            }
            let mut inputs = Inputs::default();
            let shares = record.shares.roots(driver::features_of(&record));
            for (tag, share) in shares.filter(|_| self.preparing.logs_file_use) {
                inputs.add(&share.path, &machine.use_log(&tag), began)?;
            }
            inputs.write(&prepared.snapshot).map(|()| 0)
        };
        with_sandbox(paths, self.logs.as_deref(), reporter, work).await.map(drop)
    }
}

/// Whether each tag in its registry still points to the image that the engine has.
async fn are_current(
    api: &EngineApi,
    tags: &BTreeSet<String>,
    reporter: &Reporter,
) -> Result<bool> {
    for tag in tags {
        let before = api.image_id(tag).await?;
        let hint = || {
            format!(
                "cannot tell whether {tag} has changed; pin it with `slipway lock`, or by its digest"
            )
        };
        api.pull(tag, reporter).await.with_context(hint)?;
        if before.is_some() && api.image_id(tag).await? != before {
            reporter.say(&format!("{tag} has changed since the snapshot was prepared."));
            return Ok(false);
        }
    }
    Ok(true)
}

/// A proxy on the host's loopback could reach every loopback port, so the user must allow it.
fn warn_of_a_proxy_out_of_reach(resolved: &ResolvedConfig, reporter: &Reporter) {
    let Some(restrictions) = resolved.isolation.restrictions() else { return };
    let host = std::net::IpAddr::from(GATEWAY).into();
    let ports = restrictions
        .proxies
        .iter()
        .filter(|proxy| proxy.site == host)
        .filter_map(|proxy| proxy.port);
    if let Some(port) =
        ports.into_iter().find(|port| restrictions.refusal_by_proxy(&host, *port).is_some())
    {
        reporter.say(&format!(
            "warning: a sandbox cannot reach your proxy on the host's loopback; to allow it, add \
             `sandbox_allows: host:{port}` to the settings."
        ));
    }
}

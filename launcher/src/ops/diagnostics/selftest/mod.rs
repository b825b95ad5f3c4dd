//! `doctor --selftest`: tests the main features on a throwaway machine.

mod facts;
mod trials;

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use slipway_images::Progress;
use slipway_share::Access;

pub use self::facts::HostFacts;
use self::trials::Trials;
use crate::config::Mount;
use crate::config::shares::Shares;
use crate::driver;
use crate::model::error;
use crate::model::ports::Exposure;
use crate::model::scalar::choice;
use crate::ops::Slipway;
use crate::ops::sandbox::run::with_sandbox;
use crate::ops::settings::resolve::Overrides;
use crate::platform::files;
use crate::platform::reporter::Reporter;
use crate::store::Machine;

choice!(/// How a trial has ended.
Verdict, "a verdict", { Passed = "passed", Failed = "failed", Skipped = "skipped" });

/// The result of one trial.
#[derive(Serialize)]
pub struct TrialResult {
    /// Such as `container` or `dns`.
    pub name: &'static str,
    /// Whether the trial passed, failed or was skipped.
    pub verdict: Verdict,
    /// How long it took.
    pub milliseconds: u64,
    /// What was seen, or why it has failed or was skipped.
    pub detail: String,
}

/// What a self-test has found. The JSON form is stable: it only ever gains keys.
#[derive(Serialize)]
pub struct SelfTest {
    /// Where it ran.
    pub host: HostFacts,
    /// In the order in which they ran.
    pub results: Vec<TrialResult>,
}

impl SelfTest {
    /// Whether nothing has failed.
    pub fn has_passed(&self) -> bool {
        self.results.iter().all(|result| result.verdict != Verdict::Failed)
    }
}

/// The error that marks a trial as skipped, with the reason why it does not apply to this host.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Skipped(String);

struct Results<'a> {
    all: Vec<TrialResult>,
    reporter: &'a Reporter,
}

impl Results<'_> {
    /// Runs a trial, unless the one that it `needs` has not passed.
    async fn add(
        &mut self,
        name: &'static str,
        needs: Option<&str>,
        trial: impl Future<Output = Result<String>>,
    ) {
        let has_passed = |name: &&str| {
            self.all.iter().any(|result| result.name == *name && result.verdict == Verdict::Passed)
        };
        let began = Instant::now();
        let outcome = match needs.filter(|name| !has_passed(name)) {
            Some(missing) => Err(Skipped(format!("it needs the {missing}")).into()),
            None => {
                self.reporter.step(&format!("Testing: {name}"));
                trial.await
            }
        };
        let (verdict, detail) = match outcome {
            Ok(seen) => (Verdict::Passed, seen),
            Err(cause) if cause.is::<Skipped>() => (Verdict::Skipped, cause.to_string()),
            Err(cause) => (Verdict::Failed, error::describe(&cause)),
        };
        let milliseconds = began.elapsed().as_millis() as u64;
        self.all.push(TrialResult { name, verdict, milliseconds, detail });
    }
}

impl Slipway {
    /// Tries a container, a share, a port, DNS and a snapshot, and a cluster if `overrides` ask for
    /// one. The machine has the profile's settings, but none of its shares, images or scripts.
    pub async fn selftest(&self, overrides: &Overrides) -> Result<SelfTest> {
        let Self { paths, reporter, .. } = self;
        let mut resolved = self.resolve_for_our_commands(overrides)?.pinned(overrides.locked)?;
        resolved.isolation.restrict(|restrictions| restrictions.allowed = None);
        resolved.isolation.secrets.0.clear();
        resolved.spec.mounts.clear();
        resolved.spec.registry = None;
        resolved.spec.ports = Exposure::Loopback;
        resolved.settings.provision = None;
        resolved.settings.load = None;
        resolved.pinned_images.clear();
        let mut clusters = std::mem::take(&mut resolved.clusters);
        clusters.retain(|plan| plan.is_main && overrides.settings.kubernetes.is_some());

        let backend = driver::select(resolved.spec.backend).ok().map(|selection| selection.backend);
        let host = HostFacts::gather(backend, &resolved.spec, paths)?;
        let mut results = Results { all: Vec::new(), reporter };
        let work = async |machine: &Machine| {
            // The directory is deleted with the machine, even if this command is killed.
            let shared = &machine.directory.join("shared");
            files::create_private_directory(shared)?;
            resolved.shares = Shares::resolve(None, &[Mount::new(shared, Access::Writable)])?;
            let trials = Trials { machine, paths, resolved: &resolved, shared, reporter };
            results.add("machine", None, trials.machine()).await;
            results.add("container", Some("machine"), trials.container()).await;
            results.add("share", Some("container"), trials.share()).await;
            results.add("lock", Some("container"), trials.lock()).await;
            results.add("port", Some("container"), trials.port()).await;
            results.add("dns", Some("container"), trials.dns()).await;
            results.add("snapshot", Some("machine"), trials.snapshot()).await;
            if !clusters.is_empty() {
                results.add("cluster", Some("machine"), trials.cluster(clusters)).await;
            }
            Ok(0)
        };
        with_sandbox(paths, None, reporter, work).await?;
        reporter.say("The self-test has ended, and its machine is deleted.");
        Ok(SelfTest { host, results: results.all })
    }
}

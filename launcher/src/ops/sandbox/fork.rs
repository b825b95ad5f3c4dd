//! Starts a sandbox from a snapshot of another.

use std::fs;

use anyhow::Result;

use crate::driver;
use crate::ops::Slipway;
use crate::ops::lifecycle::up::{self, Occasion};
use crate::ops::settings::resolve::ResolvedConfig;
use crate::store::snapshot::Snapshot;
use crate::store::{Keys, Machine, Record};

impl Slipway {
    /// Makes the stopped `machine` a copy of `snapshot` under the rules of `resolved`, with a new
    /// identity.
    pub(in crate::ops) fn install_fork(
        &self,
        snapshot: &Snapshot,
        machine: &Machine,
        resolved: &ResolvedConfig,
    ) -> Result<()> {
        let mut record = snapshot.record(machine)?;
        record.isolation = resolved.isolation.clone();
        let features = driver::of(record.backend).features();
        snapshot.install(machine, &record, features, true, &self.reporter)?;
        // The copied kubeconfig points to the source's clusters.
        let _ = fs::remove_file(machine.kubeconfig());
        Ok(fs::remove_file(Keys::host_key_file(machine))?)
    }

    /// Resumes the fork, or boots it from its disk if its memory cannot be restored.
    pub(in crate::ops) async fn start_fork(
        &self,
        machine: &Machine,
        resolved: &ResolvedConfig,
    ) -> Result<Record> {
        let Self { paths, reporter, .. } = self;
        let start = || up::bring_up(machine, paths, resolved, Occasion::Up, reporter);
        match start().await {
            Err(cause) if machine.suspension().exists() => {
                let cause = cause.root_cause();
                reporter.say(&format!(
                    "warning: booting the sandbox, because it cannot be resumed: {cause}"
                ));
                machine.suspension().0.clear()?;
                start().await
            }
            outcome => outcome,
        }
    }
}

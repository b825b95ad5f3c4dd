//! Starts a cluster's nodes, and waits until they are Ready.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use slipway_images::Progress;

use super::Clusters;
use super::health::{Expected, boot_id};
use super::restarted::Starts;
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::driver;
use crate::kube_api::ApiServer;

/// Kubernetes backs off for minutes before it tries a failed container again.
const TIMEOUT_FACTOR: u32 = 3;

impl Clusters<'_> {
    async fn credentials(&mut self, name: &Name) -> Result<Credentials> {
        if let Some(known) =
            self.record.clusters.get(name).and_then(|cluster| cluster.credentials.clone())
        {
            return Ok(known);
        }
        let credentials = super::credentials_of(&self.api, name).await?;
        if self.machine.policy.may_be_a_fork {
            self.update(name, |cluster| cluster.credentials = Some(credentials.clone()))?;
        }
        Ok(credentials)
    }

    pub(super) async fn check_nodes_run(&self, name: &Name) -> Result<()> {
        if let Some(node) = self.nodes_of(name).await?.iter().find(|node| !node.is_running) {
            let report = self.diagnose(name, "").await?;
            bail!("{} of the cluster {name} has stopped.\n{report}", node.name);
        }
        Ok(())
    }

    pub(super) async fn start_and_wait(&mut self, name: &Name) -> Result<Credentials> {
        let engine = self.api.engine;
        let agent = self.api.agent.clone();
        let nodes = self.nodes_of(name).await?;
        let stopped: Vec<&str> =
            nodes.iter().filter(|node| !node.is_running).map(|node| node.name.as_str()).collect();
        if !stopped.is_empty() {
            self.reporter.step(&format!("Starting the nodes of the cluster {name}"));
            agent.run(engine.client_command(&[&["start"], &stopped[..]].concat())).await?;
        }
        self.block_ranges_early(name).await;
        let credentials =
            async { super::forwarded(self.machine, self.credentials(name).await?).await }.await;
        if credentials.is_err() {
            self.check_nodes_run(name).await?;
        }
        let credentials = credentials?;

        let expected = Expected {
            nodes: nodes.iter().filter(|node| node.is_node()).count(),
            boot_id: boot_id(&self.api).await?,
            ready: self.has_default_network(name),
        };
        let server =
            ApiServer::new(&credentials).context("the cluster's certificates cannot be used")?;
        let mut timer = driver::stall_timer(self.record);
        let mut has_shown_step = false;
        let began = Instant::now();
        timer.limit *= TIMEOUT_FACTOR;
        while let Err(shortfall) = expected.check(&server).await {
            if !has_shown_step {
                has_shown_step = true;
                self.reporter.step(&format!("Waiting for the cluster {name}"));
            }
            self.reporter.detail(&shortfall);
            self.check_nodes_run(name).await?;
            if timer.has_expired(&shortfall) {
                bail!(
                    "the cluster {name} {}: {shortfall}.\n{}",
                    timer.complaint(),
                    self.diagnose(name, &shortfall).await?
                );
            }
            tokio::time::sleep(Duration::from_secs(1).max(began.elapsed() / 50)).await;
        }
        if self.rebooted.contains(name) || !stopped.is_empty() {
            let starts = Starts::of(&self.api, &nodes).await?;
            // If this fails, the leases expire by themselves.
            let _ = starts.release_dead_leases(&server).await;
            self.restarted.insert(name.clone(), starts);
        }
        Ok(credentials)
    }
}

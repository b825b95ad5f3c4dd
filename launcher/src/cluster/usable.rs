//! Waits until a cluster whose nodes are Ready can be used.

use std::time::Duration;

use anyhow::Result;
use slipway_images::Progress;

use super::restarted::Starts;
use super::{Clusters, api_server, probes};
use crate::config::values::Name;
use crate::driver;
use crate::engine::Container;
use crate::kube_api::ApiServer;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_NAMED_PODS: usize = 3;

struct Shortfall {
    cause: String,
    /// This falls as the cluster makes progress.
    missing_pods: usize,
}

impl Clusters<'_> {
    /// `starts` is given if the nodes have just been restarted.
    async fn shortfall(
        &self,
        name: &Name,
        server: &ApiServer,
        nodes: &[Container],
        starts: Option<&Starts>,
    ) -> Result<Option<Shortfall>> {
        let mut cause = None;
        if let Some(starts) = starts {
            let pods = starts.missing_pods(server).await?;
            if !pods.is_empty() {
                let mut cause = pods[..pods.len().min(MAX_NAMED_PODS)].join(", ");
                cause += if pods.len() > MAX_NAMED_PODS { " and others" } else { "" };
                let cause = format!("these pods are not ready again: {cause}");
                return Ok(Some(Shortfall { cause, missing_pods: pods.len() }));
            }
            cause = probes::node_behind(&self.api, nodes).await?;
        }
        if cause.is_none() && self.has_default_network(name) {
            cause = probes::silent_service(&self.api, server, nodes).await?;
        }
        Ok(cause.map(|cause| Shortfall { cause, missing_pods: 0 }))
    }

    /// Waits for DNS and the ingress. After a restart, it also waits for each pod that was ready
    /// before, and for its Services. The user may have broken any of these, and needs the cluster
    /// to mend that, so the wait ends with a warning and not an error.
    pub(super) async fn wait_until_usable(&mut self, name: &Name) -> Result<()> {
        let nodes = self.nodes_of(name).await?;
        let server = api_server(self.machine, &self.api, name, &nodes).await?;
        let starts = self.restarted.remove(name);
        let mut timer = driver::stall_timer(self.record);
        timer.limit /= 2;
        let mut fewest_missing = usize::MAX;
        let mut has_shown_step = false;
        loop {
            let shortfall = match self.shortfall(name, &server, &nodes, starts.as_ref()).await {
                Ok(None) => return Ok(()),
                Ok(Some(shortfall)) => shortfall,
                Err(cause) => Shortfall { cause: format!("{cause:#}"), missing_pods: usize::MAX },
            };
            if !std::mem::replace(&mut has_shown_step, true) {
                self.reporter.step(&format!("Waiting for the Services of the cluster {name}"));
            }
            self.reporter.detail(&shortfall.cause);
            self.check_nodes_run(name).await?;
            fewest_missing = fewest_missing.min(shortfall.missing_pods);
            if timer.has_expired(fewest_missing) {
                self.reporter.say(&format!(
                    "warning: the cluster {name} runs, but {}. See `{}`.",
                    shortfall.cause,
                    self.machine.command(&format!("cluster show {name}"))
                ));
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL * self.record.clock_slowdown.0.into()).await;
        }
    }
}

//! Has the agent block the clusters' ranges, and install the nodes' image service. The kind shim
//! does both for a new node, so this serves clusters that are older, adopted or deleted.

use anyhow::{Result, ensure};
use slipway_guest::boot::AGENT_PATH;
use slipway_guest::clusters::{ARGUMENT, UNKNOWN_ARGUMENT, Wanted};

use super::Clusters;
use crate::agent::Input;
use crate::config::values::Name;
use crate::engine::CLUSTER_LABEL;
use crate::model::text;

impl Clusters<'_> {
    /// Returns false if the running agent is too old for this.
    async fn tell_agent(
        &self,
        cluster: Option<&Name>,
        installs_image_service: bool,
    ) -> Result<bool> {
        let listed = self.record.running_settings().load.map(|list| list.0).unwrap_or_default();
        let mut listed_images = self.record.loaded.image_names(|item| listed.contains(item));
        for cluster in self.record.clusters.values() {
            listed_images.extend(cluster.loaded.image_names(|_| true));
        }
        let mut wanted = Wanted {
            client: self.api.engine.client().into(),
            installs_image_service,
            listed_images,
            ..Wanted::default()
        };
        for node in self.api.containers().await?.iter().filter(|node| node.is_node()) {
            wanted.existing_nodes.push(node.name.clone());
            let label = node.label(CLUSTER_LABEL);
            if node.is_running && cluster.is_some_and(|name| label == Some(name.0.as_str())) {
                wanted.running_nodes.push(node.name.clone());
            }
        }
        let command = self.api.engine.command(&[&format!("/{AGENT_PATH}"), ARGUMENT]);
        let input = serde_json::to_string(&wanted)?;
        let output = self.api.agent.exec_with(command, Input::text(&input), |_| {}).await?;
        if output.stderr.contains(UNKNOWN_ARGUMENT) {
            return Ok(false);
        }
        ensure!(output.code == 0, "{}", text::last_lines(&output.stderr, 10));
        Ok(true)
    }

    /// Ignores errors, because the nodes may still be booting. [`Self::equip_nodes`] tries again,
    /// and reports a failure.
    pub(super) async fn block_ranges_early(&self, name: &Name) {
        let _ = self.tell_agent(Some(name), false).await;
    }

    pub(super) async fn equip_nodes(&self, name: &Name) -> Result<()> {
        let cluster = self.record.clusters.get(name);
        let has_engine_images = cluster.is_some_and(|cluster| cluster.has_engine_images);
        if !self.tell_agent(Some(name), has_engine_images).await? {
            self.reporter.say(&format!(
                "The machine runs the agent of an older Slipway, so pods may start outdated \
                 images; run `{}`.",
                self.machine.command("restart")
            ));
        }
        Ok(())
    }

    /// Call this after deleting a cluster, or after loading an image of the `load` setting.
    pub(super) async fn update_agent(&self) -> Result<()> {
        self.tell_agent(None, false).await.map(drop)
    }
}

//! Saves a cluster's state on the data disk, and puts the cluster back to it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use slipway_guest::boot::DATA_DISK;
use slipway_guest::clusters::NODE_RECORDS;
use slipway_images::{Cache, Progress};

use super::Clusters;
use crate::config::values::Name;
use crate::engine::{Container, first_process};
use crate::model::error::{ErrorCode, Failure};
use crate::model::json::elements;
use crate::store::{ClusterRecord, SavedCluster};

const SCRIPT: &str = include_str!("reset.sh");
/// On the data disk. The name is the format's version.
const SAVED_CLUSTERS: &str = "saved-clusters/1";

/// The guest's path of a node's `/var`. A bind mount there holds the user's files, which no reset
/// may delete.
fn volume_of(inspection: &Value) -> Option<&str> {
    let mut mounts = elements(&inspection["Mounts"]).iter();
    let mount = mounts.find(|mount| mount["Destination"] == "/var" && mount["Type"] == "volume")?;
    mount["Source"].as_str()
}

fn ids_of(nodes: &[Container]) -> BTreeSet<String> {
    nodes.iter().map(|node| node.id.clone()).collect()
}

impl Clusters<'_> {
    fn saved_directory(&self, name: &Name) -> String {
        format!("{DATA_DISK}/{SAVED_CLUSTERS}/{}.{name}", self.record.spec.engine)
    }

    /// The script has its own session, so that it unpauses the nodes even if this process dies.
    async fn run_script(&self, action: &str, name: &Name, arguments: &[&str]) -> Result<()> {
        let (saved, records) = (self.saved_directory(name), format!("{DATA_DISK}/{NODE_RECORDS}"));
        let script = ["setsid", "--wait", "bash", "-c", SCRIPT, "reset", action, &saved, &records];
        let command = self.api.engine.command(&[&script[..], arguments].concat());
        self.api.agent.run(command).await.map(drop)
    }

    /// The load balancer in front of several control planes has no state.
    async fn stateful_nodes(&self, name: &Name) -> Result<Vec<Container>> {
        let mut nodes = self.nodes_of(name).await?;
        nodes.retain(Container::is_node);
        Ok(nodes)
    }

    fn own_record(&self, name: &Name) -> Result<&ClusterRecord> {
        self.record.clusters.get(name).filter(|cluster| cluster.is_complete).with_context(|| {
            Failure::new(
                ErrorCode::NoCluster,
                format!("Slipway has created no cluster {name}"),
                format!("see `{}`", self.machine.command("cluster list")),
            )
        })
    }

    /// Replaces the state to which [`Self::reset`] returns.
    pub async fn save(&mut self, name: &Name) -> Result<()> {
        if self.own_record(name)?.is_being_reset {
            let hint = format!("finish it with `{}`", self.machine.command("up"));
            bail!(Failure::new(ErrorCode::NotRunning, "the last reset was interrupted", hint));
        }
        self.reporter.step(&format!("Saving the cluster {name}"));
        let nodes = self.stateful_nodes(name).await?;
        let mut arguments: Vec<String> = vec![self.api.engine.client().into()];
        for node in &nodes {
            let inspection = self.api.describe(&node.name).await?;
            let Some(pid) = first_process(&inspection) else {
                let hint = format!("start it with `{}`", self.machine.command("up"));
                let cause = format!("{} has stopped", node.name);
                bail!(Failure::new(ErrorCode::NotRunning, cause, hint));
            };
            let volume = volume_of(&inspection)
                .with_context(|| format!("{} has no volume at /var", node.name))?;
            arguments.extend([node.name.clone(), pid.to_string(), volume.into()]);
        }
        let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
        self.run_script("save", name, &arguments).await?;
        self.update(name, |cluster| {
            cluster.awaits_first_save = false;
            cluster.saved = Some(SavedCluster {
                nodes: ids_of(&nodes),
                addons: cluster.addons.clone(),
                registry_hosts: cluster.registry_hosts.clone(),
            });
        })
    }

    /// A cluster is still useful if this fails.
    pub(super) async fn save_if_new(&mut self, name: &Name) -> Result<()> {
        if !self.record.clusters.get(name).is_some_and(|cluster| cluster.awaits_first_save) {
            return Ok(());
        }
        if let Err(cause) = self.save(name).await {
            self.reporter.say(&format!(
                "warning: the cluster {name} cannot be reset until `{}` succeeds: {cause:#}",
                self.machine.command(&format!("cluster save {name}"))
            ));
        }
        self.update(name, |cluster| cluster.awaits_first_save = false)
    }

    /// Fails if the cluster's present nodes have no saved state.
    pub async fn saved_state(&self, name: &Name) -> Result<SavedCluster> {
        let nodes = ids_of(&self.stateful_nodes(name).await?);
        let saved = self.own_record(name)?.saved.clone().filter(|saved| saved.nodes == nodes);
        saved.with_context(|| {
            let save = self.machine.command(&format!("cluster save {name}"));
            Failure::new(
                ErrorCode::NoSnapshot,
                format!("the cluster {name} has no saved state"),
                format!("`{save}` saves its present state, for later resets"),
            )
        })
    }

    /// Leaves the nodes stopped.
    async fn restore_nodes(&mut self, name: &Name) -> Result<()> {
        let saved = self.saved_state(name).await?;
        self.reporter.step(&format!("Resetting the cluster {name}"));
        let nodes = self.stateful_nodes(name).await?;
        self.api.kill_until_started(&nodes).await?;
        self.update(name, |cluster| cluster.is_being_reset = true)?;
        self.run_script("restore", name, &[]).await?;
        let has_started = self.stateful_nodes(name).await?.iter().any(|node| node.is_running);
        ensure!(
            !has_started,
            "a node of the cluster {name} was started during the reset; reset it again"
        );
        self.update(name, |cluster| {
            cluster.addons = saved.addons;
            cluster.registry_hosts = saved.registry_hosts;
            cluster.is_being_reset = false;
        })
    }

    /// A reset that was interrupted has left a mixture of two states.
    pub(super) async fn finish_reset(&mut self, name: &Name) -> Result<()> {
        match self.record.clusters.get(name).is_some_and(|cluster| cluster.is_being_reset) {
            true => self.restore_nodes(name).await,
            false => Ok(()),
        }
    }

    /// The cluster keeps the add-ons that it has now, since the settings ask for those.
    pub async fn reset(&mut self, name: &Name, cache: &Cache) -> Result<()> {
        let addons = self.own_record(name)?.addons.clone();
        self.restore_nodes(name).await?;
        self.start(name).await?;
        self.settle_addons(name, &addons, cache).await?;
        self.wait_until_usable(name).await
    }

    pub(super) async fn delete_saved_state(&self, name: &Name) -> Result<()> {
        let remove = self.api.engine.command(&["rm", "-rf", &self.saved_directory(name)]);
        self.api.agent.run(remove).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_volume_of_the_engines_is_saved_and_restored() {
        let node = |kind: &str| {
            json!({"Mounts": [
                {"Type": "volume", "Destination": "/data", "Source": "/other"},
                {"Type": kind, "Destination": "/var", "Source": "/place"},
            ]})
        };
        assert_eq!(volume_of(&node("volume")), Some("/place"));
        assert_eq!(volume_of(&node("bind")), None);
    }
}

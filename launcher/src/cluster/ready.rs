//! Starts a cluster's nodes, and waits until the host can use it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use slipway_images::Progress;

use super::api::ApiServer;
use super::{Clusters, Credentials, is_node};
use crate::config::values::Name;
use crate::supervisor::control;

/// Kubernetes backs off for minutes before it tries a failed container again.
const PATIENCE_FACTOR: u32 = 3;

/// What a healthy cluster looks like.
struct Expected {
    nodes: usize,
    /// Nodes keep their status across a restart, so one is believed only if it is of this boot.
    boot_id: String,
    ready: bool,
}

impl Expected {
    /// What the list of nodes still lacks.
    fn shortfall(&self, list: &Value) -> Option<String> {
        let nodes = list["items"].as_array().map(Vec::as_slice).unwrap_or_default();
        if nodes.len() < self.nodes {
            return Some(format!("{} of {} nodes have joined", nodes.len(), self.nodes));
        }
        nodes.iter().find_map(|node| {
            let (name, status) =
                (node["metadata"]["name"].as_str().unwrap_or_default(), &node["status"]);
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            let ready =
                conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
            if status["nodeInfo"]["bootID"] != self.boot_id {
                return Some(format!("{name} has not reported since the machine started"));
            }
            (self.ready && ready["status"] != "True").then(|| {
                format!("{name} is not Ready: {}", ready["message"].as_str().unwrap_or_default())
            })
        })
    }

    async fn check(&self, server: &ApiServer) -> Result<(), String> {
        let nodes =
            server.get("/api/v1/nodes").await.map_err(|_| "the API server does not answer")?;
        self.shortfall(&nodes).map_or(Ok(()), Err)?;
        // Without it, the first pod is refused.
        let account = server.get("/api/v1/namespaces/default/serviceaccounts/default").await;
        account.map(drop).map_err(|_| "the default service account is not there".into())
    }
}

impl Clusters<'_> {
    async fn credentials(&mut self, name: &Name) -> Result<Credentials> {
        if let Some(known) = self.record.clusters.get(name).and_then(|own| own.credentials.clone())
        {
            return Ok(known);
        }
        let ask = self.api.engine.kind(&["get", "kubeconfig", "--name", &name.0]);
        let credentials = Credentials::from_guest(&self.api.agent.run(ask).await?)?;
        if self.machine.is_sandbox() {
            self.update(name, |cluster| cluster.credentials = Some(credentials.clone()))?;
        }
        Ok(credentials)
    }

    async fn forwarded_credentials(&mut self, name: &Name) -> Result<Credentials> {
        let mut credentials = self.credentials(name).await?;
        // So the guest can name only an address that leads back to itself.
        credentials.address =
            control::forwarded(self.machine, credentials.address, "the API server").await?;
        Ok(credentials)
    }

    async fn check_nodes_run(&self, name: &Name) -> Result<()> {
        if let Some(node) = self.nodes_of(name).await?.iter().find(|node| !node.is_running) {
            let report = self.diagnose(name, "").await?;
            bail!("{} of the cluster {name} has stopped.\n{report}", node.name);
        }
        Ok(())
    }

    pub(super) async fn start_and_wait(
        &mut self,
        name: &Name,
        has_default_network: bool,
    ) -> Result<Credentials> {
        let (engine, agent) = (self.api.engine, self.api.agent.clone());
        let nodes = self.nodes_of(name).await?;
        let stopped: Vec<&str> =
            nodes.iter().filter(|node| !node.is_running).map(|node| node.name.as_str()).collect();
        if !stopped.is_empty() {
            self.ui.step(&format!("Starting the nodes of the cluster {name}"));
            agent.run(engine.client_command(&[&["start"], &stopped[..]].concat())).await?;
        }
        let credentials = self.forwarded_credentials(name).await;
        if credentials.is_err() {
            self.check_nodes_run(name).await?;
        }
        let credentials = credentials?;

        let boot_id = agent
            .run(engine.command(&["cat", "/proc/sys/kernel/random/boot_id"]))
            .await?
            .trim()
            .into();
        let expected = Expected {
            nodes: nodes.iter().filter(|node| is_node(node)).count(),
            boot_id,
            ready: has_default_network,
        };
        let server =
            ApiServer::new(&credentials).context("the cluster's certificates cannot be used")?;
        let (mut patience, mut has_said) = (self.record.patience(), false);
        let began = Instant::now();
        patience.limit *= PATIENCE_FACTOR;
        while let Err(shortfall) = expected.check(&server).await {
            if !std::mem::replace(&mut has_said, true) {
                self.ui.step(&format!("Waiting for the cluster {name}"));
            }
            self.ui.detail(&shortfall);
            self.check_nodes_run(name).await?;
            if patience.has_run_out(&shortfall) {
                bail!(
                    "the cluster {name} {}: {shortfall}.\n{}",
                    patience.complaint(),
                    self.diagnose(name, &shortfall).await?
                );
            }
            tokio::time::sleep(Duration::from_secs(1).max(began.elapsed() / 50)).await;
        }
        Ok(credentials)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_counts_only_when_it_is_ready_in_this_boot() {
        let list = |boot: &str, ready: &str| {
            json!({"items": [{"metadata": {"name": "n"}, "status": {
                "nodeInfo": {"bootID": boot}, "conditions": [{"type": "Ready", "status": ready, "message": "no CNI"}]}}]})
        };
        let expected = |nodes, ready| Expected { nodes, boot_id: "now".into(), ready };
        assert_eq!(expected(1, true).shortfall(&list("now", "True")), None);
        assert_eq!(expected(1, false).shortfall(&list("now", "False")), None);
        assert_eq!(
            expected(1, true).shortfall(&list("now", "False")).unwrap(),
            "n is not Ready: no CNI"
        );
        assert_eq!(
            expected(2, true).shortfall(&list("now", "True")).unwrap(),
            "1 of 2 nodes have joined"
        );
        assert!(
            expected(1, true)
                .shortfall(&list("before", "True"))
                .unwrap()
                .contains("has not reported")
        );
    }
}

//! A cluster's health, as its API server reports it to the host.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::probes;
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::engine::{Container, EngineApi};
use crate::kube_api::{ApiServer, items};
use crate::store::{Machine, Record};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// What a healthy cluster looks like.
pub(super) struct Expected {
    pub nodes: usize,
    /// Nodes keep their status across a restart, so only a status from this boot is trusted.
    pub boot_id: String,
    pub ready: bool,
}

impl Expected {
    /// Returns why the listed nodes are not healthy yet, or `None` if they are.
    fn shortfall(&self, list: &Value) -> Option<String> {
        let nodes = items(list);
        if nodes.len() < self.nodes {
            return Some(format!("{} of {} nodes have joined", nodes.len(), self.nodes));
        }
        nodes.iter().find_map(|node| {
            let name = node["metadata"]["name"].as_str().unwrap_or_default();
            let status = &node["status"];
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

    pub async fn check(&self, server: &ApiServer) -> Result<(), String> {
        let nodes =
            server.get("/api/v1/nodes").await.map_err(|_| "the API server does not answer")?;
        if let Some(shortfall) = self.shortfall(&nodes) {
            return Err(shortfall);
        }
        // Kubernetes rejects pods until the default service account exists.
        let account = server.get("/api/v1/namespaces/default/serviceaccounts/default").await;
        account.map(drop).map_err(|_| "the default service account does not exist yet".into())
    }
}

pub(super) async fn boot_id(api: &EngineApi) -> Result<String> {
    let read = api.engine.command(&["cat", "/proc/sys/kernel/random/boot_id"]);
    Ok(api.agent.run(read).await?.trim().into())
}

/// Returns a client whose connections do not keep the machine awake. The cluster may be one that
/// the user created directly with kind.
pub async fn api_server(
    machine: &Machine,
    api: &EngineApi,
    name: &Name,
    nodes: &[Container],
) -> Result<ApiServer> {
    let credentials = match Credentials::stored(&machine.kubeconfig(), &machine.context_name(name))
    {
        Some(known) => known,
        None => super::forwarded(machine, super::credentials_of(api, name).await?).await?,
    };
    Ok(ApiServer::new(&credentials)?.within(api, nodes))
}

/// Returns `Ready`, or why the cluster is not ready. The machine must be running.
pub async fn health(machine: &Machine, record: &Record, name: &Name) -> String {
    if record.clusters.get(name).is_some_and(|cluster| !cluster.is_complete) {
        return match machine.activity() {
            Some(_) => "being made".into(),
            None => format!("partly created; `{}` removes it", machine.command("up")),
        };
    }
    let api = EngineApi::of(machine, record);
    let ask = async {
        let nodes = super::nodes_of(&api, name).await?;
        if let Some(node) = nodes.iter().find(|node| !node.is_running) {
            return Ok(format!("{} has stopped", node.name));
        }
        let count = nodes.iter().filter(|node| node.is_node()).count();
        let expected = Expected { nodes: count, boot_id: boot_id(&api).await?, ready: true };
        let server = api_server(machine, &api, name, &nodes).await?;
        if let Err(shortfall) = expected.check(&server).await {
            return Ok(shortfall);
        }
        let silent = probes::silent_service(&api, &server, &nodes).await?;
        anyhow::Ok(silent.unwrap_or_else(|| "Ready".into()))
    };
    match tokio::time::timeout(ANSWER_TIMEOUT * record.clock_slowdown.0.into(), ask).await {
        Ok(Ok(health)) => health,
        _ => "the API server does not answer".into(),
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

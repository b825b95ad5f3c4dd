//! The images that the clusters' workloads name.
//!
//! Nodes pull from the engine, but no container of the engine uses such an image. If a prune
//! removed it, the next pod would ask a public registry for the same name.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use crate::cluster;
use crate::config::values::Name;
use crate::engine::{CLUSTER_LABEL, EngineApi};
use crate::kube_api::items;
use crate::model::json::{elements, text};
use crate::store::Machine;

/// Each list, and where its objects have a pod's spec. Old ReplicaSets are what a rollback starts.
const WORKLOADS: [(&str, &str); 7] = [
    ("/api/v1/pods", "/spec"),
    ("/apis/apps/v1/deployments", "/spec/template/spec"),
    ("/apis/apps/v1/replicasets", "/spec/template/spec"),
    ("/apis/apps/v1/statefulsets", "/spec/template/spec"),
    ("/apis/apps/v1/daemonsets", "/spec/template/spec"),
    ("/apis/batch/v1/jobs", "/spec/template/spec"),
    ("/apis/batch/v1/cronjobs", "/spec/jobTemplate/spec/template/spec"),
];

/// A reference's name with its tag, and its digest, in a form that is the same for every spelling.
fn keys(reference: &str) -> Vec<String> {
    let (mut name, digest) = match reference.split_once('@') {
        Some((name, digest)) => (name, Some(digest)),
        None => (reference, None),
    };
    // Podman puts `localhost/` before what it builds, and nodes get that under the short name.
    for prefix in ["index.docker.io/", "docker.io/", "localhost/", "library/"] {
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    let tagged = match (has_tag, digest) {
        (true, _) => Some(name.to_owned()),
        (false, None) => Some(format!("{name}:latest")),
        (false, Some(_)) => None,
    };
    tagged.into_iter().chain(digest.map(String::from)).collect()
}

#[derive(Default)]
pub struct WorkloadImages {
    keys: BTreeSet<String>,
    /// A cluster that could not be asked, and why.
    silent_cluster: Option<String>,
}

impl WorkloadImages {
    /// Queries all clusters, including those that the user created directly with kind.
    pub async fn find(machine: &Machine, api: &EngineApi) -> Result<Self> {
        let containers = api.containers().await?;
        let clusters: BTreeSet<&str> =
            containers.iter().filter_map(|node| node.label(CLUSTER_LABEL)).collect();
        let mut found = Self::default();
        for name in clusters {
            if let Err(cause) = found.add_cluster(machine, api, name).await {
                found.silent_cluster = Some(format!("{name} ({cause})"));
                break;
            }
        }
        Ok(found)
    }

    async fn add_cluster(&mut self, machine: &Machine, api: &EngineApi, name: &str) -> Result<()> {
        let name =
            name.parse::<Name>().map_err(|_| anyhow!("Slipway does not support its name"))?;
        let nodes = cluster::nodes_of(api, &name).await?;
        ensure!(nodes.iter().any(|node| node.is_running), "its nodes have stopped");
        let server = cluster::api_server(machine, api, &name, &nodes).await?;
        for (path, spec_pointer) in WORKLOADS {
            self.add_list(&server.get(path).await?, spec_pointer);
        }
        Ok(())
    }

    fn add_list(&mut self, list: &Value, spec_pointer: &str) {
        for spec in items(list).iter().filter_map(|object| object.pointer(spec_pointer)) {
            for kind in ["containers", "initContainers", "ephemeralContainers"] {
                for container in elements(&spec[kind]) {
                    self.keys.extend(keys(text(&container["image"])));
                }
            }
            for volume in elements(&spec["volumes"]) {
                self.keys.extend(volume["image"]["reference"].as_str().into_iter().flat_map(keys));
            }
        }
    }

    /// `reference` is a tag or a digest of one of the engine's images.
    pub fn may_use(&self, reference: &str) -> bool {
        self.silent_cluster.is_some() || keys(reference).iter().any(|key| self.keys.contains(key))
    }

    pub fn note(&self, client: &str) -> Option<String> {
        let cluster = self.silent_cluster.as_ref()?;
        Some(format!(
            "Every named image counts as used, since Slipway cannot list the workloads of the cluster \
             {cluster}. Start or delete that cluster, or use `{client} image rm`."
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_is_used_under_any_spelling_of_its_name() {
        let spec = json!({
            "containers": [{"image": "shop"}, {"image": "docker.io/library/traefik:v3@sha256:ab"}],
            "initContainers": [{"image": "localhost:5001/team/migrate"}],
        });
        let mut images = WorkloadImages::default();
        images
            .add_list(&json!({"items": [{"spec": {"template": {"spec": spec}}}]}), WORKLOADS[1].1);
        for used in [
            "shop:latest",
            "localhost/shop:latest",
            "traefik:v3",
            "traefik@sha256:ab",
            "localhost:5001/team/migrate:latest",
        ] {
            assert!(images.may_use(used), "{used}");
        }
        for unused in ["shop:dev", "shop@sha256:cd", "ghcr.io/shop:latest"] {
            assert!(!images.may_use(unused), "{unused}");
        }
        images.silent_cluster = Some("kind".into());
        assert!(images.may_use("shop:dev"));
    }
}

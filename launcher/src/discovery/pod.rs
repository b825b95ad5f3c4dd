//! A pod, and its processes as the guest sees them.

use anyhow::{Context, Result};
use serde_json::Value;

use super::cluster::Cluster;
use super::{Discovery, the_only};
use crate::engine::EngineApi;
use crate::engine::http::escaped;
use crate::kube_api::items;
use crate::model::error::{ErrorCode, Failure, bad_input};
use crate::model::json::{elements, text};

/// The oldest process whose cgroup has either of two texts in its path.
const OLDEST_PROCESS: &str = r#"for file in $(grep -slF -e "$1" -e "$2" /proc/[0-9]*/cgroup); do
        ! read -r stat <"${file%/*}/stat" || { fields=(${stat##*)}); echo "${fields[19]} ${stat%% *}"; }
    done 2>/dev/null | sort -n -k 1,1 -k 2,2 | sed -n '1s/.* //p'"#;

pub struct Pod {
    /// `pod/CLUSTER/NAMESPACE/NAME`
    pub full_name: String,
    object: Value,
}

async fn oldest_process(api: &EngineApi, marks: [&str; 2]) -> Result<Option<u32>> {
    Ok(api.agent.run(api.engine.script(OLDEST_PROCESS, &marks)).await?.trim().parse().ok())
}

impl Pod {
    pub fn node(&self) -> &str {
        text(&self.object["spec"]["nodeName"])
    }

    /// `None` if the pod does not run.
    pub async fn process_of_network(&self, api: &EngineApi) -> Result<Option<u32>> {
        let metadata = &self.object["metadata"];
        // A static pod's UID differs from that of its mirror pod.
        let uid = metadata["annotations"]["kubernetes.io/config.hash"]
            .as_str()
            .unwrap_or(text(&metadata["uid"]));
        oldest_process(api, [&format!("pod{uid}"), &format!("pod{}", uid.replace('-', "_"))]).await
    }

    /// The ID of the container that is named, else of the default one, with its process if it runs.
    pub async fn container(
        &self,
        api: &EngineApi,
        name: Option<&str>,
    ) -> Result<(String, Option<u32>)> {
        let usual =
            self.object["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"]
                .as_str();
        let name = name.or(usual).unwrap_or(text(&self.object["spec"]["containers"][0]["name"]));
        let statuses = ["containerStatuses", "initContainerStatuses"]
            .map(|key| elements(&self.object["status"][key]));
        let status = statuses.into_iter().flatten().find(|status| status["name"] == name);
        let id = status
            .and_then(|status| text(&status["containerID"]).split_once("://"))
            .map(|(_, id)| id);
        let id = id.with_context(|| {
            Failure::new(
                ErrorCode::NoContainer,
                format!("{} has started no container {name}", self.full_name),
                "see `kubectl describe pod`, or choose one with --container",
            )
        })?;
        Ok((id.into(), oldest_process(api, [id, id]).await?))
    }
}

impl Cluster {
    pub(super) async fn pods_with(&self, field: &str, value: &str) -> Result<Vec<Pod>> {
        let found = self
            .server
            .get(&format!("/api/v1/pods?fieldSelector={field}%3D{}", escaped(value)))
            .await?;
        let pod = |object: &Value| {
            let [name, namespace] = ["name", "namespace"].map(|key| text(&object["metadata"][key]));
            Pod {
                full_name: format!("pod/{}/{namespace}/{name}", self.name),
                object: object.clone(),
            }
        };
        Ok(items(&found).iter().map(pod).collect())
    }
}

impl Discovery {
    /// `path` is `NAME`, `NAMESPACE/NAME` or `CLUSTER/NAMESPACE/NAME`.
    pub async fn pod(&self, path: &str) -> Result<Pod> {
        let name = path.rsplit('/').next().unwrap_or_default();
        if name.parse::<crate::config::values::Host>().is_err() {
            bad_input!("{name:?} is not the name of a pod");
        }
        let mut found = Vec::new();
        for cluster in self.clusters(&self.running().await?) {
            found.extend(cluster.pods_with("metadata.name", name).await?);
        }
        found.retain(|pod| pod.full_name.ends_with(&format!("/{path}")));
        let found = found.into_iter().map(|pod| (pod.full_name.clone(), pod)).collect();
        the_only(found, &format!("pod/{path}"))?.with_context(|| {
            let cause = format!("no running cluster has a pod {path}");
            Failure::new(ErrorCode::NoContainer, cause, "see `kubectl get pods --all-namespaces`")
        })
    }
}

//! What an engine keeps on the machine's disk, by Docker's API.

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{CLUSTER_LABEL, EngineApi, docker};
use crate::engine::http::escaped;
use crate::model::json::{elements, text};

/// An item that uses disk space, such as an image, a volume or a snapshot. The JSON form is stable:
/// keys are only ever added.
#[derive(Debug, PartialEq, Serialize, JsonSchema)]
pub struct StoredItem {
    /// The item's ID, which is unique among items of the same kind.
    pub id: String,
    /// The item's display name.
    pub name: String,
    /// The item's size in bytes. For an image, this is an estimate of the data that it shares with
    /// no other image.
    pub bytes: u64,
    /// Whether the item is unused. A prune removes only unused items.
    pub is_unused: bool,
    /// Whether a prune removes the unused item only if `all` is set. This is true for named
    /// volumes.
    pub needs_all: bool,
}

pub struct EngineStorage {
    /// The engine's whole response, which [`EngineApi::measure_images`] also reads.
    pub(super) usage: Value,
    pub containers: Vec<StoredItem>,
    pub volumes: Vec<StoredItem>,
    pub build_cache: Vec<StoredItem>,
}

const ANONYMOUS_LABEL: &str = "com.docker.volume.anonymous";

/// The engine gives -1 for what it has not measured.
pub(super) fn size(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

pub(super) fn item(id: &str, name: &str, bytes: u64, is_unused: bool) -> StoredItem {
    let name = if name.is_empty() {
        format!("{:.12}", id.trim_start_matches("sha256:"))
    } else {
        name.into()
    };
    StoredItem { id: id.into(), name, bytes, is_unused, needs_all: false }
}

/// Podman's `usage` has no labels. So `nodes` has the IDs of the clusters' containers, and
/// `podman_volumes` is the list of its own API.
fn parse(usage: Value, nodes: &[String], podman_volumes: &Value) -> EngineStorage {
    let container = |container: &Value| {
        let id = text(&container["Id"]);
        // A stopped node still has its cluster's data.
        let is_unused = ["created", "exited", "dead"].contains(&text(&container["State"]))
            && !nodes.iter().any(|node| node == id);
        let name = text(&container["Names"][0]).trim_start_matches('/');
        item(id, name, size(&container["SizeRw"]), is_unused)
    };
    let volume = |volume: &Value| {
        let name = text(&volume["Name"]);
        let is_anonymous = !volume["Labels"][ANONYMOUS_LABEL].is_null()
            || elements(podman_volumes)
                .iter()
                .any(|listed| listed["Name"] == name && listed["Anonymous"] == true);
        let data = &volume["UsageData"];
        StoredItem {
            needs_all: !is_anonymous,
            ..item(name, name, size(&data["Size"]), data["RefCount"] == 0)
        }
    };
    let cache_record = |record: &Value| {
        let bytes = if record["Shared"] == true { 0 } else { size(&record["Size"]) };
        item(text(&record["ID"]), text(&record["Description"]), bytes, record["InUse"] == false)
    };
    EngineStorage {
        containers: elements(&usage["Containers"]).iter().map(container).collect(),
        volumes: elements(&usage["Volumes"]).iter().map(volume).collect(),
        build_cache: elements(&usage["BuildCache"]).iter().map(cache_record).collect(),
        usage,
    }
}

/// A URL may have 64 KiB.
const IDS_IN_A_REQUEST: usize = 2000;

impl EngineApi {
    pub async fn storage(&self) -> Result<EngineStorage> {
        // Later API versions have a different response format.
        let usage = self.get("/v1.44/system/df", "measure its storage").await?;
        let containers = self.containers().await?.into_iter();
        let nodes = containers.filter(|container| container.label(CLUSTER_LABEL).is_some());
        let nodes: Vec<String> = nodes.map(|node| node.id).collect();
        let podman_volumes = match self.engine.client() {
            "podman" => self.get("/v4.0.0/libpod/volumes/json", "list its volumes").await?,
            _ => Value::Null,
        };
        Ok(parse(usage, &nodes, &podman_volumes))
    }

    /// `request` is a method and a path.
    pub(super) async fn free(&self, request: &str, what: &str) -> Result<()> {
        docker::send(self, request).await?.successful(what).await.map(drop)
    }

    /// Removes a container unless it is running. Its volumes stay.
    pub async fn remove_stopped(&self, id: &str) -> Result<()> {
        self.free(&format!("DELETE /containers/{}", escaped(id)), "remove the container").await
    }

    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        self.free(&format!("DELETE /volumes/{}", escaped(name)), "remove the volume").await
    }

    /// Removes only these records. The engine keeps a record while another builds on it, so a list
    /// that needs n requests is sent n times.
    pub async fn prune_build_cache(&self, ids: &[&str]) -> Result<()> {
        let batches = ids.chunks(IDS_IN_A_REQUEST);
        for _ in 0..batches.len() {
            for batch in batches.clone() {
                // The one value of this filter is a regular expression.
                let filters = serde_json::json!({ "id": [format!("^({})$", batch.join("|"))] });
                let query = format!("all=1&filters={}", escaped(&filters.to_string()));
                self.free(&format!("POST /build/prune?{query}"), "prune its build cache").await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_is_unused_unless_the_engine_says_so_and_no_node_is() {
        let usage = json!({
            "Containers": [{"State": "exited"}, {"State": "paused"}, {"State": "exited", "Id": "node"}],
            "Volumes": [{"UsageData": {"RefCount": 0}}, {"UsageData": {"RefCount": -1}}, {}],
            "BuildCache": [{"InUse": false}, {}],
        });
        let storage = parse(usage, &["node".into()], &Value::Null);
        for items in [storage.containers, storage.volumes, storage.build_cache] {
            assert!(items[0].is_unused && items[1..].iter().all(|item| !item.is_unused));
        }
    }

    #[test]
    fn only_an_anonymous_volume_is_pruned_without_all() {
        let usage = json!({"Volumes": [
            {"Name": "of-docker", "Labels": {ANONYMOUS_LABEL: ""}},
            {"Name": "of-podman", "Labels": {}},
            {"Name": "data", "Labels": null},
        ]});
        let podman_volumes = json!([{"Name": "of-podman", "Anonymous": true}, {"Name": "data"}]);
        let volumes = parse(usage, &[], &podman_volumes).volumes;
        let needs_all: Vec<bool> = volumes.iter().map(|volume| volume.needs_all).collect();
        assert_eq!(needs_all, [false, false, true]);
    }
}

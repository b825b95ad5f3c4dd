//! What has yet to come back after a cluster's nodes were restarted. Kubernetes keeps each object's
//! last status, so a status counts only if it is newer than its node's start.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::engine::{Container, EngineApi};
use crate::kube_api::{ApiServer, items};
use crate::model::json::{elements, text};

const ENDPOINT_SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=\
    endpointslice.kubernetes.io/managed-by%3Dendpointslice-controller.k8s.io";
const BRIEF_BACK_OFFS: [&str; 2] = ["back-off 10s", "back-off 20s"];
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

/// Kubernetes rounds most times down to whole seconds.
fn seconds(time: &Value) -> Option<i64> {
    Some(OffsetDateTime::parse(time.as_str()?, &Rfc3339).ok()?.unix_timestamp())
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["namespace"]), text(&object["name"]))
}

fn readiness(pod: &Value) -> &Value {
    let mut conditions = elements(&pod["status"]["conditions"]).iter();
    conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null)
}

/// The endpoints that do not yet lead to their pod, although it is ready.
fn stale_endpoints(slices: &Value, pods: &[Value]) -> Vec<String> {
    let ready = pods.iter().filter(|pod| {
        readiness(pod)["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
    });
    let addresses: BTreeMap<&str, &Value> =
        ready.map(|pod| (text(&pod["metadata"]["uid"]), &pod["status"]["podIPs"])).collect();
    let is_stale = |endpoint: &&Value| {
        let Some(of_pod) = addresses.get(text(&endpoint["targetRef"]["uid"])) else { return false };
        let is_current = elements(of_pod).iter().any(|ip| ip["ip"] == endpoint["addresses"][0]);
        !is_current || endpoint["conditions"]["ready"] == false
    };
    let endpoints = items(slices).iter().flat_map(|slice| elements(&slice["endpoints"]));
    endpoints.filter(is_stale).map(|endpoint| full_name(&endpoint["targetRef"])).collect()
}

/// When each node last started, by its name.
pub(super) struct Starts(BTreeMap<String, i64>);

impl Starts {
    pub async fn of(api: &EngineApi, nodes: &[Container]) -> Result<Self> {
        let mut starts = BTreeMap::new();
        for node in nodes.iter().filter(|node| node.is_node()) {
            let inspection = api.describe(&node.name).await?;
            let start = seconds(&inspection["State"]["StartedAt"]);
            starts.extend(start.map(|start| (node.name.clone(), start)));
        }
        Ok(Self(starts))
    }

    /// Whether a pod was ready before its node's start, and has not been since.
    fn is_on_its_way_back(&self, pod: &Value) -> bool {
        let Some(&start) = self.0.get(text(&pod["spec"]["nodeName"])) else { return false };
        let is_earlier = |time: &Value| seconds(time).is_some_and(|time| time < start);
        let has_ended = ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
            || !pod["metadata"]["deletionTimestamp"].is_null();
        if has_ended || !is_earlier(&pod["metadata"]["creationTimestamp"]) {
            return false;
        }
        let ready = readiness(pod);
        let mut containers = elements(&pod["status"]["containerStatuses"]).iter();
        // A pod may crash once or twice while its neighbours start. Kubernetes then backs off
        // for only 10 or 20 seconds.
        let keeps_crashing = |container: &Value| {
            let waiting = &container["state"]["waiting"];
            let is_brief =
                BRIEF_BACK_OFFS.iter().any(|time| text(&waiting["message"]).starts_with(time));
            waiting["reason"] == "CrashLoopBackOff" && !is_brief
        };
        if ready["status"] == "True" {
            containers.any(|container| is_earlier(&container["state"]["running"]["startedAt"]))
        } else {
            !is_earlier(&ready["lastTransitionTime"]) && !containers.any(keeps_crashing)
        }
    }

    /// The pods that are not ready again. If all are, those that their Services do not reach yet.
    pub async fn missing_pods(&self, server: &ApiServer) -> Result<Vec<String>> {
        let list = server.get("/api/v1/pods").await?;
        let returning = items(&list).iter().filter(|pod| self.is_on_its_way_back(pod));
        let returning: Vec<String> = returning.map(|pod| full_name(&pod["metadata"])).collect();
        if !returning.is_empty() {
            return Ok(returning);
        }
        Ok(stale_endpoints(&server.get(ENDPOINT_SLICES).await?, items(&list)))
    }

    /// Releases the leader leases that were last renewed before any node started. Their holders are
    /// dead, and the new controllers would wait 15 seconds for that to show.
    pub async fn release_dead_leases(&self, server: &ApiServer) -> Result<()> {
        let Some(&first_start) = self.0.values().min() else { return Ok(()) };
        for name in ["kube-controller-manager", "kube-scheduler"] {
            let path = format!("{LEASES}/{name}");
            let lease = server.find(&path).await?.unwrap_or_default();
            if seconds(&lease["spec"]["renewTime"]).is_some_and(|time| time < first_start) {
                let release = json!({
                    // The patch fails if a controller has taken the lease meanwhile.
                    "metadata": {"resourceVersion": lease["metadata"]["resourceVersion"]},
                    "spec": {"holderIdentity": ""},
                });
                server.patch(&path, &release).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEFORE: &str = "2027-01-01T09:59:59Z";
    const AFTER: &str = "2027-01-01T10:00:00Z";

    fn pod(ready: &str, changed: &str, started: &str) -> Value {
        json!({
            "metadata": {"creationTimestamp": BEFORE, "uid": "1"},
            "spec": {"nodeName": "node"},
            "status": {
                "phase": "Running",
                "podIPs": [{"ip": "10.244.0.7"}],
                "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": changed}],
                "containerStatuses": [{"state": {"running": {"startedAt": started}}}],
            },
        })
    }

    #[test]
    fn only_a_pod_that_was_ready_before_the_restart_is_awaited() {
        let start = seconds(&json!("2027-01-01T11:00:00.25+01:00")).unwrap();
        let starts = Starts([("node".into(), start)].into());
        assert!(starts.is_on_its_way_back(&pod("True", BEFORE, BEFORE)), "its status is stale");
        assert!(starts.is_on_its_way_back(&pod("False", AFTER, AFTER)));
        assert!(!starts.is_on_its_way_back(&pod("True", BEFORE, AFTER)));
        assert!(!starts.is_on_its_way_back(&pod("False", BEFORE, AFTER)), "it was never ready");
        for (time, is_awaited) in [("10s", true), ("40s", false)] {
            let mut crashed = pod("False", AFTER, AFTER);
            let waiting =
                json!({"reason": "CrashLoopBackOff", "message": format!("back-off {time}")});
            crashed["status"]["containerStatuses"][0]["state"] = json!({"waiting": waiting});
            assert_eq!(starts.is_on_its_way_back(&crashed), is_awaited);
        }
        for (section, key, value) in [
            ("status", "phase", "Failed"),
            ("metadata", "creationTimestamp", AFTER),
            ("metadata", "deletionTimestamp", BEFORE),
        ] {
            let mut other = pod("False", AFTER, AFTER);
            other[section][key] = value.into();
            assert!(!starts.is_on_its_way_back(&other), "{key}");
        }
    }

    #[test]
    fn an_endpoint_is_stale_until_it_has_its_pods_new_address() {
        let stale = |address: &str, is_ready: bool, pod_is_ready: &str| {
            let slices = json!({"items": [{"endpoints": [{
                "addresses": [address], "conditions": {"ready": is_ready},
                "targetRef": {"uid": "1", "namespace": "shop", "name": "web"},
            }]}]});
            stale_endpoints(&slices, &[pod(pod_is_ready, AFTER, AFTER)])
        };
        assert_eq!(stale("10.244.0.2", true, "True"), ["shop/web"]);
        assert_eq!(stale("10.244.0.7", false, "True"), ["shop/web"]);
        assert!(stale("10.244.0.7", true, "True").is_empty());
        assert!(stale("10.244.0.2", false, "False").is_empty());
    }
}

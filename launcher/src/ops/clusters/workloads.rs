//! `cluster show`: a cluster's nodes, pods and addresses, with problems first. This module also
//! finds the pod that `deploy/NAME` stands for.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::config::values::Name;
use crate::discovery::Discovery;
use crate::engine::EngineApi;
use crate::engine::http::escaped;
use crate::kube_api::{ApiServer, items};
use crate::model::error::{ErrorCode, Failure};
use crate::model::json::{elements, text};
use crate::ops::Slipway;
use crate::store::Record;
use crate::supervisor::PortStatus;
use crate::supervisor::control::{self, Awake, Request};
use crate::{cluster, discovery};

/// What is in a cluster. The JSON form is stable: it only ever gains keys.
#[derive(Serialize, JsonSchema)]
pub struct ClusterDetails {
    /// The nodes, sorted by name.
    pub nodes: Vec<NodeSummary>,
    /// By namespace. A namespace with a pod in trouble comes first, as does that pod in it.
    pub pods: Vec<PodSummary>,
    /// The Services, sorted by namespace and name.
    pub services: Vec<ServiceSummary>,
    /// The host names in Ingresses and Gateway API routes.
    pub ingress_hosts: Vec<IngressHost>,
}

/// A cluster's node.
#[derive(Serialize, JsonSchema)]
pub struct NodeSummary {
    /// The name of the node and of its container.
    pub name: String,
    /// The kubelet's version.
    pub version: String,
    /// Why it is not Ready, or what it is short of.
    pub trouble: Option<String>,
}

/// A cluster's pod.
#[derive(Serialize, JsonSchema)]
pub struct PodSummary {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Such as `Running`.
    pub phase: String,
    /// The names of its containers, with init containers last.
    pub containers: Vec<String>,
    /// The total restart count of its containers.
    pub restarts: u64,
    /// Why it is neither ready nor done.
    pub trouble: Option<String>,
}

/// A cluster's Service.
#[derive(Serialize, JsonSchema)]
pub struct ServiceSummary {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Such as `ClusterIP`.
    pub kind: String,
    /// Each with its port: those in the cluster, and those of a load balancer, including
    /// `localhost` on the host.
    pub addresses: Vec<String>,
    /// Its URL for a browser on the host.
    pub url: Option<String>,
}

/// A host name of an ingress.
#[derive(Serialize, JsonSchema)]
pub struct IngressHost {
    /// The host name, as written in its rule.
    pub host: String,
    /// Its URL for a browser on the host.
    pub url: Option<String>,
}

fn explain(state: &Value) -> String {
    let parts = ["reason", "message"].map(|key| text(&state[key]).trim());
    format!(
        "{:.500}",
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    )
}

fn node(object: &Value) -> NodeSummary {
    // Every other condition is a kind of pressure.
    let is_bad =
        |condition: &&Value| (condition["type"] == "Ready") != (condition["status"] == "True");
    NodeSummary {
        name: text(&object["metadata"]["name"]).into(),
        version: text(&object["status"]["nodeInfo"]["kubeletVersion"]).into(),
        trouble: elements(&object["status"]["conditions"]).iter().rfind(is_bad).map(explain),
    }
}

fn container_statuses(status: &Value) -> impl Iterator<Item = &Value> {
    ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|key| elements(&status[key]))
}

fn trouble_of_container(status: &Value) -> Option<String> {
    let exit = |state: &Value| {
        let code = state["terminated"]["exitCode"].as_i64().filter(|code| *code != 0)?;
        Some(format!("it exited with {code} ({})", explain(&state["terminated"])))
    };
    let waiting = &status["state"]["waiting"];
    let waits =
        (waiting.is_object() && waiting["reason"] != "PodInitializing").then(|| explain(waiting));
    let cause = match (waits, exit(&status["lastState"])) {
        (Some(_), Some(last)) if waiting["reason"] == "CrashLoopBackOff" => {
            format!("CrashLoopBackOff: {last}")
        }
        (waits, _) => waits.or(exit(&status["state"]))?,
    };
    Some(format!("{}: {cause}", text(&status["name"])))
}

fn trouble_of_pod(status: &Value) -> Option<String> {
    let conditions = elements(&status["conditions"]);
    let is_ready = conditions
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
    if is_ready || status["phase"] == "Succeeded" {
        return None;
    }
    let unmet = conditions.iter().filter(|condition| condition["status"] == "False").map(explain);
    let causes = [explain(status)]
        .into_iter()
        .chain(container_statuses(status).filter_map(trouble_of_container));
    Some(causes.chain(unmet).find(|cause| !cause.is_empty()).unwrap_or("it has not started".into()))
}

fn pods(list: &Value) -> Vec<PodSummary> {
    let pod = |object: &Value| {
        let containers = ["containers", "initContainers"].map(|key| elements(&object["spec"][key]));
        let restarts = container_statuses(&object["status"])
            .filter_map(|status| status["restartCount"].as_u64());
        PodSummary {
            namespace: text(&object["metadata"]["namespace"]).into(),
            name: text(&object["metadata"]["name"]).into(),
            phase: text(&object["status"]["phase"]).into(),
            containers: containers
                .into_iter()
                .flatten()
                .map(|container| text(&container["name"]).into())
                .collect(),
            restarts: restarts.fold(0, u64::saturating_add),
            trouble: trouble_of_pod(&object["status"]),
        }
    };
    let mut pods: Vec<PodSummary> = items(list).iter().map(pod).collect();
    let troubled: BTreeSet<String> =
        pods.iter().filter(|pod| pod.trouble.is_some()).map(|pod| pod.namespace.clone()).collect();
    pods.sort_by_cached_key(|pod| {
        (
            !troubled.contains(&pod.namespace),
            pod.namespace.clone(),
            pod.trouble.is_none(),
            pod.name.clone(),
        )
    });
    pods
}

/// The addresses on the host at which `ports` forward to the Service.
fn forwarded_addresses(object: &Value, ports: &[PortStatus]) -> Vec<String> {
    let cluster_ip = text(&object["spec"]["clusterIP"]).parse();
    let is_open =
        |port: &&PortStatus| port.error.is_none() && Ok(port.guest_address.ip()) == cluster_ip;
    let address =
        |port: &PortStatus| format!("localhost:{}/{}", port.address.port(), port.protocol);
    ports.iter().filter(is_open).map(address).collect()
}

fn service(object: &Value, url: Option<String>, ports: &[PortStatus]) -> ServiceSummary {
    let balancers = elements(&object["status"]["loadBalancer"]["ingress"])
        .iter()
        .map(|balancer| &balancer["ip"]);
    let ips = [&object["spec"]["clusterIP"]].into_iter().chain(balancers);
    let with_ports = |ip: std::net::IpAddr| {
        let ports = elements(&object["spec"]["ports"]).iter();
        ports.filter_map(move |port| {
            let address = std::net::SocketAddr::new(ip, port["port"].as_u64()?.try_into().ok()?);
            Some(format!("{address}/{}", text(&port["protocol"]).to_lowercase()))
        })
    };
    let in_cluster = ips.flat_map(|ip| text(ip).parse()).flat_map(with_ports);
    ServiceSummary {
        namespace: text(&object["metadata"]["namespace"]).into(),
        name: text(&object["metadata"]["name"]).into(),
        kind: text(&object["spec"]["type"]).into(),
        addresses: in_cluster.chain(forwarded_addresses(object, ports)).take(64).collect(),
        url,
    }
}

/// Splits a target such as `deploy/api` into the API's name for its resource, and the rest.
fn parse_workload(target: &str) -> Option<(&'static str, &str)> {
    let (kind, path) = target.split_once('/')?;
    let resource = match kind {
        "deploy" | "deployment" | "deployments" | "deployment.apps" => "deployments",
        "sts" | "statefulset" | "statefulsets" | "statefulset.apps" => "statefulsets",
        "ds" | "daemonset" | "daemonsets" | "daemonset.apps" => "daemonsets",
        _ => return None,
    };
    Some((resource, path))
}

/// Writes a workload's `selector` in the syntax of a `labelSelector` query.
fn label_selector(selector: &Value) -> String {
    let mut terms = Vec::new();
    for (key, value) in selector["matchLabels"].as_object().into_iter().flatten() {
        terms.push(format!("{key}={}", text(value)));
    }
    for expression in elements(&selector["matchExpressions"]) {
        let key = text(&expression["key"]);
        let values: Vec<&str> = elements(&expression["values"]).iter().map(text).collect();
        terms.push(match text(&expression["operator"]) {
            "In" => format!("{key} in ({})", values.join(",")),
            "NotIn" => format!("{key} notin ({})", values.join(",")),
            "DoesNotExist" => format!("!{key}"),
            _ => key.to_owned(),
        });
    }
    terms.join(",")
}

/// Prefers a pod that is not terminating, then a ready one, then a running one, then the newest.
fn best_pod(list: &Value) -> Option<&str> {
    let pod = items(list).iter().max_by_key(|pod| {
        let is_running = pod["status"]["phase"] == "Running";
        (
            pod["metadata"]["deletionTimestamp"].is_null(),
            is_running && trouble_of_pod(&pod["status"]).is_none(),
            is_running,
            text(&pod["metadata"]["creationTimestamp"]).to_owned(),
        )
    })?;
    pod["metadata"]["name"].as_str()
}

/// Turns a Deployment, a StatefulSet or a DaemonSet into one of its pods, written
/// `pod/CLUSTER/NAMESPACE/NAME`. Any other target is returned unchanged.
pub(in crate::ops) async fn resolve_workload(
    discovery: &Discovery,
    clusters: &[Name],
    target: &str,
) -> Result<String> {
    let Some((resource, path)) = parse_workload(target) else { return Ok(target.to_owned()) };
    let name = path.rsplit('/').next().unwrap_or_default();
    let query = format!("/apis/apps/v1/{resource}?fieldSelector=metadata.name%3D{}", escaped(name));
    let mut full_names: Vec<String> = Vec::new();
    let mut found = None;
    for cluster_name in clusters {
        // A cluster that is stopped has no pod to offer.
        let Ok(cluster) = discovery.cluster(cluster_name).await else { continue };
        let workloads = cluster.server.get(&query).await?;
        for workload in items(&workloads) {
            let namespace = text(&workload["metadata"]["namespace"]);
            let full_name = format!("{resource}/{cluster_name}/{namespace}/{name}");
            if !full_name.ends_with(&format!("/{path}")) {
                continue;
            }
            full_names.push(full_name);
            let pods_query = format!(
                "/api/v1/namespaces/{}/pods?labelSelector={}",
                escaped(namespace),
                escaped(&label_selector(&workload["spec"]["selector"]))
            );
            let list = cluster.server.get(&pods_query).await?;
            found = best_pod(&list).map(|pod| format!("pod/{cluster_name}/{namespace}/{pod}"));
        }
    }
    ensure!(
        !full_names.is_empty(),
        Failure::new(
            ErrorCode::NoContainer,
            format!("no running cluster has {target}"),
            format!("see `kubectl get {resource} --all-namespaces`")
        )
    );
    ensure!(
        full_names.len() == 1,
        Failure::ambiguous(format!("{target} can mean several things"), &full_names)
    );
    found.with_context(|| {
        Failure::new(
            ErrorCode::NoContainer,
            format!("{target} has no pods"),
            format!("see `kubectl describe {resource} {name}`"),
        )
    })
}

impl Slipway {
    pub(in crate::ops) async fn api_server(
        &self,
        name: &Name,
    ) -> Result<(ApiServer, Record, Awake)> {
        let machine = &self.machine;
        let (record, awake) = crate::ops::running(machine).await?;
        let api = EngineApi::of(machine, &record);
        let nodes = cluster::nodes_of(&api, name).await?;
        ensure!(
            !nodes.is_empty(),
            Failure::new(
                ErrorCode::NoCluster,
                format!("there is no cluster {name}"),
                format!("see `{}`", machine.command("cluster list"))
            )
        );
        Ok((cluster::api_server(machine, &api, name, &nodes).await?, record, awake))
    }

    /// Describes a cluster, which may be one that the user created with kind.
    pub async fn cluster_details(&self, name: &Name) -> Result<ClusterDetails> {
        let (server, record, _awake) = self.api_server(name).await?;
        let (nodes, all_pods, services, hosts, status) = tokio::try_join!(
            server.get("/api/v1/nodes"),
            server.get("/api/v1/pods"),
            server.get("/api/v1/services"),
            discovery::routed_hosts(&server),
            control::ask(&self.machine, Request::Status),
        )?;
        let names = status.names.filter(|_| record.clusters.contains_key(name));
        let url = |host: &str| names.as_ref()?.url_of(host);
        let site = |service: &Value| {
            discovery::site_of(service, name)
                .filter(|_| service["metadata"]["name"] != "kubernetes")
        };
        let hosts = BTreeSet::from_iter(hosts).into_iter();
        Ok(ClusterDetails {
            nodes: items(&nodes).iter().map(node).collect(),
            pods: pods(&all_pods),
            services: items(&services)
                .iter()
                .map(|object| {
                    service(object, site(object).and_then(|host| url(&host)), &status.ports)
                })
                .collect(),
            ingress_hosts: hosts.map(|host| IngressHost { url: url(&host), host }).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_workload_is_named_as_in_kubectl() {
        assert_eq!(parse_workload("deploy/shop/api"), Some(("deployments", "shop/api")));
        assert_eq!(parse_workload("sts/db"), Some(("statefulsets", "db")));
        assert_eq!(["pod/api", "svc/api", "deploy"].map(parse_workload), [None; 3]);
    }

    #[test]
    fn a_selector_keeps_its_labels_and_expressions() {
        let selector = json!({"matchLabels": {"app": "api"}, "matchExpressions": [
            {"key": "tier", "operator": "In", "values": ["a", "b"]},
            {"key": "canary", "operator": "DoesNotExist"},
        ]});
        assert_eq!(label_selector(&selector), "app=api,tier in (a,b),!canary");
    }

    #[test]
    fn a_workload_stands_for_a_ready_pod_that_is_not_terminating() {
        let ready =
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        let list = json!({"items": [
            {"metadata": {"name": "ready", "creationTimestamp": "1"}, "status": ready},
            {"metadata": {"name": "old", "creationTimestamp": "2", "deletionTimestamp": "4"}, "status": ready},
            {"metadata": {"name": "new", "creationTimestamp": "3"}, "status": {"phase": "Running"}},
        ]});
        assert_eq!(best_pod(&list), Some("ready"));
        assert_eq!(best_pod(&json!({"items": []})), None);
    }

    #[test]
    fn pods_in_trouble_come_first_with_the_most_telling_cause() {
        let pod = |namespace: &str, name: &str, status: Value| json!({"metadata": {"namespace": namespace, "name": name}, "status": status});
        let unready = json!([{"type": "Ready", "status": "False", "reason": "ContainersNotReady"}]);
        let crashing = json!({"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}});
        let list = json!({"items": [
            pod("a", "ready", json!({"conditions": [{"type": "Ready", "status": "True"}]})),
            pod("b", "done", json!({"phase": "Succeeded", "conditions": unready})),
            pod("b", "loop", json!({"conditions": unready, "containerStatuses": [crashing]})),
            pod("b", "nowhere", json!({"conditions": [{"status": "False", "reason": "Unschedulable", "message": "no node"}]})),
        ]});
        let line = |pod: PodSummary| format!("{} {}", pod.name, pod.trouble.unwrap_or_default());
        assert_eq!(
            pods(&list).into_iter().map(line).collect::<Vec<_>>(),
            [
                "loop main: CrashLoopBackOff: it exited with 137 (OOMKilled)",
                "nowhere Unschedulable: no node",
                "done ",
                "ready "
            ]
        );
    }
}

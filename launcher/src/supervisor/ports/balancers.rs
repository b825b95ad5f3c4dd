//! Forwards the ports of a cluster's LoadBalancer Services to the host's loopback.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::{Ports, Source};
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::engine::{CLUSTER_LABEL, EngineApi, Forward, Route, http};
use crate::kube_api::{ApiServer, items};
use crate::supervisor::retry::{self, Backoff, FailureLog};

const SERVICES: &str = "/api/v1/services?fieldSelector=spec.type%3DLoadBalancer";
/// How long [`Balancers::set`] waits for a cluster that does not answer.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Balancers {
    api: EngineApi,
    ports: Arc<Ports>,
    tasks: tokio::sync::Mutex<BTreeMap<Name, JoinHandle<()>>>,
}

/// The Service's ports. They are dialled from inside the node whose first process is `pid`, which
/// works on every engine.
fn ports_of(service: &Value, pid: u32) -> Vec<Forward> {
    let spec = &service["spec"];
    let port = |port: &Value| {
        let ip: IpAddr = spec["clusterIP"].as_str()?.parse().ok()?;
        let number = u16::try_from(port["port"].as_u64()?).ok()?;
        Some(Forward {
            on_host: (Ipv4Addr::LOCALHOST, number).into(),
            protocol: port["protocol"].as_str()?.parse().ok()?,
            in_guest: (ip, number).into(),
            route: Route::by_agent((ip, number).into(), Some(pid)),
            is_slipways: false,
        })
    };
    spec["ports"].as_array().into_iter().flatten().filter_map(port).collect()
}

/// Whether MetalLB or Cilium gives the cluster's Services their addresses.
async fn has_own_balancer(server: &ApiServer) -> Result<bool> {
    if server.find("/apis/metallb.io").await?.is_some() {
        return Ok(true);
    }
    for version in ["v2", "v2alpha1"] {
        let pools =
            server.find(&format!("/apis/cilium.io/{version}/ciliumloadbalancerippools")).await?;
        if pools.is_some_and(|list| list["items"][0].is_object()) {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Balancers {
    pub fn new(api: EngineApi, ports: Arc<Ports>) -> Self {
        Self { api, ports, tasks: Default::default() }
    }

    /// Returns when the cluster's present ports are forwarded. With no credentials, the cluster is
    /// gone.
    pub async fn set(self: &Arc<Self>, name: Name, credentials: Option<Credentials>) {
        let mut tasks = self.tasks.lock().await;
        tasks.remove(&name).inspect(|task| task.abort());
        match credentials.and_then(|credentials| ApiServer::new(&credentials).ok()) {
            Some(server) => {
                let applied: Arc<Notify> = Arc::default();
                let serving = Arc::clone(self).serve(name.clone(), server, Arc::clone(&applied));
                tasks.insert(name, tokio::spawn(serving));
                drop(tasks);
                let _ = tokio::time::timeout(FIRST_ATTEMPT_TIMEOUT, applied.notified()).await;
            }
            None => self.ports.set(Source::Cluster(name), Vec::new()).await,
        }
    }

    async fn serve(self: Arc<Self>, name: Name, server: ApiServer, applied: Arc<Notify>) {
        let server = server.within(&self.api, &self.api.containers().await.unwrap_or_default());
        let moved = self.ports.moved().of_slipway;
        let in_guest =
            |port| moved.iter().find(|(_, on_host)| **on_host == port).map(|(key, _)| key.0);
        let server = server.within_moved(&self.api, in_guest);
        let changed = Notify::new();
        let listen =
            retry::forever("watch a cluster's Services", || server.watch(SERVICES, &changed));
        let apply = async {
            let mut failures = FailureLog::new("serve a cluster's LoadBalancer Services");
            loop {
                changed.notified().await;
                let mut backoff = Backoff::default();
                while failures.note(self.apply(&name, &server).await) {
                    backoff.pause().await;
                }
                applied.notify_one();
            }
        };
        tokio::join!(listen, apply);
    }

    async fn process_of_a_node(&self, cluster: &Name) -> Result<u32> {
        let containers = self.api.containers().await?;
        let node = containers.iter().find(|node| {
            node.is_running && node.is_node() && node.label(CLUSTER_LABEL) == Some(&cluster.0)
        });
        self.api.process_of(&node.context("no node runs")?.name).await
    }

    async fn apply(&self, name: &Name, server: &ApiServer) -> Result<()> {
        let list = server.get(SERVICES).await?;
        let is_ours = |service: &&Value| service["spec"]["loadBalancerClass"].is_null();
        let services: Vec<_> = items(&list).iter().filter(is_ours).collect();
        let pid = if services.is_empty() { 0 } else { self.process_of_a_node(name).await? };
        let all = services.iter().flat_map(|service| ports_of(service, pid));
        self.ports.set(Source::Cluster(name.clone()), all.collect()).await;

        let is_pending = |service: &&Value| {
            service["status"]["loadBalancer"]["ingress"].is_null()
                && ports_of(service, pid).iter().any(|port| self.ports.is_open(port))
        };
        let pending: Vec<&Value> = services.into_iter().filter(is_pending).collect();
        if pending.is_empty() || has_own_balancer(server).await? {
            return Ok(());
        }
        for metadata in pending.into_iter().map(|service| &service["metadata"]) {
            let [namespace, service_name] = ["namespace", "name"]
                .map(|key| http::escaped(metadata[key].as_str().unwrap_or_default()));
            let status = json!({
                // The version makes the patch fail if another controller has updated the Service
                // first.
                "metadata": {"resourceVersion": metadata["resourceVersion"]},
                // A host name is used, since kube-proxy would also claim an IP address inside the
                // nodes.
                "status": {"loadBalancer": {"ingress": [{"hostname": "localhost"}]}},
            });
            server
                .patch(
                    &format!("/api/v1/namespaces/{namespace}/services/{service_name}/status"),
                    &status,
                )
                .await?;
        }
        Ok(())
    }
}

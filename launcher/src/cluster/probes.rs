//! Tries a cluster's own Services from inside its nodes, as a pod would use them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::discovery::{INGRESS_NAMESPACE, from_process};
use crate::engine::{Container, EngineApi};
use crate::kube_api::ApiServer;
use crate::model::json::text;

/// A Service drops connections to a pod that is gone.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const KUBE_PROXY_METRICS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 10249);
const MAX_METRICS_BYTES: u64 = 4 << 20;

struct OwnService {
    title: &'static str,
    namespace: &'static str,
    name: &'static str,
    deployment: &'static str,
    port: u16,
}

const OWN_SERVICES: [OwnService; 2] = [
    OwnService {
        title: "DNS",
        namespace: "kube-system",
        name: "kube-dns",
        deployment: "coredns",
        port: 53,
    },
    OwnService {
        title: "the ingress",
        namespace: INGRESS_NAMESPACE,
        name: "traefik",
        deployment: "traefik",
        port: 80,
    },
];

impl OwnService {
    /// `None` if the cluster does not have the Service, or the user has scaled it to zero.
    async fn address(&self, server: &ApiServer) -> Result<Option<SocketAddr>> {
        let Self { namespace, name, deployment, .. } = self;
        let service =
            server.find(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await?;
        let service = service.unwrap_or_default();
        let Ok(ip) = text(&service["spec"]["clusterIP"]).parse::<IpAddr>() else { return Ok(None) };
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments/{deployment}");
        let replicas = server.find(&path).await?.unwrap_or_default()["spec"]["replicas"].as_u64();
        Ok((replicas > Some(0)).then_some((ip, self.port).into()))
    }
}

async fn dial(api: &EngineApi, pid: u32, address: SocketAddr) -> Option<UnixStream> {
    timeout(PROBE_TIMEOUT, api.agent.connect(from_process(pid, address))).await.ok()?.ok()
}

/// Says which of DNS and the ingress cannot be reached from a node. Without kube-proxy, only pods
/// may be able to reach a Service, so nothing is tried.
pub(super) async fn silent_service(
    api: &EngineApi,
    server: &ApiServer,
    nodes: &[Container],
) -> Result<Option<String>> {
    if server.find(KUBE_PROXY).await?.is_none() {
        return Ok(None);
    }
    for service in &OWN_SERVICES {
        let Some(address) = service.address(server).await? else { continue };
        for node in nodes.iter().filter(|node| node.is_node()) {
            if dial(api, api.process_of(&node.name).await?, address).await.is_none() {
                return Ok(Some(format!("{} does not answer on {}", service.title, node.name)));
            }
        }
    }
    Ok(None)
}

/// Whether kube-proxy's metrics show a change that it has not applied.
fn has_pending_rules(metrics: &str) -> bool {
    let latest = |metric: &str| {
        let prefix = format!("kubeproxy_sync_proxy_rules_{metric}_timestamp_seconds");
        let samples = metrics.lines().filter(|line| line.starts_with(&prefix));
        samples.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).fold(0.0, f64::max)
    };
    latest("last_queued") > latest("last")
}

/// Names a node whose Service rules are behind the cluster's endpoints. A kube-proxy that serves no
/// metrics counts as up to date.
pub(super) async fn node_behind(api: &EngineApi, nodes: &[Container]) -> Result<Option<String>> {
    for node in nodes.iter().filter(|node| node.is_node()) {
        let pid = api.process_of(&node.name).await?;
        let Some(mut stream) = dial(api, pid, KUBE_PROXY_METRICS.into()).await else { continue };
        let mut metrics = String::new();
        let read = async {
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
            stream.take(MAX_METRICS_BYTES).read_to_string(&mut metrics).await
        };
        if timeout(PROBE_TIMEOUT, read).await.is_ok() && has_pending_rules(&metrics) {
            return Ok(Some(format!("kube-proxy is updating the Services of {}", node.name)));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_proxy_is_behind_while_a_change_is_newer_than_its_last_sync() {
        let metrics = |synced: &str| {
            format!(
                "# HELP kubeproxy_sync_proxy_rules_last_timestamp_seconds 9e9\n\
                 kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{{ip_family=\"IPv4\"}} 1.8e+09\n\
                 kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"IPv4\"}} {synced}\n"
            )
        };
        assert!(has_pending_rules(&metrics("1.7e+09")));
        assert!(!has_pending_rules(&metrics("1.9e+09")));
        assert!(!has_pending_rules("404 page not found"));
    }
}

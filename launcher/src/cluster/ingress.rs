//! Traefik, as a cluster's controller for Ingress and the Gateway API.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use slipway_images::{Artifact, Cache, Progress};

use super::{APPLY, Clusters, DELETE};
use crate::agent::Input;
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::discovery::{Discovery, INGRESS_NAMESPACE};
use crate::driver;
use crate::kube_api::{ApiServer, items};
use crate::model::error::{ErrorCode, Failure};

const MANIFEST: &str = include_str!("ingress.yaml");
const GATEWAY_CLASSES: &str = "/apis/gateway.networking.k8s.io/v1/gatewayclasses";

/// The version that the pinned Traefik is built for.
fn gateway_api() -> Artifact {
    let name = "gateway-api/releases/download/v1.5.1/standard-install.yaml";
    Artifact {
        name: "the Gateway API".into(),
        urls: vec![format!("https://github.com/kubernetes-sigs/{name}")],
        sha256: "751002b3b91a87f7ae3bd2517c79a47a8d7ed6702901808a1cf9bd97d284f9b8".into(),
        size: Some(1_024_333),
    }
}

/// Returns why no pod with `image` is ready, or `None` if one is.
fn shortfall(pods: &[Value], image: &str) -> Option<String> {
    let is_current = |pod: &&Value| {
        pod["spec"]["containers"][0]["image"] == image
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    let Some(pod) = pods.iter().find(is_current) else { return Some("it has no pod".into()) };
    let container = &pod["status"]["containerStatuses"][0];
    let waiting = &container["state"]["waiting"];
    let causes =
        [&waiting["message"], &waiting["reason"], &pod["status"]["conditions"][0]["message"]];
    let cause = causes.into_iter().find_map(Value::as_str).unwrap_or("it is starting");
    (container["ready"] != true).then(|| cause.into())
}

impl Clusters<'_> {
    /// Installs or removes the ingress controller, if the plan says so.
    pub(super) async fn settle_ingress(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        let name = &plan.name;
        let wanted = plan.ingress.map(|is_on| is_on.then(|| plan.ingress_image.clone()));
        let cluster = self.record.clusters.get(name).cloned().unwrap_or_default();
        let Some(wanted) = wanted.filter(|image| *image != cluster.ingress_image) else {
            return Ok(());
        };
        let manifest = MANIFEST.replace("IMAGE", &plan.ingress_image);
        if wanted.is_some() {
            let server = Discovery::new(self.machine, self.api.clone()).cluster(name).await?.server;
            self.provide_gateway_api(name, &server, cache).await?;
            self.reporter.step("Starting the ingress controller");
            self.kubectl(name, APPLY, Input::text(&manifest)).await?;
            if cluster.has_default_network {
                self.wait_for_ingress(&server, &plan.ingress_image).await?;
            }
        } else {
            self.reporter.step("Removing the ingress controller");
            self.kubectl(name, DELETE, Input::text(&manifest)).await?;
        }
        self.update(name, |cluster| cluster.ingress_image = wanted)
    }

    /// Installs the Gateway API, unless the cluster already has some version of it.
    async fn provide_gateway_api(
        &self,
        name: &Name,
        server: &ApiServer,
        cache: &Cache,
    ) -> Result<()> {
        if server.find(GATEWAY_CLASSES).await?.is_some() {
            return Ok(());
        }
        let files = cache.fetch(&[gateway_api()], self.reporter).context(
            "the ingress controller needs the Gateway API; if GitHub is unreachable, apply its \
             standard-install.yaml to the cluster yourself",
        )?;
        self.reporter.step("Installing the Gateway API");
        self.kubectl(name, APPLY, Input::file(&files[0], self.reporter).await?).await?;
        let mut timer = driver::stall_timer(self.record);
        while server.find(GATEWAY_CLASSES).await?.is_none() {
            anyhow::ensure!(
                !timer.has_expired(()),
                "the cluster's Gateway API {}",
                timer.complaint()
            );
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    async fn wait_for_ingress(&self, server: &ApiServer, image: &str) -> Result<()> {
        let pods = format!("/api/v1/namespaces/{INGRESS_NAMESPACE}/pods");
        let mut timer = driver::stall_timer(self.record);
        loop {
            let cause = match server.get(&pods).await {
                Ok(list) => shortfall(items(&list), image),
                Err(cause) => Some(format!("{cause:#}")),
            };
            let Some(cause) = cause else { return Ok(()) };
            self.reporter.detail(&cause);
            // A pod that keeps failing changes its message all the time, so that is no progress.
            if timer.has_expired(()) {
                let complaint = timer.complaint();
                let cause =
                    format!("the cluster runs, but its ingress controller {complaint}: {cause}");
                let hint = format!(
                    "see `kubectl describe pods -n {INGRESS_NAMESPACE}`, or name another image in \
                     `ingress_image`"
                );
                bail!(Failure::new(ErrorCode::ClusterFailed, cause, hint));
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_ready_pod_of_the_wanted_image_counts() {
        let pod = |image: &str, status: Value| json!({"spec": {"containers": [{"image": image}]}, "status": {"containerStatuses": [status]}});
        let pods = [
            pod("old", json!({"ready": true})),
            pod(
                "new",
                json!({"state": {"waiting": {"reason": "ErrImagePull", "message": "no route"}}}),
            ),
        ];
        assert_eq!(shortfall(&pods, "old"), None);
        assert_eq!(shortfall(&pods, "new").unwrap(), "no route");
        assert!(MANIFEST.contains(&format!("namespace: {INGRESS_NAMESPACE}")));
    }
}

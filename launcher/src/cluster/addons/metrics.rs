//! metrics-server, for `kubectl top` and autoscalers.

use anyhow::Result;
use slipway_images::Progress;

use super::Workload;
use crate::agent::Input;
use crate::cluster::{APPLY, Clusters, DELETE};
use crate::config::values::Name;
use crate::kube_api::ApiServer;

const MANIFEST: &str = include_str!("metrics.yaml");
const REGISTRATION: &str = include_str!("metrics-api.yaml");
const NAMESPACE: &str = "slipway-metrics";
const API_SERVICE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io";

/// Whether the user has installed another server of the Metrics API.
async fn has_other_server(server: &ApiServer) -> Result<bool> {
    let registration = server.find(API_SERVICE).await?;
    Ok(registration.is_some_and(|found| found["spec"]["service"]["namespace"] != NAMESPACE))
}

impl Clusters<'_> {
    pub(super) async fn install_metrics(&self, name: &Name, image: &str) -> Result<()> {
        let server = self.server_of(name).await?;
        if has_other_server(&server).await? {
            self.reporter.say(&format!("note: the cluster {name} keeps its own metrics server."));
            return Ok(());
        }
        self.reporter.step("Starting metrics-server");
        self.kubectl(name, APPLY, Input::text(&MANIFEST.replace("IMAGE", image))).await?;
        let workload = Workload {
            title: "metrics-server",
            namespace: NAMESPACE,
            image,
            image_setting: "metrics_image",
        };
        self.wait_for_workload(name, &server, &workload).await?;
        // This comes last, since no namespace can be deleted while a registered API has no server.
        self.kubectl(name, APPLY, Input::text(REGISTRATION)).await
    }

    pub(super) async fn remove_metrics(&self, name: &Name) -> Result<()> {
        let server = self.server_of(name).await?;
        if server.find(&format!("/api/v1/namespaces/{NAMESPACE}")).await?.is_none() {
            return Ok(());
        }
        self.reporter.step("Removing metrics-server");
        if !has_other_server(&server).await? {
            self.kubectl(name, DELETE, Input::text(REGISTRATION)).await?;
        }
        self.kubectl(name, DELETE, Input::text(MANIFEST)).await
    }
}

//! Traefik, as a cluster's controller for Ingress and the Gateway API.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use slipway_images::{Artifact, Cache, Progress};

use super::Workload;
use crate::agent::Input;
use crate::cluster::{APPLY, Clusters, DELETE};
use crate::config::values::Name;
use crate::discovery::INGRESS_NAMESPACE;
use crate::driver;
use crate::kube_api::ApiServer;
use crate::model::json::elements;

const MANIFEST: &str = include_str!("ingress.yaml");
const GATEWAY: &str = include_str!("gateway.yaml");
/// The second replaces the first in [`MANIFEST`].
const PROVIDER_PLACE: &str = "# GATEWAY PROVIDER";
const PROVIDER: &str = "- --providers.kubernetesgateway.statusaddress.hostname=localhost";
const GATEWAY_API: &str = "/apis/gateway.networking.k8s.io";
/// The pinned Traefik serves no route until it can watch all of these, as `v1`.
const WATCHED_KINDS: [&str; 6] =
    ["BackendTLSPolicy", "GRPCRoute", "Gateway", "GatewayClass", "HTTPRoute", "TLSRoute"];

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

/// The release also has an admission policy, which refuses other projects' copies of its CRDs.
fn definitions_in(release: &str) -> String {
    let is_definition =
        |document: &&str| document.lines().any(|line| line == "kind: CustomResourceDefinition");
    release.split("\n---\n").filter(is_definition).collect::<Vec<_>>().join("\n---\n")
}

/// `discovery` is the API server's list of the resources in `v1`.
fn lacking_in(discovery: &Value) -> Vec<&'static str> {
    let served = elements(&discovery["resources"]);
    let is_lacking = |kind: &&str| !served.iter().any(|resource| resource["kind"] == *kind);
    WATCHED_KINDS.into_iter().filter(is_lacking).collect()
}

async fn lacking_kinds(server: &ApiServer) -> Result<Vec<&'static str>> {
    Ok(lacking_in(&server.find(&format!("{GATEWAY_API}/v1")).await?.unwrap_or_default()))
}

impl Clusters<'_> {
    /// Returns whether the controller serves the Gateway API.
    pub(super) async fn install_ingress(
        &self,
        name: &Name,
        image: &str,
        cache: &Cache,
    ) -> Result<bool> {
        let server = self.server_of(name).await?;
        let obstacle = self.provide_gateway_api(name, &server, cache).await?;
        if let Some(obstacle) = &obstacle {
            self.reporter.say(&format!(
                "warning: the ingress serves Ingresses but no HTTPRoutes, because {obstacle}. For \
                 HTTPRoutes, apply the CRDs in {} to the cluster, and run `{}` again.",
                gateway_api().urls[0],
                self.machine.command("up")
            ));
        }
        let mut manifest = MANIFEST.replace("IMAGE", image);
        if obstacle.is_none() {
            manifest = format!("{}---\n{GATEWAY}", manifest.replace(PROVIDER_PLACE, PROVIDER));
        }
        self.reporter.step("Starting the ingress controller");
        self.kubectl(name, APPLY, Input::text(&manifest)).await?;
        let workload = Workload {
            title: "ingress controller",
            namespace: INGRESS_NAMESPACE,
            image,
            image_setting: "ingress_image",
        };
        self.wait_for_workload(name, &server, &workload).await?;
        Ok(obstacle.is_none())
    }

    pub(super) async fn remove_ingress(&self, name: &Name) -> Result<()> {
        self.reporter.step("Removing the ingress controller");
        if self.has_gateway_api(name).await? {
            self.kubectl(name, DELETE, Input::text(GATEWAY)).await?;
        }
        self.kubectl(name, DELETE, Input::text(MANIFEST)).await
    }

    /// Whether the cluster has a Gateway API that Traefik can serve.
    pub(super) async fn has_gateway_api(&self, name: &Name) -> Result<bool> {
        Ok(lacking_kinds(&self.server_of(name).await?).await?.is_empty())
    }

    /// Installs the Gateway API, unless the cluster already has some version of it. Returns why
    /// Traefik cannot serve it, if so.
    async fn provide_gateway_api(
        &self,
        name: &Name,
        server: &ApiServer,
        cache: &Cache,
    ) -> Result<Option<String>> {
        if server.find(GATEWAY_API).await?.is_some() {
            let lacking = lacking_kinds(server).await?.join(", ");
            let obstacle = format!("the cluster's Gateway API is too old to have v1 of {lacking}");
            return Ok((!lacking.is_empty()).then_some(obstacle));
        }
        let release = match cache.fetch(&[gateway_api()], self.reporter) {
            Ok(files) => fs::read_to_string(&files[0])?,
            Err(cause) => {
                self.reporter.say(&format!("warning: {cause:#}"));
                return Ok(Some("the cluster has no Gateway API".into()));
            }
        };
        self.reporter.step("Installing the Gateway API");
        self.kubectl(name, APPLY, Input::text(&definitions_in(&release))).await?;
        let mut timer = driver::stall_timer(self.record);
        while !lacking_kinds(server).await?.is_empty() {
            ensure!(!timer.has_expired(()), "the cluster's Gateway API {}", timer.complaint());
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_definitions_of_a_release_are_installed() {
        let definition = "# A comment\nkind: CustomResourceDefinition\nspec: {}";
        let policy = "kind: ValidatingAdmissionPolicy\nspec:\n  kind: CustomResourceDefinition";
        let release = format!("# Licence\n---\n{definition}\n---\n{policy}\n---\n{definition}");
        assert_eq!(definitions_in(&release), format!("{definition}\n---\n{definition}"));
    }

    #[test]
    fn an_older_gateway_api_is_known_by_the_kinds_that_it_lacks() {
        let served = ["GRPCRoute", "Gateway", "GatewayClass", "HTTPRoute"];
        let discovery = json!({"resources": served.map(|kind| json!({"kind": kind}))});
        assert_eq!(lacking_in(&discovery), ["BackendTLSPolicy", "TLSRoute"]);
        assert!(MANIFEST.contains(PROVIDER_PLACE));
        assert!(MANIFEST.contains(&format!("namespace: {INGRESS_NAMESPACE}")));
    }
}

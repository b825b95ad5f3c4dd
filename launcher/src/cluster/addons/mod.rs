//! The workloads that Slipway installs in a cluster on request.

mod ingress;
mod metrics;

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;
use slipway_images::{Cache, Progress};

use super::Clusters;
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::driver;
use crate::kube_api::{ApiServer, items};
use crate::model::error::{ErrorCode, Failure};
use crate::store::Addons;

/// A Deployment that is alone in its namespace.
struct Workload<'a> {
    title: &'a str,
    namespace: &'a str,
    image: &'a str,
    image_setting: &'a str,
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
    fn addons_of(&self, name: &Name) -> Addons {
        self.record.clusters.get(name).map(|cluster| cluster.addons.clone()).unwrap_or_default()
    }

    /// An add-on that the plan does not mention stays as it is.
    pub(super) async fn settle_planned_addons(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        let mut wanted = self.addons_of(&plan.name);
        if let Some(is_on) = plan.ingress {
            wanted.ingress_image = is_on.then(|| plan.ingress_image.clone());
        }
        if let Some(is_on) = plan.metrics {
            wanted.metrics_image = is_on.then(|| plan.metrics_image.clone());
            // An installation that failed is not in the record.
            if !is_on && self.addons_of(&plan.name).metrics_image.is_none() {
                self.remove_metrics(&plan.name).await?;
            }
        }
        self.settle_addons(&plan.name, &wanted, cache).await
    }

    pub(super) async fn settle_addons(
        &mut self,
        name: &Name,
        wanted: &Addons,
        cache: &Cache,
    ) -> Result<()> {
        let present = self.addons_of(name);
        if wanted.ingress_image != present.ingress_image {
            self.set_ingress(name, wanted.ingress_image.clone(), cache).await?;
        }
        if wanted.metrics_image != present.metrics_image {
            match &wanted.metrics_image {
                Some(image) => self.install_metrics(name, image).await?,
                None => self.remove_metrics(name).await?,
            }
            self.update(name, |cluster| {
                cluster.addons.metrics_image.clone_from(&wanted.metrics_image);
            })?;
        }
        Ok(())
    }

    async fn set_ingress(
        &mut self,
        name: &Name,
        image: Option<String>,
        cache: &Cache,
    ) -> Result<()> {
        let lacks_gateway = match &image {
            Some(image) => !self.install_ingress(name, image, cache).await?,
            None => self.remove_ingress(name).await.map(|()| false)?,
        };
        self.update(name, |cluster| {
            cluster.addons.ingress_image = image;
            cluster.addons.lacks_gateway = lacks_gateway;
        })
    }

    /// Has the ingress serve HTTPRoutes, if the user has installed the Gateway API after it.
    pub(super) async fn notice_gateway_api(&mut self, name: &Name, cache: &Cache) -> Result<()> {
        let present = self.addons_of(name);
        if present.lacks_gateway && self.has_gateway_api(name).await? {
            self.set_ingress(name, present.ingress_image, cache).await?;
        }
        Ok(())
    }

    /// Without the default CNI, no pod starts until the user has installed one.
    async fn wait_for_workload(
        &self,
        name: &Name,
        server: &ApiServer,
        workload: &Workload<'_>,
    ) -> Result<()> {
        if !self.has_default_network(name) {
            return Ok(());
        }
        let Workload { title, namespace, image, image_setting } = workload;
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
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
                let cause =
                    format!("the cluster runs, but its {title} {}: {cause}", timer.complaint());
                let hint = format!(
                    "see `kubectl describe pods -n {namespace}`, or name another image in \
                     `{image_setting}`"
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
    }
}

//! Creates a cluster, and removes it again if that fails.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, bail, ensure};
use slipway_guest::boot::{BALANCER_IMAGE_VARIABLE, KUBEADM_PHASE_PREFIX, NODE_SCRIPT_VARIABLE};
use slipway_guest::protocol::Health;
use slipway_images::node::NodeImage;
use slipway_images::{Cache, Progress};
use tokio::sync::watch;

use super::{Clusters, images};
use crate::agent::Input;
use crate::config::cluster::node_image::NodeSource;
use crate::config::cluster::plan::Plan;
use crate::config::cluster::topology::Topology;
use crate::driver::{self, Builder};
use crate::engine::Container;
use crate::model::backend::Slowdown;
use crate::model::error::{ErrorCode, Failure};
use crate::model::size::Size;
use crate::store::binds::Binds;
use crate::supervisor::web_ports;

impl Clusters<'_> {
    pub(super) async fn create(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        let name = &plan.name;
        let mut config = plan.config.clone();
        plan.check_mounts(self.machine, &Binds::of(self.record))?;
        self.check_client().await?;
        self.check_room(plan).await?;
        web_ports::vacate(config.host_ports()).await;
        config.settle_ports()?;
        self.settle_mounts(&mut config)?;
        let copies = plan.copied_mounts(&Binds::of(self.record));
        self.refresh_copies(&copies).await?;
        let made_from = plan.ingredients()?;
        for image in plan.named_images().collect::<BTreeSet<_>>() {
            self.pull_node_image(image).await?;
        }
        if self.is_clock_too_fast_for(plan) {
            config.raise_time_limits();
        }
        let configured_hosts =
            if plan.needs_containerd_patched() { config.take_mirrors()? } else { BTreeMap::new() };
        let mut command = self.api.engine.kind(&[
            "create",
            "cluster",
            "--retain",
            "--config=-",
            "--name",
            &name.0,
        ]);
        if let Some(source) = &plan.source {
            let image = self.provide_image(source, cache).await?;
            config.fill_images(&image);
            if matches!(source, NodeSource::Assembled(_)) {
                command.environment.push((BALANCER_IMAGE_VARIABLE.into(), image));
            }
        }

        self.update(name, |cluster| {
            cluster.has_default_network = config.has_default_network();
            cluster.weight = plan.weight();
            cluster.configured_hosts = configured_hosts;
            cluster.has_engine_images = plan.engine_images.unwrap_or(true);
            cluster.has_image_cache = plan.image_cache.unwrap_or(true);
            cluster.copies = copies;
            cluster.made_from = made_from;
        })?;
        // The registries are configured before kubeadm runs, because it may have to pull images.
        let hosts = self.wanted_hosts(name)?;
        let script = images::hosts_script(&BTreeMap::new(), &hosts);
        command.environment.push((NODE_SCRIPT_VARIABLE.into(), script));
        let mut step = String::from("Checking the configuration");
        let kubeadm_phase = watch::Sender::new(String::new());
        let on_line = |line: &str| {
            if let Some(phase) = line.strip_prefix(KUBEADM_PHASE_PREFIX) {
                kubeadm_phase.send_replace(format!("kubeadm is in its phase {phase:.40}; "));
            }
            if let Some(title) = line.trim().strip_prefix("• ") {
                step =
                    title.trim_end_matches(|c: char| !c.is_ascii_alphanumeric() && c != ')').into();
                kubeadm_phase.send_replace(String::new());
                self.reporter.step(&step);
            }
        };
        let text = config.text();
        let mut earlier_ticks = (0, 0);
        let show_load = |_: &Health, now: &Health| {
            let busy = now.cpu_percent_since(std::mem::replace(&mut earlier_ticks, now.cpu_ticks));
            let busy = busy.unwrap_or(0);
            let used = Size(now.memory_used_bytes).roughly();
            self.reporter.detail(&format!(
                "{}the machine's CPUs are {busy}% busy, and {used} of memory is in use",
                *kubeadm_phase.borrow()
            ));
        };
        let creation = self.api.agent.exec_with(command, Input::text(&text), on_line);
        let output = self.api.agent.watching_health(creation, show_load).await?;
        if output.code != 0 {
            let report = self.diagnose(name, &output.stderr).await;
            let report = report.unwrap_or_else(|error| {
                format!("{}\nNo logs were saved: {error:#}", output.stderr)
            });
            self.delete(name).await?;
            let cause = format!(
                "kind could not create the cluster {name}, at the step \"{step}\". The partial \
                 cluster was removed.\n{report}"
            );
            bail!(Failure::new(ErrorCode::ClusterFailed, cause, ""));
        }
        // A local registry has still to be announced in the cluster.
        let settled = if self.record.spec.registry.is_none() { hosts } else { BTreeMap::new() };
        // A sandbox is reset as a whole.
        let awaits_first_save = !self.machine.policy.is_temporary;
        self.update(name, |cluster| {
            cluster.is_complete = true;
            cluster.awaits_first_save = awaits_first_save;
            cluster.registry_hosts = settled;
        })
    }

    /// The clock's speed is chosen at the boot, when this cluster may not have been known.
    fn is_clock_too_fast_for(&self, plan: &Plan) -> bool {
        let weight = plan.weight()
            + self.record.clusters.values().map(|cluster| cluster.weight).sum::<u64>();
        driver::of(self.record.backend).features().is_emulated
            && self.record.clock_slowdown < Slowdown::for_nodes(weight, self.record.spec.cpus)
    }

    async fn check_client(&self) -> Result<()> {
        let version = self.api.engine.client_command(&["--version"]);
        ensure!(
            !self.api.engine.features().needs_tools || self.api.agent.succeeds(version).await?,
            Failure::new(
                ErrorCode::MissingTool,
                "kind needs nerdctl",
                "remove `containerd_tools` from the settings, or add nerdctl to it"
            )
        );
        Ok(())
    }

    async fn check_room(&self, plan: &Plan) -> Result<()> {
        let containers = self.api.containers().await?;
        let running = Topology::of(
            containers.iter().filter(|node| node.is_running && node.is_node()).map(Container::role),
        );
        (running + plan.config.topology()).check_fits(self.record.spec.memory_bytes)
    }

    async fn pull_node_image(&mut self, name: &str) -> Result<()> {
        self.api.pull_if_missing(&mut self.record.loaded, name, self.reporter).await.map_err(
            |cause| {
                anyhow!(
                    "cannot pull {name}: {cause:#}\nCheck the network, or use `--node-image \
                 assembled`, which needs no registry."
                )
            },
        )
    }

    /// Gives the engine the image of the nodes that have none in the kind configuration.
    pub async fn provide_node_image(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        match &plan.source {
            Some(NodeSource::Named(name)) => self.pull_node_image(name).await,
            Some(assembled) => self.provide_image(assembled, cache).await.map(drop),
            None => Ok(()),
        }
    }

    /// Returns the image's name, once the engine has it.
    async fn provide_image(&self, source: &NodeSource, cache: &Cache) -> Result<String> {
        match source {
            NodeSource::Named(name) => Ok(name.clone()),
            NodeSource::Assembled(binaries) => {
                let image = NodeImage::ensure(
                    binaries,
                    &Builder { backend: self.record.backend, cache, helper: self.helper },
                    cache,
                    self.reporter,
                )?;
                if !self.api.has_image(&image.tag).await? {
                    self.reporter.step("Loading the node image");
                    self.api.load_image(&image.archive, self.reporter).await?;
                }
                Ok(image.tag)
            }
        }
    }
}

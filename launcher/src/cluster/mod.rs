//! Kubernetes clusters, made by kind inside the guest.

mod addons;
mod create;
mod diagnosis;
mod health;
mod images;
mod mounts;
mod nodes;
mod probes;
mod ready;
mod reset;
mod restarted;
mod usable;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use slipway_images::{Cache, Progress};

pub use self::health::{api_server, health};
pub use self::mounts::pack as pack_mount;
use self::restarted::Starts;
use crate::agent::Input;
use crate::config::cluster::credentials::Credentials;
use crate::config::cluster::node_image;
use crate::config::cluster::plan::{KIND_CONFIGURATION, Plan};
use crate::config::cluster::topology::Topology;
use crate::config::values::Name;
use crate::engine::{CLUSTER_LABEL, Container, EngineApi};
use crate::integrations::contexts::Switch;
use crate::integrations::contexts::kube::{Entry, Kubeconfig};
use crate::kube_api::ApiServer;
use crate::model::error::{ErrorCode, Failure};
use crate::platform::reporter::Reporter;
use crate::store::{ClusterRecord, Machine, Record};
use crate::supervisor::control::{self, Request};

const APPLY: &[&str] = &["apply", "--server-side", "--force-conflicts", "--validate=false"];
const DELETE: &[&str] = &["delete", "--ignore-not-found"];

/// Returns the cluster's containers, including its load balancer.
pub async fn nodes_of(api: &EngineApi, name: &Name) -> Result<Vec<Container>> {
    let mut containers = api.containers().await?;
    containers.retain(|container| container.label(CLUSTER_LABEL) == Some(&name.0));
    Ok(containers)
}

/// Returns credentials with the API server's address in the guest.
async fn credentials_of(api: &EngineApi, name: &Name) -> Result<Credentials> {
    let ask = api.engine.kind(&["get", "kubeconfig", "--name", &name.0]);
    Credentials::from_guest(&api.agent.run(ask).await?)
}

/// Replaces the address with its port forward on the host, so that the guest cannot point kubectl
/// at anything but the guest.
async fn forwarded(machine: &Machine, credentials: Credentials) -> Result<Credentials> {
    let address = control::forwarded(machine, credentials.address, "the API server").await?;
    Ok(Credentials { address, ..credentials })
}

fn kubeconfig_of_user(machine: &Machine) -> Result<Kubeconfig> {
    if machine.policy.has_users_contexts {
        Kubeconfig::of_user()
    } else {
        Ok(Kubeconfig { files: Vec::new() })
    }
}

/// Removes those of the machine's contexts that `is_gone` names, from its own kubeconfig and the
/// user's.
pub fn remove_contexts(
    machine: &Machine,
    is_gone: impl Fn(&str) -> bool,
    reporter: &Reporter,
) -> Result<()> {
    Kubeconfig { files: vec![machine.kubeconfig()] }.remove(machine, &is_gone)?;
    remove_users_contexts(machine, is_gone, reporter)
}

pub fn remove_users_contexts(
    machine: &Machine,
    is_gone: impl Fn(&str) -> bool,
    reporter: &Reporter,
) -> Result<()> {
    let config = kubeconfig_of_user(machine)?;
    let had_one = config.current().is_some();
    config.remove(machine, &is_gone)?;
    if had_one && config.current().is_none() {
        reporter.say("kubectl now has no context; `kubectl config use-context` chooses one.");
    }
    Ok(())
}

/// The clusters of a running machine, for a command that holds its lock.
pub struct Clusters<'a> {
    machine: &'a Machine,
    record: &'a mut Record,
    api: EngineApi,
    /// The program that runs the VMM of a builder.
    helper: &'a Path,
    reporter: &'a Reporter,
    /// The clusters that existed when this command booted the machine.
    rebooted: BTreeSet<Name>,
    /// The clusters whose pods are still coming back from a restart of their nodes.
    restarted: BTreeMap<Name, Starts>,
}

impl<'a> Clusters<'a> {
    pub fn new(
        machine: &'a Machine,
        record: &'a mut Record,
        helper: &'a Path,
        reporter: &'a Reporter,
    ) -> Self {
        let api = EngineApi::of(machine, record);
        Self {
            api,
            machine,
            record,
            helper,
            reporter,
            rebooted: BTreeSet::new(),
            restarted: BTreeMap::new(),
        }
    }

    async fn server_of(&self, name: &Name) -> Result<ApiServer> {
        api_server(self.machine, &self.api, name, &self.nodes_of(name).await?).await
    }

    fn has_default_network(&self, name: &Name) -> bool {
        self.record.clusters.get(name).is_some_and(|cluster| cluster.has_default_network)
    }

    pub async fn nodes_of(&self, name: &Name) -> Result<Vec<Container>> {
        nodes_of(&self.api, name).await
    }

    /// Runs a control plane's own kubectl on the objects in `input`.
    async fn kubectl(&self, name: &Name, arguments: &[&str], input: Input<'_>) -> Result<()> {
        let nodes = self.nodes_of(name).await?;
        let node = nodes.iter().find(|node| node.role() == Some("control-plane"));
        let node = node.with_context(|| format!("the cluster {name} has no control plane"))?;
        let kubectl =
            ["exec", "-i", &node.name, "kubectl", "--kubeconfig=/etc/kubernetes/admin.conf"];
        let command =
            self.api.engine.client_command(&[&kubectl, arguments, &["--filename=-"]].concat());
        self.api.agent.feed(command, input).await.map(drop)
    }

    /// Changes and saves a cluster's record, creating it if necessary.
    fn update(&mut self, name: &Name, change: impl FnOnce(&mut ClusterRecord)) -> Result<()> {
        change(self.record.clusters.entry(name.clone()).or_default());
        self.record.save(self.machine)
    }

    /// Starts every cluster's nodes after a boot, including clusters that the user created directly
    /// with kind. Docker does that itself. A node that fails to start is reported by the wait for
    /// its cluster.
    pub async fn wake_nodes(&mut self) -> Result<()> {
        self.rebooted = self.record.clusters.keys().cloned().collect();
        if self.api.engine.features().restarts_nodes {
            return Ok(());
        }
        let containers = self.api.containers().await?;
        let stopped = containers.iter().filter(|node| !node.is_running && node.role().is_some());
        let start: Vec<&str> =
            ["start"].into_iter().chain(stopped.map(|node| node.name.as_str())).collect();
        if start.len() > 1 {
            self.reporter.step("Starting the clusters' nodes");
            self.api.agent.exec(self.api.engine.client_command(&start), |_| {}).await?;
        }
        Ok(())
    }

    /// Creates the missing planned clusters, starts all clusters, and adds them to the user's
    /// kubeconfig. If one fails to start, the others are added before the error is returned.
    pub async fn bring_up(&mut self, plans: &[Plan], cache: &Cache, switch: Switch) -> Result<()> {
        for (name, cluster) in self.record.clusters.clone() {
            if !self.remove_if_broken(&name).await? && !self.machine.policy.may_be_a_fork {
                self.refresh_copies(&cluster.copies).await?;
            }
        }
        for plan in plans {
            self.provide(plan, cache).await?;
        }

        let mut entries = Vec::new();
        let mut failure = None;
        for name in self.in_order_of_contexts(plans) {
            match self.start(&name).await {
                Ok(entry) => entries.push(entry),
                Err(cause) => failure = failure.or(Some(cause)),
            }
        }
        // After a failure, kubectl must not switch to a cluster that the user did not ask for.
        self.hand_over(&entries, if failure.is_some() { Switch::Never } else { switch })?;
        if let Some(cause) = failure {
            return Err(cause);
        }
        for plan in plans {
            self.load_planned(plan).await?;
            self.settle_planned_addons(plan, cache).await?;
        }
        for name in self.in_order_of_contexts(plans) {
            self.notice_gateway_api(&name, cache).await?;
            self.wait_until_usable(&name).await?;
            self.save_if_new(&name).await?;
        }
        Ok(())
    }

    /// Sorts the first planned cluster, or else the main one, last. The last context added becomes
    /// the current one.
    fn in_order_of_contexts(&self, plans: &[Plan]) -> Vec<Name> {
        let mut clusters: Vec<_> = self.record.clusters.iter().collect();
        clusters.sort_by_key(|(name, cluster)| {
            plans.first().map_or(cluster.is_main, |plan| plan.name == **name)
        });
        clusters.into_iter().map(|(name, _)| name.clone()).collect()
    }

    /// Writes a fork's kubeconfig from stored credentials, since its clusters are identical to its
    /// source's. Returns whether all clusters are reachable.
    pub async fn hand_over_as_they_are(&self, plans: &[Plan]) -> Result<bool> {
        let mut entries = Vec::new();
        for name in &self.in_order_of_contexts(plans) {
            let Some(known) = self.record.clusters[name].credentials.clone() else {
                return Ok(false);
            };
            let Ok(credentials) = forwarded(self.machine, known).await else { return Ok(false) };
            self.announce(name, Some(credentials.clone())).await;
            entries.push(Entry::of(self.machine, name, credentials));
        }
        self.hand_over(&entries, Switch::Always)?;
        Ok(true)
    }

    /// Makes one more cluster, whatever state the others are in.
    pub async fn add(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        self.remove_if_broken(&plan.name).await?;
        self.provide(plan, cache).await?;
        let entry = self.start(&plan.name).await?;
        self.hand_over(&[entry], Switch::Always)?;
        self.load_planned(plan).await?;
        self.settle_planned_addons(plan, cache).await?;
        self.wait_until_usable(&plan.name).await?;
        self.save_if_new(&plan.name).await
    }

    /// Deletes a cluster that is partly created or has lost its nodes. Returns whether it did.
    async fn remove_if_broken(&mut self, name: &Name) -> Result<bool> {
        let Some(cluster) = self.record.clusters.get(name) else { return Ok(false) };
        let is_broken = !cluster.is_complete || self.nodes_of(name).await?.is_empty();
        if is_broken {
            self.delete(name).await?;
        }
        Ok(is_broken)
    }

    async fn provide(&mut self, plan: &Plan, cache: &Cache) -> Result<()> {
        if self.nodes_of(&plan.name).await?.is_empty() {
            self.create(plan, cache).await?;
        } else {
            self.adopt(plan).await?;
        }
        if plan.is_main
            && self.record.clusters.get(&plan.name).is_some_and(|cluster| !cluster.is_main)
        {
            self.record.clusters.values_mut().for_each(|cluster| cluster.is_main = false);
            self.update(&plan.name, |cluster| cluster.is_main = true)?;
        }
        Ok(())
    }

    async fn start(&mut self, name: &Name) -> Result<Entry> {
        self.finish_reset(name).await?;
        let credentials = self.start_and_wait(name).await?;
        self.configure_registries(name).await?;
        self.equip_nodes(name).await?;
        self.announce(name, Some(credentials.clone())).await;
        Ok(Entry::of(self.machine, name, credentials))
    }

    fn hand_over(&self, entries: &[Entry], switch: Switch) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        Kubeconfig { files: vec![self.machine.kubeconfig()] }.add(
            self.machine,
            entries,
            Switch::Always,
        )?;
        if !self.machine.policy.has_users_contexts {
            return Ok(());
        }
        let add = || Kubeconfig::of_user()?.add(self.machine, entries, switch);
        add().with_context(|| {
            format!(
                "the cluster is running, but kubectl does not point to it; `{}` reaches it \
                 another way",
                self.machine.command("env")
            )
        })?;
        Ok(())
    }

    /// Registers the cluster with the supervisor, which serves its LoadBalancer Services. Errors
    /// are ignored, because an older supervisor does not know the request.
    async fn announce(&self, name: &Name, credentials: Option<Credentials>) {
        let _ = control::ask(self.machine, Request::Cluster(name.clone(), credentials)).await;
    }

    /// Uses an existing cluster as the planned one. Fails if it was created with other settings.
    async fn adopt(&mut self, plan: &Plan) -> Result<()> {
        let name = &plan.name;
        let nodes = self.nodes_of(&plan.name).await?;
        let delete = self.machine.command(&format!("cluster delete {name}"));
        // Published and assembled images both start their tag with the version.
        let tag = nodes
            .iter()
            .find(|node| node.is_node())
            .and_then(|node| node.image.split('@').next()?.rsplit_once("node:"));
        if let (Some(wanted), Some((_, tag))) = (&plan.version, tag)
            && !tag.starts_with(&format!("{}-", wanted.0.replace('+', "_")))
            && !node_image::satisfies(tag, wanted)
            && tag.starts_with("v1.")
        {
            let cause =
                format!("the cluster {name} runs {tag}, not {wanted}, and kind cannot upgrade it");
            let hint = format!("`{delete}` deletes it and its data");
            bail!(Failure::new(ErrorCode::ClusterDiffers, cause, hint));
        }
        let stored = self.record.clusters.get(name).map(|cluster| &cluster.made_from);
        let roles = nodes.iter().filter(|node| node.is_node()).map(Container::role);
        let has_other_nodes = Topology::of(roles) != plan.config.topology();
        for (what, wanted) in plan.ingredients()? {
            let has_changed = stored
                .and_then(|ingredients| ingredients.get(&what))
                .is_some_and(|before| *before != wanted);
            let differs = match what.as_str() {
                KIND_CONFIGURATION => plan.kind_file.is_some() && (has_changed || has_other_nodes),
                _ => has_changed,
            };
            if differs {
                let cause = format!(
                    "the cluster {name} was made with another {what}, and kind cannot change that"
                );
                let hint =
                    format!("`{delete}` deletes it and its data, and `up` then recreates it");
                bail!(Failure::new(ErrorCode::ClusterDiffers, cause, hint));
            }
        }
        if !self.record.clusters.contains_key(name) {
            self.update(name, |cluster| {
                cluster.is_complete = true;
                cluster.has_default_network = plan.config.has_default_network();
            })?;
        }
        if plan.engine_images.or(plan.image_cache).is_some() {
            self.update(name, |cluster| {
                cluster.has_engine_images = plan.engine_images.unwrap_or(cluster.has_engine_images);
                cluster.has_image_cache = plan.image_cache.unwrap_or(cluster.has_image_cache);
            })?;
        }
        Ok(())
    }

    pub async fn delete(&mut self, name: &Name) -> Result<()> {
        self.reporter.step(&format!("Removing the cluster {name}"));
        self.api.agent.run(self.api.engine.kind(&["delete", "cluster", "--name", &name.0])).await?;
        self.announce(name, None).await;
        self.delete_saved_state(name).await?;
        self.record.clusters.remove(name);
        self.record.save(self.machine)?;
        let context = self.machine.context_name(name);
        remove_contexts(self.machine, |other| other == context, self.reporter)?;
        self.update_agent().await
    }
}

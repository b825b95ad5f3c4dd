//! `cluster`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Serialize;

use crate::cluster::{self, Clusters};
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::config::{self, Kubernetes, Loadable};
use crate::driver;
use crate::engine::{CLUSTER_LABEL, EngineApi};
use crate::model::error::{BadInput, ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::start::while_alive;
use crate::store::Record;

/// A cluster, created either by Slipway or directly with kind.
#[derive(Default, Serialize, JsonSchema)]
pub struct ClusterSummary {
    /// kind's name for it.
    pub name: String,
    /// The number of nodes, excluding the load balancer.
    pub nodes: usize,
    /// The number of running nodes.
    pub running_nodes: usize,
    /// `Ready`, or why the cluster is not ready.
    pub health: String,
    /// The image of its first node.
    pub image: String,
    /// The kubectl context. Not set for a cluster created directly with kind.
    pub context: Option<String>,
}

impl Slipway {
    /// Adds a cluster to the running machine. `name` defaults to the one in the kind configuration.
    pub async fn create_cluster(&self, name: Option<Name>, settings: &Kubernetes) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        let _lock = machine.lock(reporter).await?;
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let plan = Plan::new(name, settings)?;
        let name = &plan.name;
        let cache = record.running_settings().cache(paths)?;
        let timer = driver::stall_timer(&record);
        let is_half_made = record.clusters.get(name).is_some_and(|cluster| !cluster.is_complete);
        let mut clusters = Clusters::new(machine, &mut record, &paths.helper, reporter);
        ensure!(
            is_half_made || clusters.nodes_of(name).await?.is_empty(),
            Failure::new(
                ErrorCode::AlreadyExists,
                format!("there is a cluster {name} already"),
                format!(
                    "choose another name, or run `{}`",
                    machine.command(&format!("cluster delete {name}"))
                )
            )
        );
        let creation = clusters.add(&plan, &cache);
        while_alive(machine, timer, creation).await?;
        reporter.say(&format!(
            "The cluster is ready, and kubectl points to it as {}.",
            machine.context_name(name)
        ));
        Ok(())
    }

    /// Deletes a cluster and everything in it.
    pub async fn delete_cluster(&self, name: &Name) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        let _lock = machine.lock(reporter).await?;
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let is_remembered = record.clusters.contains_key(name);
        // The settings must forget the cluster, or the next `up` would recreate it.
        if record.clusters.get(name).is_some_and(|cluster| cluster.is_main) {
            record.settings.kubernetes = None;
        }
        if let Some(declared) = &mut record.settings.clusters {
            declared.0.remove(name);
        }
        let mut clusters = Clusters::new(machine, &mut record, &paths.helper, reporter);
        ensure!(
            is_remembered || !clusters.nodes_of(name).await?.is_empty(),
            Failure::new(
                ErrorCode::NoCluster,
                format!("there is no cluster {name}"),
                format!("see `{}`", machine.command("cluster list"))
            )
        );
        clusters.delete(name).await?;
        reporter.say(&format!("The cluster {name} is deleted."));
        Ok(())
    }

    /// The cluster that a command names, else the only one, else the main one.
    fn chosen_cluster(&self, record: &Record, name: Option<Name>) -> Result<Name> {
        name.or_else(|| record.usual_cluster().cloned()).with_context(|| {
            let (cause, hint) = match record.clusters.is_empty() {
                true => ("there is no cluster", "cluster create"),
                false => ("there are several clusters; name one", "cluster list"),
            };
            Failure::new(
                ErrorCode::NoCluster,
                cause,
                format!("see `{}`", self.machine.command(hint)),
            )
        })
    }

    /// Saves a cluster's present state, in place of the one that a reset would return to.
    pub async fn save_cluster(&self, name: Option<Name>) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        let _lock = machine.lock(reporter).await?;
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let name = self.chosen_cluster(&record, name)?;
        let timer = driver::stall_timer(&record);
        let mut clusters = Clusters::new(machine, &mut record, &paths.helper, reporter);
        while_alive(machine, timer, clusters.save(&name)).await?;
        reporter.say(&format!("The cluster {name} is saved."));
        Ok(())
    }

    /// Puts a cluster and its volumes back to their saved state. Asks first, unless `force` is set.
    pub async fn reset_cluster(&self, name: Option<Name>, force: bool) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        // The question is asked without the lock, which would hold up other commands.
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let name = self.chosen_cluster(&record, name)?;
        Clusters::new(machine, &mut record, &paths.helper, reporter).saved_state(&name).await?;
        let question = format!(
            "Reset the cluster {name}? All changes to its objects and PersistentVolumes since it was saved \
             will be lost."
        );
        ensure!(
            force || reporter.confirm(&question)?,
            Failure::new(
                ErrorCode::NeedsConfirmation,
                "nothing was reset",
                "answer yes, or add --force"
            )
        );

        let _lock = machine.lock(reporter).await?;
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let cache = record.running_settings().cache(paths)?;
        let timer = driver::stall_timer(&record);
        let mut clusters = Clusters::new(machine, &mut record, &paths.helper, reporter);
        while_alive(machine, timer, clusters.reset(&name, &cache)).await?;
        reporter.say(&format!("The cluster {name} is reset."));
        Ok(())
    }

    /// Puts images on every node of a cluster: the one named, else the only one, else the main one.
    pub async fn load_into_cluster(&self, images: Vec<Loadable>, name: Option<Name>) -> Result<()> {
        let Self { machine, paths, reporter } = self;
        let _lock = machine.lock(reporter).await?;
        let (mut record, _awake) = crate::ops::running(machine).await?;
        let containers = EngineApi::of(machine, &record).containers().await?;
        let all: BTreeSet<Name> =
            containers.iter().filter_map(|node| node.label(CLUSTER_LABEL)?.parse().ok()).collect();
        let main =
            record.clusters.iter().find(|(_, cluster)| cluster.is_main).map(|(name, _)| name);
        let usual = all.first().filter(|_| all.len() == 1).or(main).cloned();
        ensure!(
            !all.is_empty(),
            Failure::new(
                ErrorCode::NoCluster,
                "there is no cluster",
                format!("add one with `{}`", machine.command("cluster create"))
            )
        );
        let names: Vec<&str> = all.iter().map(|name| name.0.as_str()).collect();
        let hint = format!("choose a cluster with --name; there are {}", names.join(", "));
        let Some(name) = name.or(usual) else { bail!(BadInput(hint)) };
        ensure!(
            all.contains(&name),
            Failure::new(ErrorCode::NoCluster, format!("there is no cluster {name}"), hint)
        );

        let timer = driver::stall_timer(&record);
        let clusters = Clusters::new(machine, &mut record, &paths.helper, reporter);
        for image in images {
            let path = config::anchored(image.to_string().as_ref(), &std::env::current_dir()?)?;
            let image = if path.is_file() { Loadable::Archive(path) } else { image };
            while_alive(machine, timer, clusters.load(&name, &image)).await?;
        }
        reporter.say(&format!("The nodes of the cluster {name} have the images."));
        Ok(())
    }

    /// The running machine's clusters.
    pub async fn clusters(&self) -> Result<Vec<ClusterSummary>> {
        let machine = &self.machine;
        let (record, _awake) = &crate::ops::running(machine).await?;
        let containers = EngineApi::of(machine, record).containers().await?;
        let mut rows: BTreeMap<&str, ClusterSummary> = BTreeMap::new();
        for (name, node) in containers
            .iter()
            .filter(|container| container.is_node())
            .filter_map(|node| Some((node.label(CLUSTER_LABEL)?, node)))
        {
            let context = record
                .clusters
                .keys()
                .find(|cluster| cluster.0 == name)
                .map(|cluster| machine.context_name(cluster));
            let row = rows.entry(name).or_insert_with(|| ClusterSummary {
                name: name.into(),
                image: node.image.clone(),
                context,
                ..ClusterSummary::default()
            });
            row.nodes += 1;
            row.running_nodes += usize::from(node.is_running);
        }
        for row in rows.values_mut() {
            row.health = match row.name.parse() {
                Ok(name) => cluster::health(machine, record, &name).await,
                Err(_) => "unknown, because Slipway does not support its name".into(),
            };
        }
        Ok(rows.into_values().collect())
    }
}

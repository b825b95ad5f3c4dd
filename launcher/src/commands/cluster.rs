//! `cluster`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::cli::{ClusterCommand, Format};
use crate::cluster::{self, CLUSTER_LABEL, Clusters, Plan};
use crate::config::values::Name;
use crate::config::{self, Loadable};
use crate::contexts::Switch;
use crate::engine::EngineApi;
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::ui::{self, Ui};

pub async fn run(machine: &Machine, paths: &Paths, command: ClusterCommand) -> Result<()> {
    let ui = Ui::new();
    match command {
        ClusterCommand::List(format) => {
            list(machine, &super::running(machine).await?, &format).await
        }
        ClusterCommand::Create { name, kubernetes, nodes } => {
            let _lock = machine.lock(&ui).await?;
            let mut record = super::running(machine).await?;
            let plan = Plan::new(name, &nodes.settings(kubernetes)?)?;
            let (name, cache) = (&plan.name, record.running_settings().cache(paths)?);
            let patience = record.patience();
            let is_half_made =
                record.clusters.get(name).is_some_and(|cluster| !cluster.is_complete);
            let mut clusters = Clusters::new(machine, &mut record, &ui);
            ensure!(
                is_half_made || clusters.nodes_of(name).await?.is_empty(),
                "there is a cluster {name} already; choose another name, or run `{}`",
                machine.command(&format!("cluster delete {name}"))
            );
            let creation = clusters.bring_up(std::slice::from_ref(&plan), &cache, Switch::Always);
            super::start::while_alive(machine, patience, creation).await?;
            ui.say(&format!(
                "The cluster is ready, and kubectl points to it as {}.",
                cluster::context_name(machine, name)
            ));
            Ok(())
        }
        ClusterCommand::Delete { name } => {
            let _lock = machine.lock(&ui).await?;
            let mut record = super::running(machine).await?;
            let is_remembered = record.clusters.contains_key(&name);
            // Or the next `up` would make it again.
            if record.clusters.get(&name).is_some_and(|cluster| cluster.is_main) {
                record.settings.kubernetes = None;
            }
            if let Some(declared) = &mut record.settings.clusters {
                declared.0.remove(&name);
            }
            let mut clusters = Clusters::new(machine, &mut record, &ui);
            ensure!(
                is_remembered || !clusters.nodes_of(&name).await?.is_empty(),
                "there is no cluster {name}; see `{}`",
                machine.command("cluster list")
            );
            clusters.delete(&name).await?;
            ui.say(&format!("The cluster {name} is deleted."));
            Ok(())
        }
        ClusterCommand::Load { images, name } => load(machine, images, name, &ui).await,
    }
}

async fn load(machine: &Machine, images: Vec<Loadable>, name: Option<Name>, ui: &Ui) -> Result<()> {
    let _lock = machine.lock(ui).await?;
    let mut record = super::running(machine).await?;
    let containers = EngineApi::of(machine, &record).containers().await?;
    let all: BTreeSet<Name> =
        containers.iter().filter_map(|node| node.label(CLUSTER_LABEL)?.parse().ok()).collect();
    let main = record.clusters.iter().find(|(_, cluster)| cluster.is_main).map(|(name, _)| name);
    let usual = all.first().filter(|_| all.len() == 1).or(main).cloned();
    ensure!(
        !all.is_empty(),
        "there is no cluster; add one with `{}`",
        machine.command("cluster create")
    );
    let name = name.or(usual).filter(|name| all.contains(name)).with_context(|| {
        let names: Vec<&str> = all.iter().map(|name| name.0.as_str()).collect();
        format!("choose a cluster with --name; there are {}", names.join(", "))
    })?;

    let patience = record.patience();
    let clusters = Clusters::new(machine, &mut record, ui);
    for item in images {
        let item = match config::anchored(item.to_string().as_ref(), &std::env::current_dir()?)? {
            path if path.is_file() => Loadable::Archive(path),
            _ => item,
        };
        super::start::while_alive(machine, patience, clusters.load(&name, &item)).await?;
    }
    ui.say(&format!("The nodes of the cluster {name} have the images."));
    Ok(())
}

#[derive(Default, Serialize)]
struct Row {
    name: String,
    nodes: usize,
    running_nodes: usize,
    /// `Ready`, or what it lacks.
    health: String,
    image: String,
    /// Not set for a cluster that the user's own kind has made.
    context: Option<String>,
}

async fn list(machine: &Machine, record: &Record, format: &Format) -> Result<()> {
    let containers = EngineApi::of(machine, record).containers().await?;
    let mut rows: BTreeMap<&str, Row> = BTreeMap::new();
    for (name, node) in containers
        .iter()
        .filter(|c| cluster::is_node(c))
        .filter_map(|c| Some((c.label(CLUSTER_LABEL)?, c)))
    {
        let context = record
            .clusters
            .keys()
            .find(|own| own.0 == name)
            .map(|own| cluster::context_name(machine, own));
        let row = rows.entry(name).or_insert_with(|| Row {
            name: name.into(),
            image: node.image.clone(),
            context,
            ..Row::default()
        });
        row.nodes += 1;
        row.running_nodes += usize::from(node.is_running);
    }
    for row in rows.values_mut() {
        row.health = match row.name.parse() {
            Ok(name) => cluster::health(machine, record, &name).await,
            Err(_) => "not asked, since Slipway cannot use its name".into(),
        };
    }
    if format.json {
        return ui::print_json(&rows.values().collect::<Vec<_>>());
    }
    let cells = |row: Row| {
        [
            row.name,
            format!("{}/{}", row.running_nodes, row.nodes),
            row.context.unwrap_or("-".into()),
            row.image,
            row.health,
        ]
    };
    ui::print_table(
        &[["NAME", "NODES", "CONTEXT", "IMAGE", "HEALTH"].map(String::from)]
            .into_iter()
            .chain(rows.into_values().map(cells))
            .collect::<Vec<_>>(),
    )
}

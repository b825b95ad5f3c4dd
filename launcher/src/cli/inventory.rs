//! Prints what is in a machine: its containers, volumes and disk usage, and a cluster's workloads.

use anyhow::Result;
use slipway::config::Size;
use slipway::{ClusterDetails, ContainerSummary, Slipway, Storage, text};

use super::output::{print, print_json, print_list, print_table};

fn size(bytes: u64) -> String {
    Size(bytes).roughly()
}

pub fn print_containers(all: &[ContainerSummary], as_json: bool) -> Result<()> {
    print_list(
        all,
        as_json,
        ["name", "project", "state", "cpu", "memory", "ports", "url"],
        |container| {
            let ports: Vec<String> = container
                .ports
                .iter()
                .map(|port| match port.container_port {
                    Some(inner) => format!("{}->{inner}/{}", port.port, port.protocol),
                    None => format!("{}/{}", port.port, port.protocol),
                })
                .collect();
            let health =
                container.health.as_ref().map(|health| format!(" ({health})")).unwrap_or_default();
            [
                container.name.clone(),
                container.project.clone().unwrap_or_default(),
                container.state.clone() + &health,
                container.cpu_percent.map(|percent| format!("{percent}%")).unwrap_or_default(),
                container.memory_bytes.map(size).unwrap_or_default(),
                ports.join(","),
                container.urls.last().cloned().unwrap_or_default(),
            ]
        },
    )
}

pub async fn print_volumes(slipway: &Slipway) -> Result<()> {
    let mut rows = vec![["VOLUME", "SIZE", "USED BY"].map(String::from)];
    for volume in slipway.volume_summaries().await? {
        let bytes = volume.bytes.map_or_else(|| "-".to_owned(), size);
        rows.push([volume.name, bytes, volume.used_by.join(",")]);
    }
    print_table(&rows)
}

pub fn print_storage(storage: &Storage, as_json: bool) -> Result<()> {
    if as_json {
        return print_json(storage);
    }
    print_list(&storage.groups, false, ["kind", "count", "size", "unused"], |group| {
        [
            group.kind.to_string(),
            group.items.len().to_string(),
            size(group.bytes),
            size(group.unused_bytes),
        ]
    })?;
    let notes = [
        storage.engine_error.as_ref().map(|cause| format!("The engine's part is missing: {cause}")),
        storage
            .disk_stored_bytes
            .map(|bytes| format!("The machine's disk takes {} of the host's.", size(bytes))),
        storage.host_free_bytes.map(|bytes| format!("The host has {} free.", size(bytes))),
    ];
    let of_groups = storage.groups.iter().map(|group| &group.note);
    of_groups.chain(&notes).flatten().try_for_each(|note| print(text::printable(note)))
}

pub fn print_cluster(cluster: &ClusterDetails, as_json: bool) -> Result<()> {
    if as_json {
        return print_json(cluster);
    }
    print_list(&cluster.nodes, false, ["node", "version", "state"], |node| {
        [node.name.clone(), node.version.clone(), node.trouble.clone().unwrap_or("Ready".into())]
    })?;
    print("")?;
    print_list(&cluster.pods, false, ["namespace", "pod", "restarts", "state"], |pod| {
        let state = pod.trouble.as_ref().unwrap_or(&pod.phase);
        [&pod.namespace, &pod.name, &pod.restarts.to_string(), state].map(String::from)
    })?;
    print("")?;
    print_list(
        &cluster.services,
        false,
        ["namespace", "service", "addresses", "url"],
        |service| {
            let url = service.url.clone().unwrap_or_default();
            [&service.namespace, &service.name, &service.addresses.join(","), &url]
                .map(String::from)
        },
    )?;
    if cluster.ingress_hosts.is_empty() {
        return Ok(());
    }
    print("")?;
    print_list(&cluster.ingress_hosts, false, ["ingress", "url"], |ingress| {
        [ingress.host.clone(), ingress.url.clone().unwrap_or_default()]
    })
}

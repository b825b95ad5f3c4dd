//! Prints what is in a machine: its containers, what takes its disk, and a cluster's workloads.

use anyhow::Result;
use slipway::config::Size;
use slipway::{ClusterDetails, ContainerSummary, Storage, text};

use super::output::{print, print_json, print_list};

fn size(bytes: u64) -> String {
    Size(bytes).roughly()
}

pub fn print_containers(all: &[ContainerSummary], as_json: bool) -> Result<()> {
    print_list(all, as_json, ["name", "project", "state", "cpu", "memory", "ports", "url"], |own| {
        let ports: Vec<String> =
            own.ports.iter().map(|own| format!("{}/{}", own.port, own.protocol)).collect();
        let health = own.health.as_ref().map(|own| format!(" ({own})")).unwrap_or_default();
        [
            own.name.clone(),
            own.project.clone().unwrap_or_default(),
            own.state.clone() + &health,
            own.cpu_percent.map(|own| format!("{own}%")).unwrap_or_default(),
            own.memory_bytes.map(size).unwrap_or_default(),
            ports.join(","),
            own.urls.last().cloned().unwrap_or_default(),
        ]
    })
}

pub fn print_storage(storage: &Storage, as_json: bool) -> Result<()> {
    if as_json {
        return print_json(storage);
    }
    print_list(&storage.groups, false, ["kind", "count", "size", "unused"], |own| {
        [own.kind.to_string(), own.items.len().to_string(), size(own.bytes), size(own.unused_bytes)]
    })?;
    let notes = [
        storage.engine_error.as_ref().map(|cause| format!("The engine's part is missing: {cause}")),
        storage
            .disk_stored_bytes
            .map(|own| format!("The machine's disk takes {} of the host's.", size(own))),
        storage.host_free_bytes.map(|own| format!("The host has {} free.", size(own))),
    ];
    let of_groups = storage.groups.iter().map(|group| &group.note);
    of_groups.chain(&notes).flatten().try_for_each(|note| print(text::printable(note)))
}

pub fn print_cluster(cluster: &ClusterDetails, as_json: bool) -> Result<()> {
    if as_json {
        return print_json(cluster);
    }
    print_list(&cluster.nodes, false, ["node", "version", "state"], |own| {
        [own.name.clone(), own.version.clone(), own.trouble.clone().unwrap_or("Ready".into())]
    })?;
    print("")?;
    print_list(&cluster.pods, false, ["namespace", "pod", "restarts", "state"], |own| {
        let state = own.trouble.as_ref().unwrap_or(&own.phase);
        [&own.namespace, &own.name, &own.restarts.to_string(), state].map(String::from)
    })?;
    print("")?;
    print_list(&cluster.services, false, ["namespace", "service", "addresses", "url"], |own| {
        let url = own.url.clone().unwrap_or_default();
        [&own.namespace, &own.name, &own.addresses.join(","), &url].map(String::from)
    })?;
    if cluster.ingress_hosts.is_empty() {
        return Ok(());
    }
    print("")?;
    print_list(&cluster.ingress_hosts, false, ["ingress", "url"], |own| {
        [own.host.clone(), own.url.clone().unwrap_or_default()]
    })
}

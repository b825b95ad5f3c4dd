//! The local registry and registry mirrors.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::json;
use slipway_guest::boot::ADDRESS_FOR_NODES;

use super::Forward;
use crate::config::MachineSpec;
use crate::model::ports::Protocol;
use crate::model::text::toml_string;

/// The local registry's name, which is the same on the host, in the engine and on the nodes.
pub fn name(port: u16) -> String {
    format!("localhost:{port}")
}

/// The registry server's configuration. It reads YAML, of which JSON is a subset.
pub fn server_configuration(port: u16) -> String {
    json!({
        "version": "0.1",
        "log": { "level": "warn", "accesslog": { "disabled": true } },
        "http": { "addr": format!(":{port}") },
        "storage": {
            "filesystem": { "rootdirectory": "/var/lib/docker-registry" },
            "delete": { "enabled": true },
        },
    })
    .to_string()
}

/// Each registry's name, and its `hosts.toml`.
pub fn containerd_hosts(spec: &MachineSpec) -> BTreeMap<String, String> {
    let mirror = |url: &str| {
        format!("[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n", toml_string(url))
    };
    let mirrors = spec.registry_mirrors.iter();
    let mut hosts: BTreeMap<String, String> = mirrors
        .map(|(name, urls)| (name.0.clone(), urls.0.iter().map(|url| mirror(&url.0)).collect()))
        .collect();
    if let Some(port) = spec.registry {
        hosts.insert(name(port), format!("[host.\"http://{ADDRESS_FOR_NODES}:{port}\"]\n"));
    }
    hosts
}

pub fn published(port: u16) -> Forward {
    let usual = Forward::as_in_the_guest((Ipv4Addr::LOCALHOST, port).into(), Protocol::Tcp);
    usual.for_slipway()
}

//! The local registry and registry mirrors.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use slipway_guest::protocol::Target;

use crate::config::MachineSpec;
use crate::engine::Published;
use crate::machine::{Machine, Record};
use crate::supervisor::Protocol;
use crate::supervisor::control;

/// macOS has a service of its own at the registry's usual 5000.
pub const DEFAULT_PORT: u16 = 5001;
/// Its unit gives the guest this address.
const ADDRESS_FOR_NODES: Ipv4Addr = Ipv4Addr::new(192, 168, 211, 3);

/// What the host, the engine and the nodes all call it.
pub fn name(port: u16) -> String {
    format!("localhost:{port}")
}

/// A string of TOML, whose escapes are those of JSON.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// YAML, as the server wants it.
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
    let mirror =
        |url: &str| format!("[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n", quoted(url));
    let mirrors = spec.registry_mirrors.iter();
    let mut hosts: BTreeMap<String, String> = mirrors
        .map(|(name, urls)| (name.0.clone(), urls.0.iter().map(|url| mirror(&url.0)).collect()))
        .collect();
    if let Some(port) = spec.registry {
        hosts.insert(name(port), format!("[host.\"http://{ADDRESS_FOR_NODES}:{port}\"]\n"));
    }
    hosts
}

pub fn published(port: u16) -> Published {
    let usual = Published::as_in_the_guest((Ipv4Addr::LOCALHOST, port).into(), Protocol::Tcp);
    Published { is_slipways: true, ..usual }
}

/// Returns when the host can use the registry, if the machine has one.
pub async fn wait(machine: &Machine, record: &Record) -> Result<()> {
    let Some(address) = record.spec.registry.map(|port| published(port).target) else {
        return Ok(());
    };
    let mut patience = record.patience();
    while machine.agent().connect(Target::Tcp(address)).await.is_err() {
        if patience.has_run_out(()) {
            let log = machine.command("ssh -- sudo journalctl -u slipway-registry");
            bail!("the registry {}; see `{log}`", patience.complaint());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    control::forwarded(machine, address, "the registry").await.map(drop)
}

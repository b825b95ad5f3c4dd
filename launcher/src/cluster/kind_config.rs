//! kind's own configuration. It goes to kind as it is, but for the API server's port.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::config::Size;
use crate::error::bad_input;
use crate::yaml;

/// What an idle machine and idle nodes need, with a little to spare.
const MACHINE_MIB: u64 = 400;
const CONTROL_PLANE_MIB: u64 = 700;
const WORKER_MIB: u64 = 250;

#[derive(Clone, Debug)]
pub struct KindConfig(Value);

impl KindConfig {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self(json!({ "kind": "Cluster", "apiVersion": "kind.x-k8s.io/v1alpha4" })));
        };
        let value: Value = yaml::read_file(path)?.unwrap_or_default();
        let is_list_of_maps =
            |list: &Value| list.as_array().is_some_and(|items| items.iter().all(Value::is_object));
        if value["kind"] != "Cluster" || !value["apiVersion"].is_string() {
            bad_input!(
                "{} is not a kind configuration, which has `kind: Cluster` and `apiVersion: \
                 kind.x-k8s.io/v1alpha4`",
                path.display()
            );
        }
        if !(value["networking"].is_null() || value["networking"].is_object()) {
            bad_input!("{}: `networking` must be a section of keys", path.display());
        }
        if !(value["nodes"].is_null() || is_list_of_maps(&value["nodes"])) {
            bad_input!(
                "{}: `nodes` must be a list of entries such as `- role: worker`",
                path.display()
            );
        }
        Ok(Self(value))
    }

    pub fn has_default_network(&self) -> bool {
        let disabled = &self.0["networking"]["disableDefaultCNI"];
        *disabled != true
            && !disabled
                .as_str()
                .is_some_and(|word| ["y", "yes", "on"].contains(&word.to_lowercase().as_str()))
    }

    /// Refuses a topology that would only run out of memory, slowly.
    pub fn check_memory(&self, machine_bytes: u64) -> Result<()> {
        let nodes = self.0["nodes"].as_array().map(Vec::as_slice).unwrap_or_default();
        let workers = nodes.iter().filter(|node| node["role"] == "worker").count() as u64;
        let control_planes = (nodes.len() as u64 - workers).max(1);
        let needed =
            (MACHINE_MIB + control_planes * CONTROL_PLANE_MIB + workers * WORKER_MIB) << 20;
        if needed > machine_bytes {
            bad_input!(
                "a cluster of {control_planes} control plane and {workers} worker nodes needs {}, \
                 and the machine has {}; raise it with `--memory {}`",
                Size(needed).roughly(),
                Size(machine_bytes),
                Size(needed.next_multiple_of(1 << 30))
            );
        }
        Ok(())
    }

    /// The text for kind. A port that it chose would be free in the guest, but perhaps not on the host.
    pub fn for_kind(&self) -> Result<String> {
        let mut config = self.0.clone();
        let networking = &mut config["networking"];
        let usual = if networking["ipFamily"] == "ipv6" {
            std::net::Ipv6Addr::LOCALHOST.into()
        } else {
            Ipv4Addr::LOCALHOST.into()
        };
        let address: IpAddr = networking["apiServerAddress"]
            .as_str()
            .and_then(|text| text.parse().ok())
            .unwrap_or(usual);
        match networking["apiServerPort"]
            .as_u64()
            .and_then(|port| u16::try_from(port).ok())
            .filter(|port| *port > 0)
        {
            Some(port) => drop(TcpListener::bind((address, port)).with_context(|| {
                format!(
                    "the host cannot listen at the API server's port {port}; stop what has it, or \
                     change `apiServerPort`"
                )
            })?),
            None => networking["apiServerPort"] = free_port(address)?.into(),
        }
        Ok(config.to_string())
    }
}

/// Below the range of outgoing connections, so that it is likely to be free after a restart too.
fn free_port(address: IpAddr) -> Result<u16> {
    let first = 20_000 + (getrandom::u32()? % 10_000) as u16;
    (first..first + 1000)
        .find(|port| TcpListener::bind((address, *port)).is_ok())
        .with_context(|| format!("the host has no free port at {address}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_port_is_added() {
        let given = json!({"kind": "Cluster", "nodes": [{"role": "control-plane"}], "future": {"key": "no"}});
        let mut sent: Value =
            serde_json::from_str(&KindConfig(given.clone()).for_kind().unwrap()).unwrap();
        let networking = sent.as_object_mut().unwrap().shift_remove("networking").unwrap();
        assert!((20_000..31_000).contains(&networking["apiServerPort"].as_u64().unwrap()));
        assert_eq!(sent, given);
    }

    #[test]
    fn a_taken_port_and_too_little_memory_are_named() {
        let taken = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port();
        let config = KindConfig(
            json!({"networking": {"apiServerPort": port}, "nodes": [{}, {}, {}, {"role": "worker"}]}),
        );
        assert!(config.for_kind().unwrap_err().to_string().contains(&format!("port {port}")));
        assert!(config.check_memory(2 << 30).unwrap_err().to_string().contains("--memory 3GiB"));
        assert!(config.check_memory(3 << 30).is_ok());
    }
}

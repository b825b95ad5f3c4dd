//! `ps`, and what can be done with one container. The engine's own client does the work.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use slipway_net::DOMAIN;

use crate::engine::{CLUSTER_LABEL, Container, EngineApi, registry};
use crate::model::error::bad_input;
use crate::model::json::text;
use crate::model::ports::Protocol;
use crate::ops::Slipway;
use crate::ops::diagnostics::status::{State, Status};
use crate::ops::lifecycle::start;
use crate::store::Record;
use crate::supervisor::control::{self, Request};
use crate::{discovery, driver};

/// A container may publish thousands, which `status` lists.
const MAX_PORTS: usize = 16;
/// `status` must also work while the engine hangs.
const OWNERS_TIMEOUT: Duration = Duration::from_secs(5);

/// A container of the engine. The JSON form is stable: it only ever gains keys.
#[derive(Serialize, JsonSchema)]
pub struct ContainerSummary {
    /// The container's ID.
    pub id: String,
    /// The container's name.
    pub name: String,
    /// The image, as it was named when the container was created.
    pub image: String,
    /// The state, such as `running` or `exited`.
    pub state: String,
    /// The engine's description of the state, such as `Exited (1) 2 minutes ago`.
    pub status: String,
    /// `starting`, `healthy` or `unhealthy`, if it has a health check.
    pub health: Option<String>,
    /// Its Compose project.
    pub project: Option<String>,
    /// The cluster that it is a node of.
    pub cluster: Option<String>,
    /// All of its labels.
    pub labels: BTreeMap<String, String>,
    /// The URLs of its host names, while it runs.
    pub urls: Vec<String>,
    /// Its first 16 published ports.
    pub ports: Vec<ContainerPort>,
    /// Its recent CPU usage, where 100 is one CPU.
    pub cpu_percent: Option<u64>,
    /// Its memory usage, as `docker stats` counts it.
    pub memory_bytes: Option<u64>,
}

/// A container's port on the host.
#[derive(Serialize, JsonSchema)]
pub struct ContainerPort {
    /// The port on the host.
    pub port: u16,
    /// The port in the container.
    pub container_port: Option<u16>,
    /// TCP or UDP.
    pub protocol: Protocol,
    /// The URL for a browser, in case the port serves HTTP.
    pub url: Option<String>,
    /// Why the port is not forwarded.
    pub error: Option<String>,
}

fn url_of(address: SocketAddr) -> String {
    match address.ip().is_unspecified() {
        true => format!("http://localhost:{}", address.port()),
        false => format!("http://{address}"),
    }
}

fn ports_of(container: &Container, api: &EngineApi, host: &control::Status) -> Vec<ContainerPort> {
    // A port that is published on all addresses is listed twice, for IPv4 and IPv6.
    let wanted = container.published(api.engine).take(2 * MAX_PORTS);
    let forwarded = wanted.filter_map(|port| {
        host.ports.iter().find(|status| {
            (status.guest_address, status.protocol) == (port.in_guest, port.protocol)
        })
    });
    let mut forwarded: Vec<_> = forwarded.collect();
    forwarded.sort_by_key(|status| {
        (status.address.port(), status.protocol, status.error.is_some(), status.address)
    });
    forwarded.dedup_by_key(|status| (status.address.port(), status.protocol));
    let port = |status: &crate::supervisor::PortStatus| ContainerPort {
        port: status.address.port(),
        container_port: container.port_behind(status.guest_address, status.protocol),
        protocol: status.protocol,
        url: (status.protocol == Protocol::Tcp && status.error.is_none())
            .then(|| url_of(status.address)),
        error: status.error.clone(),
    };
    forwarded.into_iter().take(MAX_PORTS).map(port).collect()
}

/// Returns the full ID of the container that has this name or ID.
pub(in crate::ops) async fn id_of(api: &EngineApi, name: &str) -> Result<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) || !name.bytes().all(is_plain)
    {
        bad_input!("{name:?} is not a container's name or ID");
    }
    Ok(text(&api.describe(name).await?["Id"]).into())
}

impl Slipway {
    /// Lists the containers by Compose project and name. Those without a project come first, and
    /// clusters' nodes come last.
    pub async fn containers(&self) -> Result<Vec<ContainerSummary>> {
        let machine = &self.machine;
        let (record, _awake) = crate::ops::running(machine).await?;
        let api = EngineApi::of(machine, &record);
        let ask = async {
            let host = control::ask(machine, Request::Status);
            tokio::try_join!(api.containers(), api.usage_of_containers(), host)
        };
        let (containers, usage, host) =
            start::while_alive(machine, driver::stall_timer(&record), ask).await?;
        let summary = |container: Container| {
            let names =
                discovery::names_of(&container).into_iter().filter(|_| container.is_running);
            let url = |name: String| host.names.as_ref()?.url_of(&format!("{name}.{DOMAIN}"));
            let usage = usage.get(&container.id);
            ContainerSummary {
                project: container.label("com.docker.compose.project").map(String::from),
                cluster: container.label(CLUSTER_LABEL).map(String::from),
                urls: names.filter_map(url).collect(),
                ports: ports_of(&container, &api, &host),
                cpu_percent: usage.and_then(|usage| usage.cpu_percent),
                memory_bytes: usage.map(|usage| usage.memory_bytes),
                id: container.id,
                name: container.name,
                image: container.image,
                state: container.state,
                status: container.status,
                health: container.health,
                labels: container.labels,
            }
        };
        let mut all: Vec<_> = containers.into_iter().map(summary).collect();
        all.sort_by_cached_key(|summary| {
            (summary.cluster.clone(), summary.project.clone(), summary.name.clone())
        });
        Ok(all)
    }

    /// Names the owner of each published port in `status`, by its address in the guest. The result
    /// is incomplete if the engine does not respond. This never wakes a sleeping machine.
    pub async fn port_owners(&self, status: &Status) -> BTreeMap<(SocketAddr, Protocol), String> {
        let mut owners = BTreeMap::new();
        if status.state != State::Running || status.ports.is_empty() {
            return owners;
        }
        let Ok(Some(record)) = Record::load(&self.machine) else { return owners };
        if let Some(port) = record.spec.registry.map(registry::published) {
            owners.insert((port.in_guest, port.protocol), "the local registry".to_owned());
        }
        let api = EngineApi::of(&self.machine, &record);
        let Ok(Ok(containers)) = tokio::time::timeout(OWNERS_TIMEOUT, api.containers()).await
        else {
            return owners;
        };
        for container in &containers {
            for port in container.published(api.engine) {
                let owner = match container.label(CLUSTER_LABEL) {
                    Some(cluster) if port.is_slipways => format!("API server of {cluster}"),
                    _ => container.name.clone(),
                };
                owners.insert((port.in_guest, port.protocol), owner);
            }
        }
        owners
    }

    async fn change_container(&self, name: &str, command: &[&str]) -> Result<()> {
        let machine = &self.machine;
        let (record, _awake) = crate::ops::running(machine).await?;
        let api = EngineApi::of(machine, &record);
        let change = async {
            let id = id_of(&api, name).await?;
            if command[0] == "rm" {
                api.agent.release_reserve().await?;
            }
            api.agent.run(api.engine.client_command(&[command, &["--", &id]].concat())).await?;
            control::ask(machine, Request::RefreshPorts).await.map(drop)
        };
        start::while_alive(machine, driver::stall_timer(&record), change).await
    }

    /// Starts the container that has this name or ID.
    pub async fn start_container(&self, name: &str) -> Result<()> {
        self.change_container(name, &["start"]).await
    }

    /// Stops the container that has this name or ID.
    pub async fn stop_container(&self, name: &str) -> Result<()> {
        self.change_container(name, &["stop"]).await
    }

    /// Removes a container, even if it is running. Its volumes are kept.
    pub async fn remove_container(&self, name: &str) -> Result<()> {
        self.change_container(name, &["rm", "--force"]).await
    }
}

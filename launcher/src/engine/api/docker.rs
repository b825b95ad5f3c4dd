//! The few calls of Docker's API that Slipway makes itself. Podman answers them too.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_guest::engine_proxy::port_ranges::PortRange;
use slipway_guest::protocol::Target;
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::{Container, EngineApi, published_address};
use crate::agent::Input;
use crate::engine::http::{self, Response};
use crate::model::json::elements;
use crate::model::ports::{MAX_PORTS, Protocol};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    id: String,
    names: Vec<String>,
    image: String,
    state: String,
    #[serde(default)]
    status: String,
    labels: Option<BTreeMap<String, String>>,
    ports: Option<Vec<Port>>,
    #[serde(default)]
    network_settings: Value,
    #[serde(default)]
    host_config: Value,
    #[serde(default)]
    mounts: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Port {
    #[serde(rename = "IP")]
    ip: Option<String>,
    private_port: u16,
    public_port: Option<u16>,
    #[serde(rename = "Type")]
    protocol: String,
}

impl From<Summary> for Container {
    fn from(summary: Summary) -> Self {
        let port = |port: Port| {
            let address = published_address(port.ip.as_deref(), port.public_port?);
            Some((address, port.private_port, port.protocol.parse().ok()?))
        };
        let mut networks = summary.network_settings["Networks"].as_object().into_iter().flatten();
        let routed = networks.clone().filter(|(_, network)| network["Gateway"] != "");
        Self {
            id: summary.id,
            mount_sources: elements(&summary.mounts)
                .iter()
                .filter_map(|mount| mount["Source"].as_str().map(Into::into))
                .collect(),
            volumes: elements(&summary.mounts)
                .iter()
                .filter(|mount| mount["Type"] == "volume")
                .filter_map(|mount| mount["Name"].as_str().map(Into::into))
                .collect(),
            addresses: super::addresses_in(&summary.network_settings),
            port_ranges: PortRange::all_in(&summary.host_config),
            ipv4: routed
                .filter_map(|(_, network)| network["IPAddress"].as_str()?.parse().ok())
                .collect(),
            name: summary.names.first().map_or("", |name| name.trim_start_matches('/')).into(),
            image: summary.image,
            is_running: summary.state == "running",
            state: summary.state,
            health: ["unhealthy", "healthy", "starting"]
                .into_iter()
                .find(|health| summary.status.ends_with(&format!("{health})")))
                .map(String::from),
            status: summary.status,
            labels: summary.labels.unwrap_or_default(),
            ports: summary.ports.into_iter().flatten().filter_map(port).collect(),
            ipv6: networks
                .find_map(|(_, network)| network["GlobalIPv6Address"].as_str()?.parse().ok()),
        }
    }
}

async fn connect(api: &EngineApi) -> Result<UnixStream> {
    api.agent.connect(Target::Unix(api.engine.service().socket)).await
}

pub(super) async fn send(api: &EngineApi, request: &str) -> Result<Response> {
    http::send(connect(api).await?, request, b"").await
}

pub async fn containers(api: &EngineApi) -> Result<Vec<Container>> {
    let text =
        send(api, "GET /containers/json?all=1").await?.successful("list its containers").await?;
    let list: Vec<Summary> =
        serde_json::from_str(&text).context("the engine's list of containers is malformed")?;
    let mut containers: Vec<Container> = list.into_iter().map(Container::from).collect();
    let has_ports = containers.iter().any(|container| !container.ports.is_empty());
    if has_ports && api.engine.features().shortens_ranges {
        let list = api.get("/v4.0.0/libpod/containers/json", "list its containers").await?;
        add_rest_of_ranges(&mut containers, &list);
    }
    Ok(containers)
}

/// `list` is from Podman's own API, which has the length of each range.
fn add_rest_of_ranges(containers: &mut [Container], list: &Value) {
    let rest_of = |mapping: &Value| {
        let number = |key: &str| u16::try_from(mapping[key].as_u64()?).ok();
        let protocol: Protocol = mapping["protocol"].as_str()?.parse().ok()?;
        let ip = published_address(mapping["host_ip"].as_str(), 0).ip();
        let pairs = (number("host_port")?..=u16::MAX).zip(number("container_port")?..=u16::MAX);
        let rest = pairs.take(number("range")?.into()).skip(1);
        Some(rest.map(move |(host_port, port)| (SocketAddr::new(ip, host_port), port, protocol)))
    };
    let mut room = MAX_PORTS;
    for listed in elements(list) {
        let Some(container) = containers.iter_mut().find(|container| listed["Id"] == container.id)
        else {
            continue;
        };
        let rest: Vec<_> =
            elements(&listed["Ports"]).iter().filter_map(rest_of).flatten().take(room).collect();
        room -= rest.len();
        container.ports.extend(rest);
    }
}

pub async fn follow(api: &EngineApi, events: &[&str], changed: &Notify) -> Result<()> {
    let filter = http::escaped(&json!({ "type": ["container"], "event": events }).to_string());
    let mut events = send(api, &format!("GET /events?filters={filter}")).await?;
    loop {
        changed.notify_one();
        if events.next().await?.is_none() {
            return Ok(());
        }
    }
}

pub async fn has_image(api: &EngineApi, name: &str) -> Result<bool> {
    Ok(send(api, &format!("GET /images/{name}/json")).await?.status.is_success())
}

pub async fn load_image(api: &EngineApi, mut archive: Input<'_>) -> Result<()> {
    let length = Some(archive.bytes);
    let next = async || Ok(archive.next().await?.map(Into::into));
    let response =
        http::upload(connect(api).await?, "POST /images/load?quiet=1", length, next).await?;
    response.successful("load the image").await.map(drop)
}

impl EngineApi {
    /// Sends a GET request whose response is streamed.
    pub async fn stream(&self, path: &str) -> Result<Response> {
        send(self, &format!("GET {path}")).await
    }

    /// `what` completes "the engine could not".
    pub async fn get(&self, path: &str, what: &str) -> Result<Value> {
        let response = self.stream(path).await?;
        Ok(serde_json::from_str(&response.successful(what).await?)?)
    }

    /// Inspects a container. `name` must be URL-safe.
    pub async fn inspect(&self, name: &str) -> Result<Value> {
        let response = self.stream(&format!("/containers/{name}/json")).await?;
        ensure!(response.status != StatusCode::NOT_FOUND, self.no_container(name));
        Ok(serde_json::from_str(&response.successful("find the container").await?)?)
    }

    pub async fn inspect_image(&self, name: &str) -> Result<Value> {
        self.get(&http::image_path(name), "find the image").await
    }

    /// Removes a stopped container and its anonymous volumes. `name` must be URL-safe.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let response = send(self, &format!("DELETE /containers/{name}?v=1")).await?;
        response.successful("remove the container").await.map(drop)
    }
}

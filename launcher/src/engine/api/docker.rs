//! The few calls of Docker's API that Slipway makes itself. Podman answers them too.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use slipway_guest::protocol::Target;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::{Container, EngineApi, published_address};
use crate::agent::Input;
use crate::engine::http::{self, response, successful};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    names: Vec<String>,
    image: String,
    state: String,
    labels: Option<BTreeMap<String, String>>,
    ports: Option<Vec<Port>>,
    #[serde(default)]
    network_settings: Value,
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
        Self {
            name: summary.names.first().map_or("", |name| name.trim_start_matches('/')).into(),
            image: summary.image,
            is_running: summary.state == "running",
            labels: summary.labels.unwrap_or_default(),
            ports: summary.ports.into_iter().flatten().filter_map(port).collect(),
            ipv6: networks
                .find_map(|(_, network)| network["GlobalIPv6Address"].as_str()?.parse().ok()),
        }
    }
}

async fn send(api: &EngineApi, request: &str, body_length: u64) -> Result<UnixStream> {
    let mut stream = api.agent.connect(Target::Unix(api.engine.service().socket)).await?;
    http::begin(&mut stream, request, body_length).await?;
    Ok(stream)
}

pub async fn containers(api: &EngineApi) -> Result<Vec<Container>> {
    let stream = send(api, "GET /containers/json?all=1", 0).await?;
    let text = successful("list its containers", stream).await?;
    let list: Vec<Summary> =
        serde_json::from_str(&text).context("the engine's list of containers is malformed")?;
    Ok(list.into_iter().map(Container::from).collect())
}

pub async fn follow(api: &EngineApi, changed: &Notify) -> Result<()> {
    // {"type":["container"],"event":["start","die"]}
    let filter = "%7B%22type%22:%5B%22container%22%5D,%22event%22:%5B%22start%22,%22die%22%5D%7D";
    let mut events =
        response(send(api, &format!("GET /events?filters={filter}"), 0).await?).await?.1;
    loop {
        changed.notify_one();
        if events.read(&mut [0; 8192]).await? == 0 {
            return Ok(());
        }
    }
}

pub async fn has_image(api: &EngineApi, name: &str) -> Result<bool> {
    Ok(response(send(api, &format!("GET /images/{name}/json"), 0).await?).await?.0 == 200)
}

pub async fn load_image(api: &EngineApi, archive: Input<'_>) -> Result<()> {
    let mut stream = send(api, "POST /images/load?quiet=1", archive.bytes).await?;
    archive.send(&mut stream).await?;
    successful("load the image", stream).await.map(drop)
}

impl EngineApi {
    /// `what` completes "the engine could not".
    pub async fn get(&self, path: &str, what: &str) -> Result<Value> {
        let stream = send(self, &format!("GET {path}"), 0).await?;
        Ok(serde_json::from_str(&successful(what, stream).await?)?)
    }

    /// All that the engine knows of a container. `name` must be fit for a URL.
    pub async fn inspect(&self, name: &str) -> Result<Value> {
        self.get(&format!("/containers/{name}/json"), "find the container").await
    }

    pub async fn inspect_image(&self, name: &str) -> Result<Value> {
        self.get(&http::image_path(name), "find the image").await
    }

    /// With its anonymous volumes, and only if it is not running. `name` must be fit for a URL.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let stream = send(self, &format!("DELETE /containers/{name}?v=1"), 0).await?;
        successful("remove the container", stream).await.map(drop)
    }
}

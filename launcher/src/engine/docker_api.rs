//! The few calls of Docker's API that Slipway makes itself. Podman answers them too.
//!
//! They use HTTP/1.0, in which a body is plain bytes up to the end of the stream.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use slipway_guest::protocol::Target;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::api::{self, Container, EngineApi};
use crate::agent::Input;

const MAX_RESPONSE_BYTES: u64 = 32 << 20;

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
            let address = api::published_address(port.ip.as_deref(), port.public_port?);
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

type Body = BufReader<Take<UnixStream>>;

/// Returns the status, and the stream at the start of the body.
async fn response(stream: UnixStream) -> Result<(u16, Body)> {
    let (mut body, mut line) = (BufReader::new(stream.take(MAX_RESPONSE_BYTES)), String::new());
    body.read_line(&mut line).await?;
    let status = line.split(' ').nth(1).and_then(|code| code.parse().ok());
    let status = status.context("the engine did not answer; see `slipway logs --engine`")?;
    while !line.trim_end().is_empty() {
        line.clear();
        body.read_line(&mut line).await?;
    }
    Ok((status, body))
}

async fn successful(what: &str, stream: UnixStream) -> Result<String> {
    let ((status, mut body), mut text) = (response(stream).await?, String::new());
    body.read_to_string(&mut text).await?;
    ensure!(status < 400, "the engine could not {what}: {}", text.trim());
    Ok(text)
}

async fn send(api: &EngineApi, request: &str, body_length: u64) -> Result<UnixStream> {
    let mut stream = api.agent.connect(Target::Unix(api.engine.service().socket)).await?;
    let head =
        format!("{request} HTTP/1.0\r\nHost: engine\r\nContent-Length: {body_length}\r\n\r\n");
    stream.write_all(head.as_bytes()).await?;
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
    let answer = successful("load the image", stream).await?;
    let error =
        |line: &str| Some(serde_json::from_str::<Value>(line).ok()?["error"].as_str()?.to_owned());
    match answer.lines().find_map(error) {
        Some(cause) => bail!("the engine could not load the image: {cause}"),
        None => Ok(()),
    }
}

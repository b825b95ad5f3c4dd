//! The few calls of Docker's API that Slipway makes itself.
//!
//! They use HTTP/1.0, in which a body is plain bytes up to the end of the stream.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use slipway_guest::protocol::Target;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;

use crate::agent::Agent;
use crate::engine::Engine;

const MAX_RESPONSE_BYTES: u64 = 32 << 20;

#[derive(Clone)]
pub struct EngineApi {
    pub agent: Agent,
    pub engine: Engine,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    pub names: Vec<String>,
    pub image: String,
    pub state: String,
    pub labels: Option<BTreeMap<String, String>>,
    pub ports: Option<Vec<Port>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Port {
    #[serde(rename = "IP")]
    ip: Option<String>,
    pub public_port: Option<u16>,
    #[serde(rename = "Type")]
    pub protocol: String,
}

impl Container {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", |name| name.trim_start_matches('/'))
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }
}

impl Port {
    pub fn ip(&self) -> IpAddr {
        self.ip.as_ref().and_then(|ip| ip.parse().ok()).unwrap_or(IpAddr::from([0; 4]))
    }
}

pub type Body = BufReader<Take<UnixStream>>;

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

impl EngineApi {
    async fn send(&self, request: &str, body_length: u64) -> Result<UnixStream> {
        let mut stream = self.agent.connect(Target::Unix(self.engine.service().socket)).await?;
        let head =
            format!("{request} HTTP/1.0\r\nHost: engine\r\nContent-Length: {body_length}\r\n\r\n");
        stream.write_all(head.as_bytes()).await?;
        Ok(stream)
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        let text =
            successful("list its containers", self.send("GET /containers/json?all=1", 0).await?)
                .await?;
        serde_json::from_str(&text).context("the engine's list of containers is malformed")
    }

    /// A stream that has new bytes whenever a container has started or stopped.
    pub async fn container_events(&self) -> Result<Body> {
        // {"type":["container"],"event":["start","die"]}
        let filter =
            "%7B%22type%22:%5B%22container%22%5D,%22event%22:%5B%22start%22,%22die%22%5D%7D";
        Ok(response(self.send(&format!("GET /events?filters={filter}"), 0).await?).await?.1)
    }

    /// `name` must be fit for a URL, as every valid image name is.
    pub async fn has_image(&self, name: &str) -> Result<bool> {
        Ok(response(self.send(&format!("GET /images/{name}/json"), 0).await?).await?.0 == 200)
    }

    /// Loads an archive, telling `report` how many bytes of how many have gone.
    pub async fn load_image(&self, archive: &Path, report: impl Fn(u64, u64)) -> Result<()> {
        let mut file = tokio::fs::File::open(archive)
            .await
            .with_context(|| format!("cannot read {}", archive.display()))?;
        let (size, mut sent, mut buffer) = (file.metadata().await?.len(), 0, vec![0; 1 << 20]);
        let mut stream = self.send("POST /images/load?quiet=1", size).await?;
        // If the engine stops reading, its answer says why.
        while let count @ 1.. = file.read(&mut buffer).await?
            && stream.write_all(&buffer[..count]).await.is_ok()
        {
            sent += count as u64;
            report(sent, size);
        }
        let answer = successful("load the image", stream).await?;
        let error = |line: &str| {
            Some(
                serde_json::from_str::<serde_json::Value>(line).ok()?["error"].as_str()?.to_owned(),
            )
        };
        match answer.lines().find_map(error) {
            Some(cause) => bail!("the engine could not load the image: {cause}"),
            None => Ok(()),
        }
    }
}

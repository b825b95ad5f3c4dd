//! Hooks that run before a request goes to the engine.

use std::io;

use serde_json::Value;
use slipway_guest::engine_proxy::{Body, Peer, RequestHead};
use tokio::io::AsyncWriteExt;

use super::{DockerProxy, Refusal, member, networks, published, ranges, save};
use crate::supervisor::web_ports;

/// The size limit for the JSON description of a container, a volume or a network.
pub(super) const MAX_DESCRIPTION_BYTES: u64 = 16 << 20;

pub enum Verdict {
    /// `rewritten` is sent in place of the request, which has then been read whole.
    Pass {
        rewritten: Option<Vec<u8>>,
        sequel: Sequel,
    },
    Refuse {
        refusal: Refusal,
        is_read: bool,
    },
}

/// What must be done before the client gets the answer.
#[derive(Default)]
pub struct Sequel {
    pub refreshes_ports: bool,
    /// The container that joins a network.
    pub connected: Option<String>,
}

/// Docker on ext4 refuses a size too.
fn check_storage_options(description: &mut Value) -> Result<(), String> {
    let options = member(description, "HostConfig").and_then(|host| member(host, "StorageOpt"));
    match options.and_then(|options| member(options, "size")) {
        None => Ok(()),
        Some(_) => Err("--storage-opt size needs XFS quotas, and the machine's disk is ext4; \
                        remove the option"
            .into()),
    }
}

impl DockerProxy {
    pub(super) async fn before(
        &self,
        request: &RequestHead,
        client: &mut Peer,
    ) -> io::Result<Verdict> {
        let path = request.path();
        if request.method == "DELETE" || path.last() == Some(&"prune") {
            // A removal needs a little room on the disk. An agent from an older snapshot has no
            // reserve.
            let _ = self.api.agent.release_reserve().await;
        }
        let mut sequel = Sequel::default();
        let mut rewritten = None;
        match (request.method.as_str(), &path[..]) {
            _ if request.body == Body::Rest => {}
            (
                "POST",
                ["containers" | "volumes" | "networks", "create"] | ["networks", _, "connect"],
            ) => {
                return self.before_description(request, client).await;
            }
            ("POST", ["containers", name, "start" | "restart"]) => {
                match self.check_ports(name).await {
                    Ok(has_ports) => sequel.refreshes_ports = has_ports,
                    Err(cause) => {
                        request.body.pass(&mut client.reader, &mut tokio::io::sink()).await?;
                        return Ok(Verdict::Refuse { refusal: cause.into(), is_read: true });
                    }
                }
            }
            // As on Linux, the ports are free again when the client returns.
            ("POST", ["containers", _, "stop" | "kill"] | ["networks", _, "disconnect"])
            | ("DELETE", ["containers", _]) => {
                sequel.refreshes_ports = self.ports.has_published();
            }
            ("GET", ["images", "get"])
                if self.api.engine.features().saves_every_platform
                    && request.body == Body::Bytes(0) =>
            {
                let target = save::narrowed(&self.api, &request.target).await;
                rewritten = target.map(|target| request.with_target(&target));
            }
            _ => {}
        }
        Ok(Verdict::Pass { rewritten, sequel })
    }

    /// Handles a request whose JSON body the proxy reads and may rewrite.
    async fn before_description(
        &self,
        request: &RequestHead,
        client: &mut Peer,
    ) -> io::Result<Verdict> {
        if request.awaits_continue {
            client.writer.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
        }
        let Some(mut body) = request.body.read(&mut client.reader, MAX_DESCRIPTION_BYTES).await?
        else {
            let cause = format!(
                "the description is over {} MiB; pass such data in a file",
                MAX_DESCRIPTION_BYTES >> 20
            );
            return Ok(Verdict::Refuse { refusal: cause.into(), is_read: false });
        };
        let mut sequel = Sequel::default();
        if let Ok(given) = serde_json::from_slice::<Value>(&body) {
            let mut description = given.clone();
            if let Err(refusal) =
                self.settle_description(request, &mut description, &mut sequel).await
            {
                return Ok(Verdict::Refuse { refusal, is_read: true });
            }
            if description != given {
                body = description.to_string().into();
            }
        }
        Ok(Verdict::Pass { rewritten: Some(request.with_body(&body)), sequel })
    }

    async fn settle_description(
        &self,
        request: &RequestHead,
        description: &mut Value,
        sequel: &mut Sequel,
    ) -> Result<(), Refusal> {
        match request.path()[..] {
            ["containers", _] => {
                if self.api.engine.features().ignores_storage_size {
                    check_storage_options(description)?;
                }
                self.settle_binds(description).await?;
                let keeps_annotations =
                    request.version.is_none_or(|minor| minor >= ranges::FIRST_API_WITH_ANNOTATIONS);
                sequel.refreshes_ports =
                    self.takes_ranges && keeps_annotations && self.take_ranges(description).await;
                published::settle_addresses(description);
                if self.api.engine.features().picks_ports_at_creation {
                    self.pick_ports(description).await;
                }
            }
            ["volumes", _] => self.settle_volume(description).await?,
            ["networks", "create"] => {
                networks::check_subnets(description)?;
                // The new bridge needs a rule for the ranges before its first container starts.
                sequel.refreshes_ports = self.ports.has_routed_ranges();
            }
            _ => {
                // Ranges are forwarded to the container's own address, which this may change.
                sequel.refreshes_ports = true;
                sequel.connected = member(description, "Container")
                    .and_then(|name| name.as_str())
                    .map(String::from);
            }
        }
        Ok(())
    }

    async fn pick_ports(&self, description: &mut Value) {
        if description["HostConfig"]["PublishAllPorts"] == true
            && let Some(name) = description["Image"].as_str()
            && let Ok(image) = self.api.inspect_image(name).await
        {
            published::name_all_ports(description, &image);
        }
        published::pick_ports(description);
    }

    /// Returns whether the container has ports, or why the host cannot have one of them.
    async fn check_ports(&self, name: &str) -> Result<bool, String> {
        let container = self.api.inspect(name).await.unwrap_or_default();
        let wanted = published::fixed_ports(&container);
        web_ports::vacate(wanted.iter().map(|(address, _)| address.port()).collect()).await;
        let mut obstacle = self.range_conflict(&container, &wanted).await;
        if obstacle.is_none() && container["State"]["Running"] != true {
            obstacle = self.listener_in_ranges(&container).await;
        }
        if !self.ports.is_inherited(container["Id"].as_str().unwrap_or_default()) {
            obstacle = obstacle.or_else(|| self.ports.blocker(&wanted));
        }
        let Some(cause) = obstacle else { return Ok(published::has_ports(&container)) };
        // The engine also removes the container when a start fails, and `docker run --rm` waits for
        // that.
        if container["HostConfig"]["AutoRemove"] == true {
            let _ = self.api.remove(name).await;
        }
        Err(cause)
    }
}

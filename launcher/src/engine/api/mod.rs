//! What Slipway itself asks of a running engine, whichever it is.

mod docker;
mod images;
mod nerdctl;
mod pause;
mod storage;
mod usage;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use slipway_guest::boot::LISTEN_LABEL;
use slipway_guest::engine_proxy::port_ranges::PortRange;
use slipway_images::Progress;
use tokio::sync::Notify;

pub use self::storage::StoredItem;
use super::Engine;
use crate::agent::{Agent, Input};
use crate::engine;
use crate::model::error::{ErrorCode, Failure};
use crate::model::ports::Protocol;
use crate::store::{Machine, Record};

pub const CLUSTER_LABEL: &str = "io.x-k8s.kind.cluster";
/// The events of containers that can be [followed](EngineApi::follow).
pub const STARTS_AND_STOPS: &[&str] = &["start", "die"];
/// Every change to a container. Podman reports a removal as `remove`, and Docker as `destroy`.
pub const ALL_CHANGES: &[&str] =
    &["create", "start", "die", "pause", "unpause", "rename", "health_status", "destroy", "remove"];

#[derive(Clone)]
pub struct EngineApi {
    pub agent: Agent,
    pub engine: &'static dyn Engine,
    /// Whether its pulls may use the user's registry logins. A sandbox's memory would keep them.
    pub gets_logins: bool,
}

#[derive(Debug, Default)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image: String,
    pub is_running: bool,
    /// The engine's name for the state, such as `exited`.
    pub state: String,
    /// The engine's description of the state, such as `Up 2 minutes`.
    pub status: String,
    pub health: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The published address, the container's own port, and the protocol.
    pub(super) ports: Vec<(SocketAddr, u16, Protocol)>,
    pub port_ranges: Vec<PortRange>,
    /// The container's address on each network that has a gateway.
    pub(super) ipv4: Vec<Ipv4Addr>,
    pub(super) ipv6: Option<Ipv6Addr>,
    /// The container's addresses on all its networks.
    pub addresses: Vec<IpAddr>,
    /// The guest's path of each of its mounts. Only Docker's API tells them.
    pub mount_sources: Vec<PathBuf>,
    /// The names of the volumes that it mounts. Only Docker's API tells them.
    pub volumes: Vec<String>,
}

/// The host address for a port that is published at `in_guest`, according to the container's
/// labels.
pub fn host_address<'a>(
    in_guest: SocketAddr,
    label: impl Fn(&str) -> Option<&'a str>,
) -> SocketAddr {
    let whole = label(&format!("{LISTEN_LABEL}{in_guest}")).and_then(|text| text.parse().ok());
    let ip = label(&format!("{LISTEN_LABEL}{}", in_guest.ip())).and_then(|text| text.parse().ok());
    whole.unwrap_or(SocketAddr::new(ip.unwrap_or(in_guest.ip()), in_guest.port()))
}

impl Container {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// The container's role in a kind cluster.
    pub fn role(&self) -> Option<&str> {
        self.label("io.x-k8s.kind.role")
    }

    /// False for the load balancer, which also has its cluster's label.
    pub fn is_node(&self) -> bool {
        matches!(self.role(), Some("control-plane" | "worker"))
    }
}

/// The addresses in the `NetworkSettings` of any engine.
fn addresses_in(settings: &Value) -> Vec<IpAddr> {
    let networks = settings["Networks"].as_object().into_iter().flat_map(|all| all.values());
    let texts = networks.flat_map(|network| [&network["IPAddress"], &network["GlobalIPv6Address"]]);
    texts.filter_map(|text| text.as_str()?.parse().ok()).collect()
}

/// Engines omit the address of a port that is published on all addresses.
pub fn published_address(ip: Option<&str>, port: u16) -> SocketAddr {
    SocketAddr::new(ip.and_then(|ip| ip.parse().ok()).unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port)
}

/// `None` if the container does not run.
pub fn first_process(inspection: &Value) -> Option<u32> {
    let state = &inspection["State"];
    if state["Running"] != true && state["Paused"] != true {
        return None;
    }
    state["Pid"].as_u64().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0)
}

impl EngineApi {
    pub fn of(machine: &Machine, record: &Record) -> Self {
        Self {
            agent: Agent::of(machine),
            engine: engine::of(record.spec.engine),
            gets_logins: machine.policy.gets_registry_logins,
        }
    }

    /// Allows registry logins. Use it only for a sandbox that runs the user's own settings and is
    /// never stored.
    pub fn with_logins(self) -> Self {
        Self { gets_logins: true, ..self }
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        match self.engine.features().has_docker_api {
            true => docker::containers(self).await,
            false => nerdctl::containers(self).await,
        }
    }

    /// All that the engine knows of the container that has this name or ID.
    pub async fn describe(&self, name: &str) -> Result<Value> {
        if self.engine.features().has_docker_api {
            return self.inspect(&super::http::escaped(name)).await;
        }
        let inspect = self.engine.client_command(&["container", "inspect", "--", name]);
        let list: Vec<Value> = serde_json::from_str(&self.agent.run(inspect).await?)?;
        list.into_iter().next().with_context(|| self.no_container(name))
    }

    fn no_container(&self, name: &str) -> Failure {
        let hint = format!("see `{} ps --all`", self.engine.client());
        Failure::new(ErrorCode::NoContainer, format!("there is no container {name}"), hint)
    }

    /// The process ID, in the guest, of a container's first process.
    pub async fn process_of(&self, name: &str) -> Result<u32> {
        first_process(&self.describe(name).await?).with_context(|| format!("{name} has stopped"))
    }

    /// Whether a container runs that is not one of `ignored`.
    pub async fn runs_any(&self, ignored: impl Fn(&Container) -> bool) -> Result<bool> {
        const TASKS: &str = r#"for namespace in $(ctr namespaces list -q); do ctr -n "$namespace" tasks list -q; done"#;
        // A container that waits for its restart needs the guest's clock to run.
        let is_at_work =
            |container: &Container| container.is_running || container.state == "restarting";
        let running = self.containers().await?.into_iter().filter(is_at_work);
        let (ignored, others): (Vec<_>, Vec<_>) = running.partition(ignored);
        // nerdctl sees only one of containerd's namespaces.
        Ok(!others.is_empty()
            || !self.engine.features().has_docker_api
                && self.agent.run(self.engine.script(TASKS, &[])).await?.lines().count()
                    > ignored.len())
    }

    /// Notifies `changed` at once, and at each of `events`, until the engine stops.
    pub async fn follow(&self, events: &[&str], changed: &Notify) -> Result<()> {
        match self.engine.features().has_docker_api {
            true => docker::follow(self, events, changed).await,
            false => nerdctl::follow(self, changed).await,
        }
    }

    /// `name` must be URL-safe, as every valid image name is.
    pub async fn has_image(&self, name: &str) -> Result<bool> {
        if self.engine.features().has_docker_api {
            return docker::has_image(self, name).await;
        }
        let inspect = self.engine.client_command(&["image", "inspect", name]);
        self.agent.succeeds(inspect).await
    }

    pub async fn load_image(&self, archive: &Path, progress: &dyn Progress) -> Result<()> {
        let input = Input::file(archive, progress).await?;
        match self.engine.features().has_docker_api {
            true => docker::load_image(self, input).await,
            false => self.agent.feed(self.engine.client_command(&["load"]), input).await.map(drop),
        }
        .with_context(|| format!("cannot load {}", archive.display()))
    }

    /// `None` if the engine has no such image.
    pub async fn image_id(&self, name: &str) -> Result<Option<String>> {
        if self.engine.features().has_docker_api {
            let image = self.inspect_image(name).await.unwrap_or_default();
            return Ok(image["Id"].as_str().map(String::from));
        }
        let inspect = self.engine.client_command(&["image", "inspect", "--format={{.Id}}", name]);
        let output = self.agent.exec(inspect, |_| {}).await?;
        Ok((output.code == 0).then_some(output.stdout))
    }

    /// Stops containers at once, in such a way that their restart policy does not start them again.
    pub async fn kill_until_started(&self, containers: &[Container]) -> Result<()> {
        if !self.engine.features().has_docker_api {
            // containerd restarts a container that `nerdctl stop` has killed, until the next start.
            for Container { id, .. } in containers {
                let label =
                    ["ctr", "containers", "label", id, "containerd.io/restart.status=stopped"];
                self.agent.run(self.engine.command(&label)).await?;
            }
        }
        let mut stop = vec!["stop", "-t", "0"];
        stop.extend(containers.iter().map(|container| container.name.as_str()));
        self.agent.run(self.engine.client_command(&stop)).await.map(drop)
    }

    /// Stops the containers that can write the host's files, before a forced stop of the guest.
    pub async fn stop_writers_of_shares(&self) -> Result<()> {
        const STOP: &str = r#"for mounts in $(grep -slE '^(\S+ ){5}rw.* - (virtiofs|fuse\.slipway) (share|temp)' /proc/[0-9]*/mountinfo); do
                read -r group <"${mounts%/*}/cgroup" || continue
                [[ $group == *conmon* || ! $group =~ [0-9a-f]{64} ]] || echo "$BASH_REMATCH"
            done 2>/dev/null | sort -u | xargs --no-run-if-empty -n 1 -P 16 "$1" stop"#;
        self.agent.run(self.engine.script(STOP, &[self.engine.client()])).await.map(drop)
    }
}

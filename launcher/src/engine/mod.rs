//! Container engines: what differs between them, and one interface to all.

mod api;
mod configuration;
mod containerd;
mod docker;
mod forward;
pub mod http;
pub mod layers;
mod limits;
mod loaded;
mod logins;
mod podman;
mod pull;
pub mod registry;
pub mod tools;

use std::path::Path;

use slipway_guest::boot::{EngineService, KIND_SHIMS};
use slipway_guest::images::Store;
use slipway_guest::protocol::Command;

pub use self::api::{
    ALL_CHANGES, CLUSTER_LABEL, Container, EngineApi, STARTS_AND_STOPS, StoredItem, first_process,
    host_address, published_address,
};
pub use self::configuration::guest_files;
pub use self::forward::{Forward, Route};
use crate::model::engine::EngineKind;
use crate::store::{DOCKER_SOCKET, Machine, Record};

/// Each file's path below the guest's root, and its contents.
pub type GuestFiles = Vec<(String, String)>;
pub type Variables = Vec<(&'static str, String)>;

/// What an engine can do, and what it needs.
#[derive(Clone, Copy, Default)]
pub struct EngineFeatures {
    pub has_docker_api: bool,
    /// Its own client follows Docker's contexts, and needs no variables.
    pub follows_context: bool,
    /// It starts clusters' nodes again after a boot.
    pub restarts_nodes: bool,
    /// It publishes ports by NAT alone, which Linux does not apply to IPv6's loopback.
    pub publishes_by_nat: bool,
    /// It starts a process and adds firewall rules for each port, and that process drops empty datagrams.
    pub publishes_by_proxy: bool,
    /// It picks a port when a container is created, and from then on shows it as a fixed one.
    pub picks_ports_at_creation: bool,
    /// Its list of containers in Docker's API has only the first port of a range.
    pub shortens_ranges: bool,
    pub is_rootless: bool,
    /// Its `save` lists platforms of an image that it does not have.
    pub saves_every_platform: bool,
    /// Its containerd image store accepts a size limit for a container, and does not apply it.
    pub ignores_storage_size: bool,
    /// Its client is one of `containerd_tools`, and runs only in the guest.
    pub needs_tools: bool,
}

/// All that differs between container engines.
pub trait Engine: Sync {
    fn features(&self) -> EngineFeatures;

    /// The engine's client in the guest, which is also kind's name for the provider.
    fn client(&self) -> &'static str;

    /// The engine's package set in the image recipe.
    fn packages(&self) -> &'static str {
        self.client()
    }

    fn service(&self) -> EngineService;

    /// The system's units that start it, with spaces between them.
    fn units(&self) -> &'static str;

    fn configuration(&self, record: &Record) -> GuestFiles;

    fn image_store(&self, record: &Record) -> Store;

    /// Each socket that the host gets, and the guest's socket behind it.
    fn sockets(&self) -> Vec<(&'static str, String)> {
        vec![(DOCKER_SOCKET, self.service().socket)]
    }

    /// The environment variables that the engine's client needs in the guest.
    fn guest_variables(&self) -> Variables {
        Vec::new()
    }

    /// The variables that the engine's clients need on the host, and those that would override
    /// them.
    fn host_variables(&self, _machine: &Machine) -> (Variables, Vec<&'static str>) {
        Default::default()
    }
}

pub fn of(kind: EngineKind) -> &'static dyn Engine {
    match kind {
        EngineKind::Docker => &docker::Docker,
        EngineKind::Podman => &podman::Podman { is_rootless: false },
        EngineKind::PodmanRootless => &podman::Podman { is_rootless: true },
        EngineKind::Containerd => &containerd::Containerd,
    }
}

/// A drop-in for a systemd target.
fn wants(units: &str) -> String {
    format!("[Unit]\nWants={units}\n")
}

impl dyn Engine {
    /// Runs `argv` in the guest, where the engine's client reaches the engine.
    pub fn command(&self, argv: &[&str]) -> Command {
        let provider = ("KIND_EXPERIMENTAL_PROVIDER", self.client().into());
        let variables = [provider].into_iter().chain(self.guest_variables());
        let environment = variables.map(|(name, value)| (name.into(), value)).collect();
        Command {
            argv: argv.iter().map(|&word| word.into()).collect(),
            environment,
            input_bytes: 0,
        }
    }

    /// Runs the engine's client.
    pub fn client_command(&self, arguments: &[&str]) -> Command {
        self.command(&[&[self.client()], arguments].concat())
    }

    /// Runs a bash script. The shell does not interpret the arguments.
    pub fn script(&self, script: &str, arguments: &[&str]) -> Command {
        self.command(&[&["bash", "-euo", "pipefail", "-c", script, "slipway"], arguments].concat())
    }

    /// Runs kind, with the agent's shim for the engine's client first on its path.
    pub fn kind(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&[&["/usr/bin/kind"], arguments].concat());
        let shims = Path::new(KIND_SHIMS[0]).with_file_name("");
        let search_path = format!("/{}:/usr/sbin:/usr/bin", shims.display());
        command.environment.push(("PATH".into(), search_path));
        command
    }
}

//! Container engines: what differs between them, and one interface to all.

mod api;
mod configuration;
mod docker_api;
pub mod http;
mod loaded;
mod nerdctl;
mod pull;
pub mod tools;

use slipway_guest::boot::{EngineService, UID, USER};
use slipway_guest::protocol::Command;

pub use self::api::{
    Container, EngineApi, LISTEN_LABEL, Published, host_address, published_address,
};
pub use self::configuration::guest_files;
pub use self::loaded::Loaded;
use crate::config::values::choice;

choice!(Engine, "an engine", {
    Docker = "docker", Podman = "podman", PodmanRootless = "podman-rootless", Containerd = "containerd",
});

/// Sockets in a machine's directory.
pub const DOCKER_SOCKET: &str = "docker.sock";
pub const CONTAINERD_SOCKET: &str = "containerd.sock";
pub const BUILDKIT_SOCKET: &str = "buildkit.sock";

impl Engine {
    pub fn is_podman(self) -> bool {
        matches!(self, Self::Podman | Self::PodmanRootless)
    }

    pub fn has_docker_api(self) -> bool {
        self != Self::Containerd
    }

    /// Its set in the image recipe.
    pub fn packages(self) -> &'static str {
        if self == Self::Containerd { "containerd" } else { self.client() }
    }

    /// Its client in the guest, which is also kind's name for the provider.
    pub fn client(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman | Self::PodmanRootless => "podman",
            Self::Containerd => "nerdctl",
        }
    }

    pub fn service(self) -> EngineService {
        let (socket, storage) = match self {
            Self::Docker => ("/run/docker.sock".into(), "/var/lib/docker".into()),
            Self::Podman => ("/run/podman/podman.sock".into(), "/var/lib/containers".into()),
            Self::PodmanRootless => (
                format!("/run/user/{UID}/podman/podman.sock"),
                format!("/home/{USER}/.local/share/containers/storage"),
            ),
            Self::Containerd => {
                ("/run/containerd/containerd.sock".into(), "/var/lib/containerd".into())
            }
        };
        EngineService {
            unit: format!("{}.service", self.packages()),
            is_rootless: self == Self::PodmanRootless,
            // systemd would send a node SIGTERM, which it does not take for a request to stop. With
            // `stop --all`, each container's time limit would begin only after the one before.
            stop_script: self.is_podman().then(|| {
                let podman = format!("podman --url unix://{socket}");
                format!("{podman} ps --quiet | xargs --no-run-if-empty -n 1 -P 16 {podman} stop")
            }),
            socket,
            storage,
        }
    }

    /// Each socket that the host gets, and the guest's socket behind it.
    pub fn sockets(self) -> Vec<(&'static str, String)> {
        match self {
            Self::Containerd => vec![
                (CONTAINERD_SOCKET, self.service().socket),
                (BUILDKIT_SOCKET, "/run/buildkit/buildkitd.sock".into()),
            ],
            _ => vec![(DOCKER_SOCKET, self.service().socket)],
        }
    }

    /// Runs `argv` in the guest, where the engine's client reaches the engine.
    pub fn command(self, argv: &[&str]) -> Command {
        let mut environment = vec![("KIND_EXPERIMENTAL_PROVIDER".into(), self.client().into())];
        if self.is_podman() {
            // By the socket, so that root drives a rootless Podman just as the host's clients do.
            environment
                .push(("CONTAINER_HOST".into(), format!("unix://{}", self.service().socket)));
        }
        Command {
            argv: argv.iter().map(|&word| word.into()).collect(),
            environment,
            input_bytes: 0,
        }
    }

    /// Runs the engine's client.
    pub fn client_command(self, arguments: &[&str]) -> Command {
        self.command(&[&[self.client()], arguments].concat())
    }

    /// Runs a bash script, whose arguments stay text.
    pub fn script(self, script: &str, arguments: &[&str]) -> Command {
        self.command(&[&["bash", "-euo", "pipefail", "-c", script, "slipway"], arguments].concat())
    }

    /// Runs kind, with the image's stand-in for the engine's client first on its path.
    pub fn kind(self, arguments: &[&str]) -> Command {
        let mut command = self.command(&[&["/usr/bin/kind"], arguments].concat());
        let search_path = "/usr/libexec/slipway/kind:/usr/sbin:/usr/bin";
        command.environment.push(("PATH".into(), search_path.into()));
        command
    }
}

//! What differs between container engines.

use slipway_guest::boot::EngineService;
use slipway_guest::protocol::Command;

use crate::config::values::choice;

choice!(Engine, "an engine", { Docker = "docker" });

impl Engine {
    /// The engine's set in the image recipe, and the name of its client in the guest.
    pub fn program(self) -> &'static str {
        match self {
            Self::Docker => "docker",
        }
    }

    pub fn service(self) -> EngineService {
        let (unit, socket, storage) = match self {
            Self::Docker => ("docker.service", "/run/docker.sock", "/var/lib/docker"),
        };
        EngineService { unit: unit.into(), socket: socket.into(), storage: storage.into() }
    }

    /// Runs `argv` in the guest as the engine's owner.
    pub fn command(self, argv: &[&str]) -> Command {
        Command { argv: argv.iter().map(|&word| word.into()).collect(), ..Command::default() }
    }

    /// Runs kind, with the image's stand-in for the engine's client first on its path.
    pub fn kind(self, arguments: &[&str]) -> Command {
        let mut command = self.command(&[&["kind"], arguments].concat());
        command.environment.extend([
            ("PATH".into(), "/usr/libexec/slipway/kind:/usr/sbin:/usr/bin".into()),
            ("KIND_EXPERIMENTAL_PROVIDER".into(), self.program().into()),
        ]);
        command
    }
}

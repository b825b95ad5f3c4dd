//! `env`, `kubeconfig` and `ssh-config`: what other programs need to reach a machine.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use slipway_guest::boot::USER;

use crate::cli::Shell;
use crate::engine::{BUILDKIT_SOCKET, CONTAINERD_SOCKET, Engine};
use crate::machine::{Keys, Machine, Record};
use crate::{text, ui};

/// What points clients at a machine.
pub struct Variables {
    pub set: Vec<(&'static str, String)>,
    /// These would override the socket, or ask for TLS on it.
    pub unset: Vec<&'static str>,
    /// A directory for the front of the path.
    pub programs: Option<PathBuf>,
}

impl Variables {
    pub fn of(machine: &Machine, record: &Record) -> Result<Self> {
        let engine = record.spec.engine;
        let mut set = vec![("KIND_EXPERIMENTAL_PROVIDER", engine.client().into())];
        let mut unset = vec!["DOCKER_CONTEXT", "DOCKER_TLS_VERIFY"];
        if engine.has_docker_api() {
            set.extend([
                ("DOCKER_HOST", machine.docker_host()),
                // Inside a container, Testcontainers would dial the address of the engine's bridge,
                // which is the guest's. On the host's network that is a stranger.
                ("TESTCONTAINERS_HOST_OVERRIDE", "localhost".into()),
                ("TESTCONTAINERS_CONNECTION_MODE", "docker_host".into()),
            ]);
        }
        if engine.is_podman() {
            set.push(("CONTAINER_HOST", machine.docker_host()));
            unset.push("CONTAINER_CONNECTION");
        }
        if engine == Engine::Containerd {
            set.extend([
                (
                    "CONTAINERD_ADDRESS",
                    machine.directory.join(CONTAINERD_SOCKET).display().to_string(),
                ),
                ("CONTAINER_RUNTIME_ENDPOINT", machine.socket_url(CONTAINERD_SOCKET)),
                ("BUILDKIT_HOST", machine.socket_url(BUILDKIT_SOCKET)),
            ]);
        }
        if !record.clusters.is_empty() {
            set.push(("KUBECONFIG", machine.kubeconfig().display().to_string()));
        }
        let programs = (engine == Engine::Containerd)
            .then(|| super::nerdctl::write_script(machine))
            .transpose()?;
        Ok(Self { set, unset, programs })
    }
}

pub fn env(machine: &Machine, shell: Option<Shell>) -> Result<()> {
    let Variables { set, unset, programs } = Variables::of(machine, &super::existing(machine)?)?;
    let is_fish = shell.map_or_else(
        || std::env::var("SHELL").is_ok_and(|path| path.ends_with("fish")),
        |shell| shell == Shell::Fish,
    );
    if let Some(directory) = programs.map(|path| path.display().to_string()) {
        ui::print(match is_fish {
            true => format!("set -gx PATH {} $PATH;", text::fish_word(&directory)),
            false => format!("export PATH={}:\"$PATH\";", text::shell_word(&directory)),
        })?;
    }
    for (name, value) in set {
        ui::print(match is_fish {
            true => format!("set -gx {name} {};", text::fish_word(&value)),
            false => format!("export {name}={};", text::shell_word(&value)),
        })?;
    }
    ui::print(format_args!("{} {};", if is_fish { "set -e" } else { "unset" }, unset.join(" ")))
}

pub fn kubeconfig(machine: &Machine, only_path: bool) -> Result<()> {
    let has_cluster =
        !super::existing(machine)?.clusters.is_empty() && machine.kubeconfig().exists();
    ensure!(
        has_cluster,
        "the machine has no cluster; add one with `{}`",
        machine.command("up --kubernetes")
    );
    if only_path {
        ui::print(machine.kubeconfig().display())
    } else {
        ui::print(fs::read_to_string(machine.kubeconfig())?)
    }
}

pub fn ssh_config(machine: &Machine) -> Result<()> {
    super::existing(machine)?;
    // OpenSSH expands `%` everywhere, and `${` in file names, with no way to escape the latter.
    ensure!(
        !machine.directory.to_string_lossy().contains("${"),
        "OpenSSH cannot name a path with `${{` in it; set SLIPWAY_HOME to another"
    );
    let literal = |path: &Path| path.to_string_lossy().replace('%', "%%");
    let quoted = |path: &Path| text::double_quoted(&literal(path));
    let (program, socket) = (
        text::shell_word(&literal(&std::env::current_exe()?)),
        text::shell_word(&literal(&machine.agent().socket)),
    );
    ui::print(format_args!(
        "Host {name}\n  User {USER}\n  ProxyCommand {program} __ssh-proxy {socket}\n  IdentityFile {}\n  IdentitiesOnly yes\n  \
         HostKeyAlias {name}\n  UserKnownHostsFile {}\n  StrictHostKeyChecking yes",
        quoted(&Keys::identity_file(machine)),
        quoted(&Keys::known_hosts_file(machine)),
        name = machine.name(),
    ))
}

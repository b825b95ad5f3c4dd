//! `env`, `kubeconfig` and `ssh-config`: what other programs need to reach a machine.

use std::path::Path;

use anyhow::{Result, ensure};
use slipway_guest::boot::USER;

use crate::cli::Shell;
use crate::machine::{Keys, Machine};
use crate::{text, ui};

pub fn env(machine: &Machine, shell: Option<Shell>) -> Result<()> {
    let record = super::existing(machine)?;
    let is_fish = shell.map_or_else(
        || std::env::var("SHELL").is_ok_and(|path| path.ends_with("fish")),
        |shell| shell == Shell::Fish,
    );
    let mut variables = vec![("DOCKER_HOST", machine.docker_host())];
    if !record.clusters.is_empty() {
        variables.push(("KUBECONFIG", machine.kubeconfig().display().to_string()));
    }
    for (name, value) in variables {
        let line = if is_fish {
            format!("set -gx {name} {};", text::fish_word(&value))
        } else {
            format!("export {name}={};", text::shell_word(&value))
        };
        ui::print(line)?;
    }
    // Each of these would override the socket, or ask for TLS on it.
    ui::print(format_args!(
        "{} DOCKER_CONTEXT DOCKER_TLS_VERIFY;",
        if is_fish { "set -e" } else { "unset" }
    ))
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
        ui::print(std::fs::read_to_string(machine.kubeconfig())?)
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
    let quoted =
        |path: &Path| format!("\"{}\"", literal(path).replace('\\', r"\\").replace('"', "\\\""));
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

//! `env`, `kubeconfig` and `ssh-config`: what other programs need to reach a machine.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use slipway_guest::boot::USER;

use crate::engine;
use crate::integrations::ssh;
use crate::model::error::{ErrorCode, Failure};
use crate::model::text;
use crate::ops::Slipway;
use crate::store::{Keys, Machine, Record};

/// The environment that points clients at a machine.
pub struct ClientEnvironment {
    /// Variables with their values.
    pub set: Vec<(&'static str, String)>,
    /// These would override the socket, or ask for TLS on it.
    pub unset: Vec<&'static str>,
    /// A directory to prepend to `PATH`.
    pub programs: Option<PathBuf>,
}

impl ClientEnvironment {
    pub(in crate::ops) fn of(machine: &Machine, record: &Record, helper: &Path) -> Result<Self> {
        let engine = engine::of(record.spec.engine);
        let mut set = vec![("KIND_EXPERIMENTAL_PROVIDER", engine.client().into())];
        let mut unset = vec!["DOCKER_CONTEXT", "DOCKER_TLS_VERIFY"];
        if engine.features().has_docker_api {
            set.extend([
                ("DOCKER_HOST", machine.docker_host()),
                // Inside a container, Testcontainers would dial the address of the engine's bridge,
                // which is the guest's. On the host's network, that address belongs to another
                // computer.
                ("TESTCONTAINERS_HOST_OVERRIDE", "localhost".into()),
                ("TESTCONTAINERS_CONNECTION_MODE", "docker_host".into()),
            ]);
        }
        let (variables, overriding) = engine.host_variables(machine);
        set.extend(variables);
        unset.extend(overriding);
        if !record.clusters.is_empty() {
            set.push(("KUBECONFIG", machine.kubeconfig().display().to_string()));
        }
        set.extend(record.usual_cluster().map(|name| ("KIND_CLUSTER_NAME", name.0.clone())));
        let programs = if engine.features().needs_tools {
            Some(crate::ops::clients::nerdctl::write_script(machine, helper)?)
        } else {
            None
        };
        Ok(Self { set, unset, programs })
    }
}

impl Slipway {
    /// The environment that points clients at the machine.
    pub fn client_environment(&self) -> Result<ClientEnvironment> {
        ClientEnvironment::of(
            &self.machine,
            &crate::ops::existing(&self.machine)?,
            &self.paths.helper,
        )
    }

    /// Runs a command in the guest, or a shell if `argv` is empty, with this process's standard
    /// input and output. It starts in the working directory if the guest has that. Returns its exit
    /// code.
    pub async fn ssh(&self, argv: &[String]) -> Result<u8> {
        let (record, _awake) = crate::ops::running(&self.machine).await?;
        let directory = std::env::current_dir().ok().and_then(|on_host| record.in_guest(&on_host));
        ssh::run_until_terminated(&self.machine, argv, directory.as_deref()).await
    }

    /// Returns the path of a kubeconfig with only this machine's clusters.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let machine = &self.machine;
        let has_cluster =
            !crate::ops::existing(machine)?.clusters.is_empty() && machine.kubeconfig().exists();
        ensure!(
            has_cluster,
            Failure::new(
                ErrorCode::NoCluster,
                "the machine has no cluster",
                format!("add one with `{}`", machine.command("up --kubernetes"))
            )
        );
        Ok(machine.kubeconfig())
    }

    /// Returns a `Host` entry for OpenSSH's configuration file.
    pub fn ssh_config(&self) -> Result<String> {
        let machine = &self.machine;
        crate::ops::existing(machine)?;
        // OpenSSH expands `%` everywhere, and `${` in file names, with no way to escape the latter.
        ensure!(
            !machine.directory.to_string_lossy().contains("${"),
            Failure::new(
                ErrorCode::SocketPath,
                "OpenSSH cannot name a path with `${` in it",
                "set SLIPWAY_HOME to another directory"
            )
        );
        let literal = |path: &Path| path.to_string_lossy().replace('%', "%%");
        let quoted = |path: &Path| text::double_quoted(&literal(path));
        let program = text::shell_word(&literal(&self.paths.helper));
        let socket = text::shell_word(&literal(&machine.agent_socket()));
        Ok(format!(
            "Host {name}\n  User {USER}\n  ProxyCommand {program} {role} {socket}\n  IdentityFile {}\n  IdentitiesOnly yes\n  \
         HostKeyAlias {name}\n  UserKnownHostsFile {}\n  StrictHostKeyChecking yes",
            quoted(&Keys::identity_file(machine)),
            quoted(&Keys::known_hosts_file(machine)),
            name = machine.name(),
            role = ssh::PROXY_ARGUMENT,
        ))
    }
}

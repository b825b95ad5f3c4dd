//! A new container's bind mounts name the host's paths, and the engine reads them as the guest's.

use std::path::{Path, PathBuf};

use serde_json::Value;
use slipway_guest::boot::SSH_AGENT_SOCKET;

use super::{Gate, member};
use crate::engine::DOCKER_SOCKET;
use crate::shares::Shared;
use crate::{paths, text};

/// To a container, these mean the machine that it runs on.
const OF_THE_MACHINE: [&str; 13] = [
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/proc",
    "/run",
    "/sys",
    "/usr",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/docker",
    "/var/log",
    "/var/run",
];

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

impl Gate {
    /// Points each at the guest's path for it, or gives the cause and the cure.
    pub(super) async fn settle_binds(&self, description: &mut Value) -> Result<(), String> {
        let Some(host) = member(description, "HostConfig") else {
            // Podman's own API.
            return self.settle_mounts(description).await;
        };
        for bind in items(member(host, "Binds")) {
            if let Some((source, rest)) = bind.as_str().and_then(|text| text.split_once(':')) {
                *bind = format!("{}:{rest}", self.settle(source).await?).into();
            }
        }
        self.settle_mounts(host).await
    }

    async fn settle_mounts(&self, section: &mut Value) -> Result<(), String> {
        for mount in items(member(section, "Mounts")) {
            if member(mount, "Type").is_some_and(|kind| kind == "bind")
                && let Some(Value::String(source)) = member(mount, "Source")
            {
                *source = self.settle(source).await?;
            }
        }
        Ok(())
    }

    async fn settle(&self, source: &str) -> Result<String, String> {
        // The rest are names of volumes.
        let Some(Ok(path)) = source.starts_with('/').then(|| paths::cleaned(source.as_ref()))
        else {
            return Ok(source.into());
        };
        let in_guest = self.in_guest(&path).await?;
        Ok(if in_guest == path { source.into() } else { in_guest.to_string_lossy().into() })
    }

    async fn in_guest(&self, path: &Path) -> Result<PathBuf, String> {
        let real = paths::resolved(path);
        let is = |other: &Path| paths::resolved(other) == real;
        // A socket of the host's leads nowhere from a share.
        if is(&self.machine.directory.join(DOCKER_SOCKET)) || is("/var/run/docker.sock".as_ref()) {
            return Ok(self.api.engine.service().socket.into());
        }
        if path == SSH_AGENT_SOCKET || self.ssh_agent.as_deref().is_some_and(is) {
            let cure = self.machine.command("restart --ssh-agent");
            return (self.forwards_ssh_agent.then(|| SSH_AGENT_SOCKET.into()))
                .ok_or_else(|| format!("the SSH agent is not forwarded; run `{cure}`"));
        }
        if let Some(shared) = self.shares.in_guest(path) {
            return Ok(shared);
        }
        let is_the_machines = path == "/" || OF_THE_MACHINE.iter().any(|own| path.starts_with(own));
        let exists = self.api.engine.command(&["test", "-e", &path.to_string_lossy()]);
        let is_on_the_host = path.exists();
        if (is_the_machines || !is_on_the_host)
            && self.api.agent.succeeds(exists).await.unwrap_or(true)
        {
            return Ok(path.into());
        }
        let directory = if real.is_file() { real.with_file_name("") } else { real };
        let share = format!("restart --mount {}", text::shell_word(&directory.to_string_lossy()));
        let cure = match Shared::obstacle(&directory) {
            Some(_) if is_on_the_host => "copy it to a directory that is".into(),
            Some(_) => format!("create it, and run `{}`", self.machine.command(&share)),
            None => format!("run `{}`", self.machine.command(&share)),
        };
        Err(format!("{} is not shared with the machine; {cure}", path.display()))
    }
}

//! A new container's bind mounts name the host's paths, and the engine reads them as the guest's.

use std::path::{Path, PathBuf};

use serde_json::Value;
use slipway_guest::boot::SSH_AGENT_SOCKET;

use super::{DockerProxy, member};
use crate::platform::paths;
use crate::store::DOCKER_SOCKET;
use crate::store::binds::{self, Source};

/// For a path of the host's that is copied, and that the guest lacks. The engine wants it to exist.
const MAKE_PLACEHOLDER: &str = r#"[[ ! -e $1 ]] || exit 0
    mkdir -p "${1%/*}"; if [[ $2 == true ]]; then mkdir "$1"; else touch "$1"; fi"#;

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

impl DockerProxy {
    /// Points each at the guest's path for it, or gives the cause and a hint.
    pub(super) async fn settle_binds(&self, description: &mut Value) -> Result<(), String> {
        let Some(host) = member(description, "HostConfig") else {
            // Podman's own API.
            return self.settle_mounts(description).await;
        };
        for bind in items(member(host, "Binds")) {
            if let Some((source, rest)) = bind.as_str().and_then(|text| text.split_once(':')) {
                let is_read_only = rest.split([':', ',']).any(|option| option == "ro");
                *bind = format!("{}:{rest}", self.settle(source, is_read_only).await?).into();
            }
        }
        self.settle_mounts(host).await
    }

    async fn settle_mounts(&self, section: &mut Value) -> Result<(), String> {
        for mount in items(member(section, "Mounts")) {
            let is_read_only = member(mount, "ReadOnly").is_some_and(|flag| flag == true)
                || items(member(mount, "options")).any(|option| option == "ro");
            if member(mount, "Type").is_some_and(|kind| kind == "bind")
                && let Some(Value::String(source)) = member(mount, "Source")
            {
                *source = self.settle(source, is_read_only).await?;
            }
        }
        Ok(())
    }

    /// The same for a volume that is only a name for a directory.
    pub(super) async fn settle_volume(&self, description: &mut Value) -> Result<(), String> {
        let Some(options) = member(description, "DriverOpts") else { return Ok(()) };
        if options["o"]
            .as_str()
            .is_some_and(|list| list.split(',').any(|own| own.ends_with("bind")))
            && let Some(Value::String(device)) = options.get_mut("device")
        {
            *device = self.settle(device, false).await?;
        }
        Ok(())
    }

    async fn settle(&self, source: &str, is_read_only: bool) -> Result<String, String> {
        // The rest are names of volumes.
        let Some(Ok(path)) = source.starts_with('/').then(|| paths::cleaned(source.as_ref()))
        else {
            return Ok(source.into());
        };
        let in_guest = self.in_guest(&path, is_read_only).await?;
        Ok(if in_guest == path { source.into() } else { in_guest.to_string_lossy().into() })
    }

    async fn in_guest(&self, path: &Path, is_read_only: bool) -> Result<PathBuf, String> {
        let real = paths::resolved(path);
        let is = |other: &Path| paths::resolved(other) == real;
        // A socket of the host's leads nowhere from a share.
        if is(&self.machine.directory.join(DOCKER_SOCKET)) || is("/var/run/docker.sock".as_ref()) {
            return Ok(self.api.engine.service().socket.into());
        }
        if path == SSH_AGENT_SOCKET || self.ssh_agent.as_deref().is_some_and(is) {
            let hint = self.machine.command("restart --ssh-agent");
            return (self.forwards_ssh_agent.then(|| SSH_AGENT_SOCKET.into()))
                .ok_or_else(|| format!("the SSH agent is not forwarded; run `{hint}`"));
        }
        let engine = self.api.engine;
        let text = path.to_string_lossy();
        match self.binds.source(path, is_read_only) {
            Source::Shared(shared) => Ok(shared),
            Source::OfTheGuest => {
                match self.api.agent.succeeds(engine.command(&["test", "-e", &text])).await {
                    Ok(false) => Err(format!(
                        "{text} means the machine's own, and it has none; remove that mount"
                    )),
                    _ => Ok(path.into()),
                }
            }
            Source::Copied if !path.exists() => {
                Err(format!("the host has no {text}; remove that mount"))
            }
            Source::Copied => {
                let make = engine.script(MAKE_PLACEHOLDER, &[&text, &path.is_dir().to_string()]);
                self.api
                    .agent
                    .run(make)
                    .await
                    .map(|_| path.into())
                    .map_err(|cause| format!("{cause:#}"))
            }
            Source::Unshared | Source::Hidden => Err(binds::refusal(&self.machine, path)),
        }
    }
}

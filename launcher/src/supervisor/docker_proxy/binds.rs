//! A new container's bind mounts name the host's paths, and the engine reads them as the guest's.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use slipway_guest::boot::SSH_AGENT_SOCKET;

use super::{DockerProxy, member};
use crate::platform::paths;
use crate::store::binds::{self, Binds, Source};
use crate::store::{DOCKER_SOCKET, Machine};
use crate::supervisor::blocking;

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
        let text = path.to_string_lossy();
        let (host, own) = (Arc::clone(&self.host_paths), path.to_owned());
        let found = blocking::look_up(move || host.classify(&own, is_read_only)).await;
        let found = found.ok_or_else(|| {
            let seconds = blocking::LOOKUP_TIMEOUT.as_secs();
            format!(
                "the host's {text} has not answered for {seconds} s; check the mount that it is on"
            )
        })?;
        let engine = self.api.engine;
        match found? {
            Found::EngineSocket => Ok(engine.service().socket.into()),
            Found::At(place) => Ok(place),
            Found::OfTheGuest => {
                match self.api.agent.succeeds(engine.command(&["test", "-e", &text])).await {
                    Ok(false) => Err(format!(
                        "{text} means the machine's own, and it has none; remove that mount"
                    )),
                    _ => Ok(path.into()),
                }
            }
            Found::Copied { is_directory } => {
                let make = engine.script(MAKE_PLACEHOLDER, &[&text, &is_directory.to_string()]);
                let made = self.api.agent.run(make).await;
                made.map(|_| path.into()).map_err(|cause| format!("{cause:#}"))
            }
        }
    }
}

/// What a path of the host's means to one machine.
pub struct HostPaths {
    pub machine: Machine,
    pub binds: Binds,
    pub ssh_agent: Option<PathBuf>,
    pub forwards_ssh_agent: bool,
}

enum Found {
    EngineSocket,
    /// At this path of the guest.
    At(PathBuf),
    OfTheGuest,
    Copied {
        is_directory: bool,
    },
}

impl HostPaths {
    /// It blocks for as long as the path's file system does.
    fn classify(&self, path: &Path, is_read_only: bool) -> Result<Found, String> {
        let real = paths::resolved(path);
        let is = |other: &Path| paths::resolved(other) == real;
        // A socket of the host's leads nowhere from a share.
        if is(&self.machine.socket(DOCKER_SOCKET)) || is("/var/run/docker.sock".as_ref()) {
            return Ok(Found::EngineSocket);
        }
        if path == SSH_AGENT_SOCKET || self.ssh_agent.as_deref().is_some_and(is) {
            let hint = self.machine.command("restart --ssh-agent");
            return (self.forwards_ssh_agent.then(|| Found::At(SSH_AGENT_SOCKET.into())))
                .ok_or_else(|| format!("the SSH agent is not forwarded; run `{hint}`"));
        }
        match self.binds.source(path, is_read_only) {
            Source::Shared(shared) => Ok(Found::At(shared)),
            Source::OfTheGuest => Ok(Found::OfTheGuest),
            Source::Copied if path.exists() => Ok(Found::Copied { is_directory: path.is_dir() }),
            Source::Copied => Err(format!("the host has no {}; remove that mount", path.display())),
            Source::Unshared | Source::Hidden => Err(binds::refusal(&self.machine, path)),
        }
    }
}

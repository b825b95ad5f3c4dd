//! Translates a new container's bind mount sources from host paths to guest paths.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use slipway_guest::boot::SSH_AGENT_SOCKET;

use super::{DockerProxy, Refusal, items, member};
use crate::platform::paths;
use crate::store::binds::{self, Binds, Source};
use crate::store::{DOCKER_SOCKET, Machine, Record};
use crate::supervisor::blocking;

/// Creates a placeholder in the guest for a host path that is copied in, since the engine requires
/// the source to exist.
const MAKE_PLACEHOLDER: &str = r#"[[ ! -e $1 ]] || exit 0
    mkdir -p "${1%/*}"; if [[ $2 == true ]]; then mkdir "$1"; else touch "$1"; fi"#;

/// Docker's own message. VS Code matches it to learn that it can continue without a mount.
const NO_SOURCE: &str = r#"invalid mount config for type "bind": bind source path does not exist"#;

impl DockerProxy {
    /// Rewrites each bind mount's source to its guest path, or refuses with the cause and a hint.
    pub(super) async fn settle_binds(&self, description: &mut Value) -> Result<(), Refusal> {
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

    async fn settle_mounts(&self, section: &mut Value) -> Result<(), Refusal> {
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

    /// Rewrites the directories of an overlay's mount options.
    async fn settle_overlay(&self, options: &str) -> Result<String, Refusal> {
        let mut settled = Vec::new();
        for option in options.split(',') {
            let Some((name @ ("lowerdir" | "upperdir" | "workdir"), list)) = option.split_once('=')
            else {
                settled.push(option.into());
                continue;
            };
            let mut directories = Vec::new();
            for directory in list.split(':') {
                directories.push(self.settle(directory, name == "lowerdir").await?);
            }
            settled.push(format!("{name}={}", directories.join(":")));
        }
        Ok(settled.join(","))
    }

    /// Rewrites the sources of a volume that is a bind mount of a directory, or an overlay.
    pub(super) async fn settle_volume(&self, description: &mut Value) -> Result<(), Refusal> {
        let Some(options) = member(description, "DriverOpts") else { return Ok(()) };
        if options["o"]
            .as_str()
            .is_some_and(|list| list.split(',').any(|option| option.ends_with("bind")))
            && let Some(Value::String(device)) = options.get_mut("device")
        {
            *device = self.settle(device, false).await?;
        } else if options["type"] == "overlay"
            && let Some(Value::String(list)) = options.get_mut("o")
        {
            *list = self.settle_overlay(list).await?;
        }
        Ok(())
    }

    async fn settle(&self, source: &str, is_read_only: bool) -> Result<String, Refusal> {
        // A source that is not an absolute path is a volume name.
        let Some(Ok(path)) = source.starts_with('/').then(|| paths::cleaned(source.as_ref()))
        else {
            return Ok(source.into());
        };
        let in_guest = self.in_guest(&path, is_read_only).await?;
        Ok(if in_guest == path { source.into() } else { in_guest.to_string_lossy().into() })
    }

    async fn in_guest(&self, path: &Path, is_read_only: bool) -> Result<PathBuf, Refusal> {
        let text = path.to_string_lossy();
        let (host, source) = (Arc::clone(&self.host_paths), path.to_owned());
        let found = blocking::look_up(move || host.classify(&source, is_read_only)).await;
        let found = found.ok_or_else(|| {
            let seconds = blocking::LOOKUP_TIMEOUT.as_secs();
            format!(
                "the host's {text} has not answered for {seconds} s; check the mount that it is on"
            )
        })?;
        let engine = self.api.engine;
        match found? {
            Found::EngineSocket => {
                let socket = engine.service().socket;
                // The guest's `/var/run` is its `/run`.
                Ok(if text.strip_prefix("/var") == Some(&socket) {
                    path.into()
                } else {
                    socket.into()
                })
            }
            Found::Socket { shared, carried } => {
                // A socket that the guest has bound needs no forwarding. An older agent cannot
                // forward at all.
                if let Some(place) = shared
                    && self.api.agent.has_bound(place.clone()).await.unwrap_or(true)
                {
                    return Ok(place);
                }
                let granted = self.host_sockets.grant(path, carried?).await;
                granted.map_err(|cause| format!("{cause:#}").into())
            }
            Found::At(place) => Ok(place),
            Found::OfTheGuest => {
                match self.api.agent.succeeds(engine.command(&["test", "-e", &text])).await {
                    Ok(false) => Err(format!(
                        "{text} refers to the machine's own path, which does not exist; remove that mount"
                    )
                    .into()),
                    _ => Ok(path.into()),
                }
            }
            Found::Copied { is_directory } => {
                let make = engine.script(MAKE_PLACEHOLDER, &[&text, &is_directory.to_string()]);
                let made = self.api.agent.run(make).await;
                made.map(|_| path.into()).map_err(|cause| format!("{cause:#}").into())
            }
        }
    }
}

/// Classifies host paths for one machine.
pub struct HostPaths {
    machine: Machine,
    binds: Binds,
    ssh_agent: Option<PathBuf>,
    forwards_ssh_agent: bool,
    /// The user has set `forward_agent: false`.
    withholds_ssh_agent: bool,
}

enum Found {
    EngineSocket,
    /// Any other Unix socket.
    Socket {
        /// Where the guest has the file, if it is in a share.
        shared: Option<PathBuf>,
        /// The socket's real path, if it may be forwarded.
        carried: Result<PathBuf, Refusal>,
    },
    /// The source is at this path in the guest.
    At(PathBuf),
    OfTheGuest,
    Copied {
        is_directory: bool,
    },
}

fn missing_source(path: &Path, cause: &str) -> Refusal {
    Refusal { status: 400, cause: format!("{NO_SOURCE}: {}. {cause}", path.display()) }
}

impl HostPaths {
    pub fn new(machine: &Machine, record: &Record, ssh_agent: Option<PathBuf>) -> Self {
        Self {
            machine: machine.clone(),
            binds: Binds::of(record),
            ssh_agent,
            forwards_ssh_agent: record.spec.forward_agent,
            withholds_ssh_agent: record.spec.withholds_agent,
        }
    }

    fn is_ssh_agent(&self, path: &Path) -> bool {
        self.ssh_agent
            .as_deref()
            .is_some_and(|agent| paths::resolved(agent) == paths::resolved(path))
    }

    fn ssh_agent_refusal(&self) -> String {
        format!(
            "the SSH agent is not forwarded; run `{}`",
            self.machine.command("restart --ssh-agent")
        )
    }

    /// Why the host's Unix socket at `path` must not be forwarded, if there is a reason.
    pub fn why_not_carried(&self, path: &Path) -> Option<String> {
        if self.binds.is_hidden(path) {
            Some(binds::refusal(&self.machine, path))
        } else if self.is_ssh_agent(path) && self.withholds_ssh_agent {
            Some(self.ssh_agent_refusal())
        } else if path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"wayland-"))
        {
            Some("Wayland passes file descriptors, which cannot enter the machine; remove that mount".into())
        } else if !self.machine.policy.may_mount_any_socket && !self.binds.is_granted(path) {
            Some("a sandbox gets a socket of the host only if `--mount` or `mounts` shares its directory".into())
        } else {
            None
        }
    }

    /// It blocks for as long as the path's file system does.
    fn classify(&self, path: &Path, is_read_only: bool) -> Result<Found, Refusal> {
        let real = paths::resolved(path);
        let is = |other: &Path| paths::resolved(other) == real;
        if is(&self.machine.socket(DOCKER_SOCKET)) || is("/var/run/docker.sock".as_ref()) {
            return Ok(Found::EngineSocket);
        }
        if self.forwards_ssh_agent && (path == SSH_AGENT_SOCKET || self.is_ssh_agent(path)) {
            return Ok(Found::At(SSH_AGENT_SOCKET.into()));
        }
        if path == SSH_AGENT_SOCKET {
            return Err(self.ssh_agent_refusal().into());
        }
        let source = self.binds.source(path, is_read_only);
        // The socket paths of the engine and of systemd refer to the guest's sockets.
        let kind = path.metadata().map(|file| file.file_type()).ok();
        let is_socket = kind.is_some_and(|kind| kind.is_socket());
        if is_socket && !matches!(source, Source::OfTheGuest) {
            let mut obstacle = self.why_not_carried(path).or_else(|| self.why_not_carried(&real));
            if self.binds.is_by_a_guests_link(path, &real) {
                let cause =
                    format!("A link in a shared directory leads to it; name {}", real.display());
                obstacle = obstacle.or(Some(cause));
            }
            let carried = obstacle.map_or(Ok(real), |cause| Err(missing_source(path, &cause)));
            let shared = if let Source::Shared(place) = source { Some(place) } else { None };
            return Ok(Found::Socket { shared, carried });
        }
        match source {
            Source::Shared(_) if kind.is_some_and(|kind| kind.is_fifo()) => Err(format!(
                "{} is a named pipe, which cannot connect the host with the machine; use a Unix socket, or \
                 mount its directory if only containers open it",
                path.display()
            ).into()),
            Source::Shared(_) if kind.is_some_and(|kind| kind.is_char_device() || kind.is_block_device()) => Err(format!(
                "{} is a device of the host, which the machine cannot use; remove that mount",
                path.display()
            ).into()),
            Source::Shared(shared) => Ok(Found::At(shared)),
            Source::OfTheGuest => Ok(Found::OfTheGuest),
            Source::Copied if path.exists() => Ok(Found::Copied { is_directory: path.is_dir() }),
            Source::Copied => Err(missing_source(path, "Remove that mount")),
            Source::Unshared if !path.exists() => {
                Err(missing_source(path, &binds::refusal(&self.machine, path)))
            }
            Source::Unshared | Source::Hidden => Err(binds::refusal(&self.machine, path).into()),
        }
    }
}

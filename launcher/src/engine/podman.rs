//! Podman, as root or as the guest's user.

use slipway_guest::boot::{EngineService, UID, USER};
use slipway_guest::images::Store;
use slipway_net::GATEWAY;

use super::{Engine, EngineFeatures, GuestFiles, Variables, registry};
use crate::config::MachineSpec;
use crate::model::text::toml_string;
use crate::store::{Machine, Record};

const UNITS: &str = "podman.socket podman.service podman-restart.service";

pub struct Podman {
    pub is_rootless: bool,
}

impl Engine for Podman {
    fn features(&self) -> EngineFeatures {
        EngineFeatures {
            has_docker_api: true,
            picks_ports_at_creation: true,
            shortens_ranges: true,
            publishes_by_nat: !self.is_rootless,
            is_rootless: self.is_rootless,
            ..EngineFeatures::default()
        }
    }

    fn client(&self) -> &'static str {
        "podman"
    }

    fn service(&self) -> EngineService {
        let (socket, storage) = match self.is_rootless {
            true => (
                format!("/run/user/{UID}/podman/podman.sock"),
                format!("/home/{USER}/.local/share/containers/storage"),
            ),
            false => ("/run/podman/podman.sock".into(), "/var/lib/containers".into()),
        };
        let podman = format!("podman --url unix://{socket}");
        EngineService {
            unit: "podman.service".into(),
            is_rootless: self.is_rootless,
            // systemd would send SIGTERM, which does not stop a node. With `stop --all`, the
            // containers' timeouts would run one after another.
            stop_script: Some(format!(
                "{podman} ps --quiet | xargs --no-run-if-empty -n 1 -P 16 {podman} stop"
            )),
            socket,
            storage,
        }
    }

    /// logind starts the systemd of a user who lingers.
    fn units(&self) -> &'static str {
        if self.is_rootless { "systemd-logind.service" } else { UNITS }
    }

    fn configuration(&self, record: &Record) -> GuestFiles {
        let mut files = common_files(&record.spec);
        if self.is_rootless {
            files.push((
                "etc/systemd/user/default.target.d/slipway.conf".into(),
                super::wants(UNITS),
            ));
        }
        files
    }

    fn image_store(&self, _: &Record) -> Store {
        let client = vec!["podman".into(), format!("--url=unix://{}", self.service().socket)];
        Store::Unpacked { client, prefixes_localhost: true }
    }

    /// The client uses the socket, so that root drives a rootless Podman just as the host's clients
    /// do.
    fn guest_variables(&self) -> Variables {
        vec![("CONTAINER_HOST", format!("unix://{}", self.service().socket))]
    }

    fn host_variables(&self, machine: &Machine) -> (Variables, Vec<&'static str>) {
        (vec![("CONTAINER_HOST", machine.docker_host())], vec!["CONTAINER_CONNECTION"])
    }
}

fn common_files(spec: &MachineSpec) -> GuestFiles {
    let mut registries = String::from("unqualified-search-registries = [\"docker.io\"]\n");
    if let Some(port) = spec.registry {
        registries +=
            &format!("[[registry]]\nlocation = \"{}\"\ninsecure = true\n", registry::name(port));
    }
    for (name, urls) in spec.registry_mirrors.iter() {
        registries += &format!("[[registry]]\nlocation = {}\n", toml_string(&name.0));
        for (scheme, location) in urls.0.iter().filter_map(|url| url.0.split_once("://")) {
            let location = toml_string(location);
            let is_plain = scheme == "http";
            registries +=
                &format!("[[registry.mirror]]\nlocation = {location}\ninsecure = {is_plain}\n");
        }
    }
    // By default, `host.containers.internal` would be the guest instead of the user's host.
    let host = format!("[containers]\nhost_containers_internal_ip = \"{GATEWAY}\"\n");
    vec![
        ("etc/containers/registries.conf.d/slipway.conf".into(), registries),
        ("etc/containers/containers.conf.d/slipway-host.conf".into(), host),
    ]
}

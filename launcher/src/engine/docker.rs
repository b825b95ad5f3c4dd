//! Docker.

use serde_json::{Value, json};
use slipway_guest::boot::EngineService;
use slipway_guest::images::Store;
use slipway_net::GATEWAY;

use super::{Engine, EngineFeatures, GuestFiles};
use crate::store::Record;

/// Docker does not use CRI, whose port would appear on the host and whose timers wake an idle guest.
/// So does the garbage collector, by default four times a second.
const CONTAINERD_SETTINGS: &str = r#"version = 2
disabled_plugins = [
  "io.containerd.grpc.v1.cri",
  "io.containerd.grpc.v1.sandbox-controllers",
  "io.containerd.cri.v1.images",
  "io.containerd.cri.v1.runtime",
  "io.containerd.podsandbox.controller.v1.podsandbox",
]
[debug]
level = "warn"
[plugins."io.containerd.gc.v1.scheduler"]
pause_threshold = 0.005
"#;

pub struct Docker;

impl Engine for Docker {
    fn features(&self) -> EngineFeatures {
        EngineFeatures {
            has_docker_api: true,
            follows_context: true,
            restarts_nodes: true,
            publishes_by_proxy: true,
            saves_every_platform: true,
            ignores_storage_size: true,
            ..EngineFeatures::default()
        }
    }

    fn client(&self) -> &'static str {
        "docker"
    }

    fn service(&self) -> EngineService {
        EngineService {
            unit: self.units().into(),
            is_rootless: false,
            socket: "/run/docker.sock".into(),
            storage: "/var/lib/docker".into(),
            stop_script: None,
        }
    }

    fn units(&self) -> &'static str {
        "docker.service"
    }

    fn configuration(&self, record: &Record) -> GuestFiles {
        // dockerd waits for containerd's socket by itself, so the two can start side by side.
        let overlap = "[Service]\nType=exec\n";
        vec![
            ("etc/docker/daemon.json".into(), daemon_settings(record).to_string()),
            ("etc/containerd/config.toml".into(), CONTAINERD_SETTINGS.into()),
            ("etc/systemd/system/containerd.service.d/docker.conf".into(), overlap.into()),
        ]
    }

    fn image_store(&self, record: &Record) -> Store {
        match daemon_settings(record)["features"]["containerd-snapshotter"] == true {
            true => Store::Containerd { namespace: "moby".into() },
            false => Store::Unpacked { client: vec!["docker".into()], prefixes_localhost: false },
        }
    }
}

/// Docker takes mirrors only for its own hub, and trusts `localhost` by itself.
fn daemon_settings(record: &Record) -> Value {
    let spec = &record.spec;
    let user_settings = &spec.docker.0;
    let mirrors = spec.registry_mirrors.iter().filter(|(name, _)| name.0 == "docker.io");
    let urls: Vec<_> = mirrors.flat_map(|(_, urls)| &urls.0).collect();
    let plain: Vec<&str> =
        urls.iter().filter_map(|url| url.0.strip_prefix("http://")?.split('/').next()).collect();
    let mut settings = json!({
        "registry-mirrors": urls, "insecure-registries": plain,
        "features": { "containerd-snapshotter": record.has_containerd_image_store() },
    });
    // Docker 28 turns the address of the older key, `host-gateway-ip`, into a mapped one of IPv6.
    if !["host-gateway-ip", "host-gateway-ips"].iter().any(|key| user_settings.0.contains_key(*key))
    {
        settings["host-gateway-ips"] = json!([GATEWAY]);
    }
    // Other drivers refuse these options, or rotate by themselves.
    if user_settings.0.get("log-driver").is_none_or(|driver| driver == "json-file") {
        settings["log-opts"] = json!({ "max-size": "10m", "max-file": "3" });
    }
    // These settings need the classic image store.
    if ["storage-driver", "userns-remap"].iter().any(|key| user_settings.0.contains_key(*key)) {
        settings["features"]["containerd-snapshotter"] = false.into();
    }
    for (key, value) in user_settings.iter() {
        match (&mut settings[key], value) {
            (Value::Array(ours), Value::Array(theirs)) => ours.extend(theirs.iter().cloned()),
            (Value::Object(ours), Value::Object(theirs)) => ours.extend(theirs.clone()),
            (ours, theirs) => *ours = theirs.clone(),
        }
    }
    settings
}

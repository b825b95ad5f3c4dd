//! The guest's files that start the chosen engine, and tell it of registries.

use serde_json::{Value, json};
use slipway_net::GATEWAY;

use super::Engine;
use crate::config::MachineSpec;
use crate::machine::Record;
use crate::registry::{self, quoted};

const PODMAN_UNITS: &str = "podman.socket podman.service podman-restart.service";

/// Each file's path below the guest's root, and its contents.
pub fn guest_files(record: &Record) -> Vec<(String, String)> {
    let spec = &record.spec;
    let wants = |units: &str| format!("[Unit]\nWants={units}\n");
    let mut units = vec!["slipway-agent.service", "slipway-ssh.socket"];
    let mut files = Vec::new();
    match spec.engine {
        Engine::Docker => units.push("docker.service"),
        Engine::Podman => units.push(PODMAN_UNITS),
        Engine::PodmanRootless => {
            // It starts the systemd of a user who lingers.
            units.push("systemd-logind.service");
            files.push((
                "etc/systemd/user/default.target.d/slipway.conf".into(),
                wants(PODMAN_UNITS),
            ));
        }
        Engine::Containerd => units.push("containerd.service buildkit.socket"),
    }
    if let Some(port) = spec.registry {
        units.push("slipway-registry.service");
        files.push(("etc/slipway/registry.json".into(), registry::server_configuration(port)));
    }
    files.push((
        "etc/systemd/system/multi-user.target.d/slipway.conf".into(),
        wants(&units.join(" ")),
    ));
    files.extend(match spec.engine {
        Engine::Docker => docker(spec, record.has_containerd_image_store()),
        Engine::Podman | Engine::PodmanRootless => podman(spec),
        Engine::Containerd => containerd(spec),
    });
    files
}

/// Docker takes mirrors only for its own hub, and trusts `localhost` by itself.
fn docker(spec: &MachineSpec, has_containerd_store: bool) -> Vec<(String, String)> {
    let mirrors = spec.registry_mirrors.iter().filter(|(name, _)| name.0 == "docker.io");
    let urls: Vec<_> = mirrors.flat_map(|(_, urls)| &urls.0).collect();
    let plain: Vec<&str> =
        urls.iter().filter_map(|url| url.0.strip_prefix("http://")?.split('/').next()).collect();
    let mut settings = json!({
        "registry-mirrors": urls, "insecure-registries": plain, "host-gateway-ip": GATEWAY,
        "features": { "containerd-snapshotter": has_containerd_store },
    });
    // These need the classic store.
    if ["storage-driver", "userns-remap"].iter().any(|key| spec.docker.0.0.contains_key(*key)) {
        settings["features"]["containerd-snapshotter"] = false.into();
    }
    for (key, value) in spec.docker.0.iter() {
        match (&mut settings[key], value) {
            (Value::Array(ours), Value::Array(theirs)) => ours.extend(theirs.iter().cloned()),
            (Value::Object(ours), Value::Object(theirs)) => ours.extend(theirs.clone()),
            (ours, theirs) => *ours = theirs.clone(),
        }
    }
    // Docker does not use it, and its server's port would appear on the host.
    let no_cri = "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n\
                  [debug]\nlevel = \"warn\"\n";
    vec![
        ("etc/docker/daemon.json".into(), settings.to_string()),
        ("etc/containerd/config.toml".into(), no_cri.into()),
    ]
}

fn podman(spec: &MachineSpec) -> Vec<(String, String)> {
    let mut registries = String::from("unqualified-search-registries = [\"docker.io\"]\n");
    if let Some(port) = spec.registry {
        registries +=
            &format!("[[registry]]\nlocation = \"{}\"\ninsecure = true\n", registry::name(port));
    }
    for (name, urls) in spec.registry_mirrors.iter() {
        registries += &format!("[[registry]]\nlocation = {}\n", quoted(&name.0));
        for (scheme, location) in urls.0.iter().filter_map(|url| url.0.split_once("://")) {
            let (location, is_plain) = (quoted(location), scheme == "http");
            registries +=
                &format!("[[registry.mirror]]\nlocation = {location}\ninsecure = {is_plain}\n");
        }
    }
    // It would otherwise name the guest, not the user's host.
    let host = format!("[containers]\nhost_containers_internal_ip = \"{GATEWAY}\"\n");
    vec![
        ("etc/containers/registries.conf.d/slipway.conf".into(), registries),
        ("etc/containers/containers.conf.d/slipway-host.conf".into(), host),
    ]
}

fn containerd(spec: &MachineSpec) -> Vec<(String, String)> {
    let hosts = registry::containerd_hosts(spec).into_iter();
    let mut files: Vec<_> = hosts
        .map(|(name, text)| (format!("etc/containerd/certs.d/{name}/hosts.toml"), text))
        .collect();
    files.extend([
        (
            "etc/nerdctl/nerdctl.toml".into(),
            format!("cni_path = \"/usr/lib/cni\"\nhost_gateway_ip = \"{GATEWAY}\"\n"),
        ),
        (
            "etc/crictl.yaml".into(),
            format!("runtime-endpoint: unix://{}\n", spec.engine.service().socket),
        ),
    ]);
    files
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Backend;
    use crate::config::Settings;

    fn file(engine: &str, name: &str) -> String {
        let settings = format!(
            "engine: {engine}\nregistry: true\nregistry_mirrors:\n  Docker.IO: ['http://near.test:5000', \
             'https://far.test/hub/']\n  quay.io: https://quay.test\ndocker: {{insecure-registries: [own.test], debug: true, features: {{cdi: true}}}}"
        );
        let settings: Settings = crate::yaml::parse(settings.as_bytes(), 1000).unwrap().unwrap();
        guest_files(&Record::new(Backend::Kvm, settings.spec()))
            .into_iter()
            .find(|(path, _)| path.ends_with(name))
            .unwrap()
            .1
    }

    #[test]
    fn a_machine_keeps_the_image_store_that_it_was_made_with() {
        let store = |format: u32, settings: &str| {
            let settings: Settings = crate::yaml::parse(settings.as_bytes(), 99).unwrap().unwrap();
            let mut record = json!(Record::new(Backend::Kvm, settings.spec()));
            record["format"] = format.into();
            let files = guest_files(&serde_json::from_value(record).unwrap());
            files.iter().any(|(_, text)| text.contains(r#""containerd-snapshotter":true"#))
        };
        assert!(store(2, "{}") && !store(1, "{}") && !store(2, "docker: {userns-remap: default}"));
    }

    #[test]
    fn nerdctl_knows_the_host() {
        let settings: toml::Value = toml::from_str(&file("containerd", "nerdctl.toml")).unwrap();
        assert_eq!(settings["host_gateway_ip"].as_str(), Some("192.168.211.1"));
    }

    #[test]
    fn each_engine_gets_the_mirrors_in_its_own_format() {
        assert_eq!(
            file("docker", "daemon.json"),
            r#"{"registry-mirrors":["http://near.test:5000","https://far.test/hub"],"insecure-registries":["near.test:5000","own.test"],"host-gateway-ip":"192.168.211.1","features":{"containerd-snapshotter":true,"cdi":true},"debug":true}"#
        );
        let podman: toml::Value =
            toml::from_str(&file("podman", "registries.conf.d/slipway.conf")).unwrap();
        let expected = toml::toml! { registry = [
            { location = "localhost:5001", insecure = true },
            { location = "docker.io", mirror = [
                { location = "near.test:5000", insecure = true }, { location = "far.test/hub", insecure = false }] },
            { location = "quay.io", mirror = [{ location = "quay.test", insecure = false }] }]
        };
        assert_eq!(podman["registry"], expected["registry"]);
        assert!(
            file("containerd", "quay.io/hosts.toml").starts_with("[host.\"https://quay.test\"]")
        );
    }
}

//! The guest's files that start the chosen engine, and tell it of registries.

use super::{limits, registry};
use crate::engine;
use crate::store::Record;

/// Each file's path below the guest's root, and its contents.
pub fn guest_files(record: &Record) -> Vec<(String, String)> {
    let spec = &record.spec;
    let engine = engine::of(spec.engine);
    let mut units = vec![
        "slipway-agent.service",
        "slipway-ssh.socket",
        "slipway-swap.service",
        "slipway-images.socket",
        "slipway-packages.service",
        engine.units(),
    ];
    let mut files = [engine.configuration(record), limits::guest_files(spec.memory_bytes)].concat();
    if engine.features().has_docker_api {
        units.push("slipway-origins.service");
    }
    if engine.features().has_docker_api && !engine.features().is_rootless {
        units.push("slipway-engine.socket");
    }
    if let Some(port) = spec.registry {
        units.push("slipway-registry.service");
        files.push(("etc/slipway/registry.json".into(), registry::server_configuration(port)));
    }
    files.push((
        "etc/systemd/system/multi-user.target.d/slipway.conf".into(),
        super::wants(&units.join(" ")),
    ));
    files
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Settings;
    use crate::model::backend::Backend;

    fn file(engine: &str, name: &str) -> String {
        let settings = format!(
            "engine: {engine}\nregistry: true\nregistry_mirrors:\n  Docker.IO: ['http://near.test:5000', \
             'https://far.test/hub/']\n  quay.io: https://quay.test\ndocker: {{insecure-registries: [own.test], debug: true, features: {{cdi: true}}}}"
        );
        let settings: Settings =
            crate::platform::yaml::parse(settings.as_bytes(), 1000).unwrap().unwrap();
        guest_files(&Record::new(Backend::Kvm, settings.spec()))
            .into_iter()
            .find(|(path, _)| path.ends_with(name))
            .unwrap()
            .1
    }

    #[test]
    fn a_machine_keeps_the_image_store_that_it_was_made_with() {
        let store = |format: u32, settings: &str| {
            let settings: Settings =
                crate::platform::yaml::parse(settings.as_bytes(), 99).unwrap().unwrap();
            let mut record = json!(Record::new(Backend::Kvm, settings.spec()));
            record["format"] = format.into();
            let files = guest_files(&serde_json::from_value(record).unwrap());
            files.iter().any(|(_, text)| text.contains(r#""containerd-snapshotter":true"#))
        };
        assert!(store(2, "{}") && !store(1, "{}") && !store(2, "docker: {userns-remap: default}"));
    }

    #[test]
    fn logs_are_rotated_unless_their_driver_has_no_such_option() {
        let options = |docker: &str| {
            let settings: Settings =
                crate::platform::yaml::parse(docker.as_bytes(), 99).unwrap().unwrap();
            let files = guest_files(&Record::new(Backend::Kvm, settings.spec()));
            serde_json::from_str::<serde_json::Value>(&files[0].1).unwrap()["log-opts"].take()
        };
        assert_eq!(
            options("docker: {log-opts: {max-size: 1g}}"),
            json!({"max-size": "1g", "max-file": "3"})
        );
        assert_eq!(options("docker: {log-driver: json-file}")["max-size"], "10m");
        assert_eq!(options("docker: {log-driver: journald}"), json!(null));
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
            r#"{"registry-mirrors":["http://near.test:5000","https://far.test/hub"],"insecure-registries":["near.test:5000","own.test"],"features":{"containerd-snapshotter":true,"cdi":true},"host-gateway-ips":["192.168.211.1"],"log-opts":{"max-size":"10m","max-file":"3"},"debug":true}"#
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

//! What the user is told once a machine is running.

use slipway_vz::Mac;

use crate::cluster;
use crate::engine::{self, registry};
use crate::integrations::contexts::docker::DockerConfig;
use crate::integrations::contexts::kube::Kubeconfig;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};

pub fn announce(machine: &Machine, record: &Record, reporter: &Reporter) {
    let engine = engine::of(record.spec.engine);
    let is_ours = |context: &String| {
        record.clusters.keys().any(|name| cluster::context_name(machine, name) == *context)
    };
    let docker = DockerConfig::of_user()
        .and_then(|config| config.current())
        .ok()
        .filter(|_| engine.features().has_docker_api);
    let kubectl = Kubeconfig::of_user()
        .ok()
        .filter(|_| !record.clusters.is_empty())
        .map(|config| config.current().unwrap_or_default());
    let clients = match (docker == Some(machine.name()), kubectl.as_ref().is_some_and(is_ours)) {
        (true, false) => ", and docker points to it",
        (true, true) => ", and docker and kubectl point to it",
        (false, false) => "",
        (false, true) => ", and kubectl points to it",
    };
    reporter.say(&format!("{} is running on {}{clients}.", machine.name(), record.backend));
    if let Some(other) = docker.filter(|own| *own != machine.name()) {
        reporter.say(&format!(
            "docker stays on the context {other}; `docker context use {}` changes that.",
            machine.name()
        ));
    }
    if let Some((other, name)) =
        kubectl.filter(|own| !is_ours(own)).zip(record.clusters.keys().next())
    {
        let state = if other.is_empty() {
            "has no context".into()
        } else {
            format!("stays on the context {other}")
        };
        reporter.say(&format!(
            "kubectl {state}; `kubectl config use-context {}` changes that.",
            cluster::context_name(machine, name)
        ));
    }
    if !engine.features().follows_context {
        reporter.say(&format!(
            "For {} and kind, run `eval \"$({})\"`.",
            engine.client(),
            machine.command("env")
        ));
    }
    if let Some(port) = record.spec.registry {
        reporter.say(&format!("The registry is {}.", registry::name(port)));
    }
    if record.spec.rosetta
        && Mac::this().is_some_and(|mac| mac.is_apple_silicon && !mac.has_rosetta)
    {
        reporter.say(
            "note: amd64 images run faster after `softwareupdate --install-rosetta` and a restart \
             of the machine.",
        );
    }
    if record.spec.forward_agent && std::env::var_os("SSH_AUTH_SOCK").is_none() {
        reporter.say("warning: SSH_AUTH_SOCK is not set, so there is no SSH agent to forward.");
    }
    for variable in ["DOCKER_HOST", "DOCKER_CONTEXT"] {
        if std::env::var(variable).is_ok_and(|value| {
            ![String::new(), machine.docker_host(), machine.name()].contains(&value)
        }) {
            reporter.say(&format!(
                "warning: {variable} overrides that in this shell; run `eval \"$({})\"`.",
                machine.command("env")
            ));
        }
    }
}

//! What the user is told once a machine is running.

use slipway_vz::Mac;

use crate::engine::{self, registry};
use crate::integrations::clients;
use crate::integrations::contexts::docker::DockerConfig;
use crate::integrations::contexts::kube::Kubeconfig;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Request};

pub async fn announce(machine: &Machine, record: &Record, reporter: &Reporter) {
    let engine = engine::of(record.spec.engine);
    let is_ours = |context: &String| {
        record.clusters.keys().any(|name| machine.context_name(name) == *context)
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
    // With a read-only `config.json`, `up` has named another way.
    let can_switch = DockerConfig::of_user().is_ok_and(|config| config.can_switch_to(machine));
    if let Some(other) = docker.filter(|context| can_switch && *context != machine.name()) {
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
            machine.context_name(name)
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
    let names = control::ask(machine, Request::Status)
        .await
        .ok()
        .and_then(|own| own.names)
        .unwrap_or_default();
    let has_ingress = record.clusters.values().any(|own| own.ingress_image.is_some());
    match (names.url, names.error) {
        (Some(url), _) => {
            reporter.say(&format!("Containers are at {}.", url.replacen("//", "//NAME.", 1)));
            if has_ingress {
                reporter
                    .say(&format!("The ingress is at {}.", url.replacen("//slipway", "//HOST", 1)));
            }
        }
        (_, Some(cause)) => reporter.say(&format!("warning: names are not served: {cause}.")),
        _ if has_ingress && !machine.is_sandbox => reporter
            .say("warning: the ingress is reached by name, and `names` or `ports` turns that off."),
        _ => {}
    }
    let needed =
        [("docker", engine.features().follows_context), ("kubectl", !record.clusters.is_empty())];
    for (client, _) in needed
        .into_iter()
        .filter(|(client, is_needed)| *is_needed && !clients::is_on_the_path(client))
    {
        reporter.say(&format!(
            "note: {client} is not on your path; `slipway tools install` fetches it."
        ));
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

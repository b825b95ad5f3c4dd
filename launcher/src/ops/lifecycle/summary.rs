//! What the user is told once a machine is running.

use slipway_vz::Mac;

use crate::engine::{self, registry};
use crate::integrations::clients;
use crate::integrations::contexts::docker::DockerConfig;
use crate::integrations::contexts::kube::Kubeconfig;
use crate::ops::Slipway;
use crate::platform::reporter::Reporter;
use crate::store::{Machine, Record};
use crate::supervisor::control::{self, Request};

/// Returns the clients that the machine needs and the user lacks. A new machine needs docker.
pub fn missing_clients(record: Option<&Record>) -> Vec<&'static str> {
    let mut missing = Vec::new();
    if record.is_none_or(|record| engine::of(record.spec.engine).features().follows_context) {
        missing.push("docker");
    }
    if record.is_some_and(|record| !record.clusters.is_empty()) {
        missing.push("kubectl");
    }
    missing.retain(|client| !clients::is_on_the_path(client));
    missing
}

/// `context` is the kubectl context of the machine's first cluster, if it has one.
fn next_steps(client: &str, context: Option<&str>, command: impl Fn(&str) -> String) -> String {
    let kubernetes = match context {
        Some(context) => (format!("kubectl --context {context} get nodes"), "See the cluster"),
        None => (command("up --kubernetes"), "Add a Kubernetes cluster"),
    };
    let steps = [
        (format!("{client} run --rm hello-world"), "Run a container"),
        kubernetes,
        (command("dashboard"), "Open the web dashboard"),
        (command("down"), "Stop the machine, and keep its data"),
    ];
    let width = steps.iter().map(|(line, _)| line.len()).max().unwrap_or(0);
    let lines = steps.map(|(line, purpose)| format!("  {line:width$}  # {purpose}"));
    format!("Try next:\n{}", lines.join("\n"))
}

impl Slipway {
    /// Whether the machine has never booted.
    pub fn is_new(&self) -> bool {
        let record = Record::load(&self.machine);
        record.is_ok_and(|record| record.is_none_or(|record| !record.has_booted))
    }

    /// Tells the observer a few commands to try, after the machine's first start.
    pub fn suggest_next_steps(&self) {
        let machine = &self.machine;
        let Ok(Some(record)) = Record::load(machine) else { return };
        let context = record.clusters.keys().next().map(|name| machine.context_name(name));
        let client = engine::of(record.spec.engine).client();
        let text = next_steps(client, context.as_deref(), |words| machine.command(words));
        self.reporter.say(&text);
    }
}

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
    // With a read-only `config.json`, `up` has already suggested `slipway env`.
    let can_switch = DockerConfig::of_user().is_ok_and(|config| config.can_switch_to(machine));
    if let Some(other) = docker.filter(|context| can_switch && *context != machine.name()) {
        reporter.say(&format!(
            "docker stays on the context {other}; `docker context use {}` changes that.",
            machine.name()
        ));
    }
    if let Some((other, name)) =
        kubectl.filter(|context| !is_ours(context)).zip(record.clusters.keys().next())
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
    for (name, _) in record.clusters.iter().filter(|(_, cluster)| cluster.is_complete) {
        let context = machine.context_name(name);
        reporter.say(&format!("The cluster {name} has the kubectl context {context}."));
    }
    if let Some(port) = record.spec.registry {
        reporter.say(&format!("The registry is {}.", registry::name(port)));
    }
    let names = control::ask(machine, Request::Status)
        .await
        .ok()
        .and_then(|status| status.names)
        .unwrap_or_default();
    let has_ingress =
        record.clusters.values().any(|cluster| cluster.addons.ingress_image.is_some());
    match (names.url, names.error) {
        (Some(url), _) => {
            reporter.say(&format!("Containers are at {}.", url.replacen("//", "//NAME.", 1)));
            if has_ingress {
                reporter
                    .say(&format!("The ingress is at {}.", url.replacen("//slipway", "//HOST", 1)));
            }
        }
        (_, Some(cause)) => reporter.say(&format!("warning: names are not served: {cause}.")),
        _ if has_ingress && !machine.policy.is_temporary => reporter
            .say("warning: the ingress is reached by name, and `names` or `ports` turns that off."),
        _ => {}
    }
    for client in missing_clients(Some(record)) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_steps_fit_the_engine_the_cluster_and_the_profile() {
        let command = |words: &str| format!("slipway --profile work {words}");
        let text = next_steps("podman", None, command);
        assert!(text.contains("podman run") && text.contains("--profile work up --kubernetes"));
        let text = next_steps("docker", Some("slipway-work"), command);
        assert!(text.contains("kubectl --context slipway-work get nodes"));
        assert!(!text.contains("up --kubernetes"));
    }
}

//! How a cluster's nodes come by images: loaded into them, or from registries.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use slipway_images::Progress;

use super::Clusters;
use crate::agent::Input;
use crate::config::Loadable;
use crate::config::cluster::containerd_patches::{self, HOSTS_DIRECTORY};
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::engine::registry;
use crate::model::text;

/// With an image's name in $3 it saves that; otherwise it reads an archive, packed or not. kind
/// demands every platform that an image lists, of which containerd's store may have only one.
const LOAD: &str = r#"archive=$(mktemp); trap 'rm -f "$archive"' EXIT
    if [[ -n $3 ]]; then "$2" save "$3"; else gzip -dcf; fi >"$archive"
    answer=$(kind load image-archive --name "$1" "$archive" 2>&1) && exit
    [[ $answer == *'content digest'*'not found'* ]] || { echo "$answer" >&2; exit 1; }
    for node in $(kind get nodes --name "$1" | grep -v external-load-balancer); do
        "$2" exec -i "$node" ctr --namespace k8s.io images import --digests - <"$archive"
    done"#;

type Hosts = BTreeMap<String, String>;

/// A script that takes a node from the `known` files of registries to the `wanted` ones.
pub(super) fn hosts_script(known: &Hosts, wanted: &Hosts) -> String {
    let place = |registry: &str| text::shell_word(&format!("{HOSTS_DIRECTORY}/{registry}"));
    let removals = known.keys().map(|registry| format!("rm -f {}/hosts.toml\n", place(registry)));
    let writes = wanted.iter().map(|(registry, hosts)| {
        let place = place(registry);
        let hosts = text::shell_word(hosts);
        format!("mkdir -p {place}; printf %s {hosts} >{place}/hosts.toml\n")
    });
    // A directory that the kind configuration mounts there is the user's.
    let guard =
        String::from("! grep -qE ' /etc/containerd(/certs.d[^ ]*)? ' /proc/mounts || exit 0\n");
    [guard].into_iter().chain(removals).chain(writes).collect()
}

impl Clusters<'_> {
    pub async fn load(&self, name: &Name, item: &Loadable) -> Result<()> {
        let engine = self.api.engine;
        let (image, input) = match item {
            Loadable::Archive(path) => ("", Input::file(path, self.reporter).await?),
            Loadable::Image(image) => {
                ensure!(
                    self.api.has_image(&image.0).await?,
                    "the engine has no image {image}, and there is no such file; build or pull it first"
                );
                (image.0.as_str(), Input::text(""))
            }
        };
        self.reporter.step(&format!("Loading {item} into the cluster {name}"));
        let load = engine.script(LOAD, &[&name.0, engine.client(), image]);
        let hint = match item {
            Loadable::Archive(_) => "an archive must be one that `docker save` writes",
            Loadable::Image(_) => "check that the nodes run and have room, and try again",
        };
        (self.api.agent.feed(load, input).await.map(drop))
            .with_context(|| format!("cannot load {item}; {hint}"))
    }

    /// Loads what the settings list, unless the nodes have had it with these contents.
    pub(super) async fn load_planned(&mut self, plan: &Plan) -> Result<()> {
        for item in &plan.load {
            let contents = match item {
                Loadable::Image(name) => {
                    self.api.provide(&mut self.record.loaded, item, self.reporter).await?;
                    self.api.image_id(&name.0).await?
                }
                Loadable::Archive(path) => slipway_images::sha256_of_file(path).ok(),
            };
            if !self
                .record
                .clusters
                .get(&plan.name)
                .is_some_and(|own| own.loaded.has(item, &contents))
            {
                self.load(&plan.name, item).await?;
                self.update(&plan.name, |cluster| cluster.loaded.add(item, contents))?;
            }
        }
        Ok(())
    }

    /// Of the cluster's kind configuration and of the machine's settings.
    pub(super) fn wanted_hosts(&self, name: &Name) -> Hosts {
        let configured = self.record.clusters.get(name).map(|own| own.configured_hosts.clone());
        let of_machine = registry::containerd_hosts(&self.record.spec);
        containerd_patches::merge_hosts(configured.unwrap_or_default(), of_machine)
    }

    /// Tells the nodes of the machine's registry and mirrors, unless they know.
    pub(super) async fn configure_registries(&mut self, name: &Name) -> Result<()> {
        let engine = self.api.engine;
        let wanted = self.wanted_hosts(name);
        let known = self
            .record
            .clusters
            .get(name)
            .map(|cluster| cluster.registry_hosts.clone())
            .unwrap_or_default();
        if known == wanted {
            return Ok(());
        }
        self.reporter.step(&format!("Telling the cluster {name} of the registries"));
        let script = hosts_script(&known, &wanted);
        let nodes = self.nodes_of(name).await?;
        for node in nodes.iter().filter(|node| node.is_node()) {
            let write = engine.client_command(&["exec", &node.name, "sh", "-ec", &script]);
            self.api.agent.run(write).await?;
        }
        if let Some(node) = nodes.iter().find(|node| node.role() == Some("control-plane")) {
            // Where tools such as Tilt look for a local registry.
            let hosting = self
                .record
                .spec
                .registry
                .map(|port| format!("host: \"{}\"\n", registry::name(port)));
            let map = json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": { "name": "local-registry-hosting", "namespace": "kube-public" },
                "data": { "localRegistryHosting.v1": hosting },
            });
            let verb = if hosting.is_some() {
                ["apply", "--validate=false"]
            } else {
                ["delete", "--ignore-not-found"]
            };
            let kubectl = [
                "exec",
                "-i",
                &node.name,
                "kubectl",
                "--kubeconfig=/etc/kubernetes/admin.conf",
                "--filename=-",
            ];
            let command = engine.client_command(&[&kubectl[..], &verb].concat());
            self.api.agent.feed(command, Input::text(&map.to_string())).await?;
        }
        self.update(name, |cluster| cluster.registry_hosts = wanted)
    }
}

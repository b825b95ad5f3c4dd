//! How a cluster's nodes come by images: loaded into them, or from registries.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use slipway_images::Progress;

use super::{Clusters, Plan, is_node, role};
use crate::agent::Input;
use crate::config::Loadable;
use crate::config::values::Name;
use crate::registry;

/// With an image's name in $3 it saves that; otherwise it reads an archive, packed or not.
const LOAD: &str = r#"archive=$(mktemp); trap 'rm -f "$archive"' EXIT
    if [[ -n $3 ]]; then "$2" save "$3"; else gzip -dcf; fi >"$archive"
    kind load image-archive --name "$1" "$archive""#;

/// Takes pairs of a registry and its `hosts.toml`, and removes the file for an empty one.
const WRITE_HOSTS: &str = r#"while [ $# -gt 0 ]; do
        place=/etc/containerd/certs.d/$1
        if [ -n "$2" ]; then mkdir -p "$place" && printf %s "$2" >"$place/hosts.toml"; else rm -f "$place/hosts.toml"; fi
        shift 2
    done"#;

impl Clusters<'_> {
    pub async fn load(&self, name: &Name, item: &Loadable) -> Result<()> {
        let engine = self.api.engine;
        let (image, input) = match item {
            Loadable::Archive(path) => ("", Input::file(path, self.ui).await?),
            Loadable::Image(image) => {
                ensure!(
                    self.api.has_image(&image.0).await?,
                    "the engine has no image {image}, and there is no such file; build or pull it first"
                );
                (image.0.as_str(), Input::text(""))
            }
        };
        self.ui.step(&format!("Loading {item} into the cluster {name}"));
        let load = engine.script(LOAD, &[&name.0, engine.client(), image]);
        let cure = match item {
            Loadable::Archive(_) => "an archive must be one that `docker save` writes",
            Loadable::Image(_) => "check that the nodes run and have room, and try again",
        };
        (self.api.agent.feed(load, input).await.map(drop))
            .with_context(|| format!("cannot load {item}; {cure}"))
    }

    /// Loads what the settings list, unless that has been done.
    pub(super) async fn load_planned(&mut self, plan: &Plan) -> Result<()> {
        for item in &plan.load {
            if self
                .record
                .clusters
                .get(&plan.name)
                .is_some_and(|cluster| cluster.loaded.contains(item))
            {
                continue;
            }
            if matches!(item, Loadable::Image(_)) {
                self.api.load(item, self.ui).await?;
            }
            self.load(&plan.name, item).await?;
            self.update(&plan.name, |cluster| cluster.loaded.push(item.clone()))?;
        }
        Ok(())
    }

    /// Tells the nodes of the machine's registry and mirrors, unless they know.
    pub(super) async fn configure_registries(&mut self, name: &Name) -> Result<()> {
        let (engine, wanted) = (self.api.engine, registry::containerd_hosts(&self.record.spec));
        let known = self
            .record
            .clusters
            .get(name)
            .map(|cluster| cluster.registry_hosts.clone())
            .unwrap_or_default();
        if known == wanted {
            return Ok(());
        }
        self.ui.step(&format!("Telling the cluster {name} of the registries"));
        let removed = known.keys().map(|registry| [registry.as_str(), ""]);
        let pairs: Vec<&str> = removed
            .chain(wanted.iter().map(|(registry, text)| [registry.as_str(), text]))
            .flatten()
            .collect();
        let nodes = self.nodes_of(name).await?;
        for node in nodes.iter().filter(|node| is_node(node)) {
            let write =
                [&["exec", &node.name, "sh", "-ec", WRITE_HOSTS, "slipway"], &pairs[..]].concat();
            self.api.agent.run(engine.client_command(&write)).await?;
        }
        if let Some(node) = nodes.iter().find(|node| role(node) == Some("control-plane")) {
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

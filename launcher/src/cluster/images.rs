//! How a cluster's nodes get images: loaded directly, or pulled from registries.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use slipway_guest::boot::ADDRESS_FOR_NODES;
use slipway_guest::images::{
    CACHE_HEADER, ENGINE_HEADER, NEXT_HEADER, OWN_REGISTRY, PORT, TOKEN_HEADER,
};
use slipway_images::Progress;

use super::{APPLY, Clusters, DELETE};
use crate::agent::Input;
use crate::config::cluster::containerd_patches::{self, ANY_REGISTRY, HOSTS_DIRECTORY};
use crate::config::cluster::plan::Plan;
use crate::config::values::Name;
use crate::config::{Loadable, MachineSpec};
use crate::engine::registry;
use crate::model::error::{ErrorCode, Failure};
use crate::model::text;
use crate::store::{ClusterRecord, Keys};

/// Loads the engine's image $3, or else a plain or gzipped archive from standard input. kind
/// demands every platform that an image lists, of which containerd's store may have only one.
const LOAD: &str = r#"archive=$(mktemp); trap 'rm -f "$archive"' EXIT
    if [[ -n $3 ]]; then "$2" save "$3"; else gzip -dcf; fi >"$archive"
    answer=$(kind load image-archive --name "$1" "$archive" 2>&1) && exit
    [[ $answer == *'content digest'*'not found'* ]] || { echo "$answer" >&2; exit 1; }
    for node in $(kind get nodes --name "$1" | grep -v external-load-balancer); do
        "$2" exec -i "$node" ctr --namespace k8s.io images import --digests - <"$archive"
    done"#;

type Hosts = BTreeMap<String, String>;

/// Returns a script that replaces a node's `known` `hosts.toml` files with the `wanted` ones.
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

/// The API URL of the first host in a `hosts.toml`. `None` if that host needs TLS settings, which a
/// redirect would lose.
fn first_api(entries: &str) -> Option<String> {
    let Some(first) = entries.split("\n[").next().filter(|table| !table.is_empty()) else {
        return Some(OWN_REGISTRY.into());
    };
    let file: Value = toml::from_str(first).ok()?;
    let (url, settings) = file["host"].as_object()?.iter().next()?;
    let url = url.trim_end_matches('/');
    let is_whole = settings["override_path"] == true || url.ends_with("/v2");
    let has_own_tls = ["ca", "client", "skip_verify"].iter().any(|key| !settings[key].is_null());
    (!has_own_tls).then(|| if is_whole { url.into() } else { format!("{url}/v2") })
}

/// Builds each registry's `hosts.toml`. The order is the guest's registry, the kind configuration's
/// mirrors, then the machine's mirrors.
fn hosts_of(cluster: &ClusterRecord, spec: &MachineSpec, token: &str) -> Hosts {
    let configured = &cluster.configured_hosts;
    let mut hosts =
        containerd_patches::merge_hosts(configured.clone(), registry::containerd_hosts(spec));
    hosts.entry(ANY_REGISTRY.into()).or_default();
    // The local registry is in the guest already, and what was pushed there must win.
    let local = spec.registry.map(registry::name);
    for (name, entries) in hosts.iter_mut().filter(|(name, _)| Some(*name) != local.as_ref()) {
        // The cache could not reach a mirror that only the nodes know.
        let is_cached = cluster.has_image_cache
            && !configured.contains_key(name)
            && !configured.contains_key(ANY_REGISTRY);
        let wishes = [(ENGINE_HEADER, cluster.has_engine_images), (CACHE_HEADER, is_cached)];
        let wishes: String = wishes
            .iter()
            .filter(|(_, is_wanted)| *is_wanted)
            .map(|(header, _)| format!(", {header} = \"1\""))
            .collect();
        if !wishes.is_empty() {
            let next = first_api(entries)
                .map(|url| format!(", {NEXT_HEADER} = {}", text::toml_string(&url)));
            let next = next.unwrap_or_default();
            // The node's image service reads the token from this line too.
            *entries = format!(
                "[host.\"http://{ADDRESS_FOR_NODES}:{PORT}\"]\ncapabilities = [\"pull\", \"resolve\"]\n\
                 header = {{ {TOKEN_HEADER} = \"{token}\"{wishes}{next} }}\n{entries}"
            );
        }
    }
    hosts.retain(|name, entries| !entries.is_empty() || configured.contains_key(name));
    hosts
}

/// Whether `hosts` has Slipway's local registry. A `localhost` registry from a kind configuration
/// does not count.
fn has_local_registry(hosts: &Hosts) -> bool {
    hosts.iter().any(|(name, entries)| {
        let port = name.strip_prefix("localhost:");
        port.is_some_and(|port| entries.contains(&format!("\"http://{ADDRESS_FOR_NODES}:{port}\"")))
    })
}

impl Clusters<'_> {
    pub async fn load(&self, name: &Name, loadable: &Loadable) -> Result<()> {
        let engine = self.api.engine;
        let (image, input) = match loadable {
            Loadable::Archive(path) => ("", Input::file(path, self.reporter).await?),
            Loadable::Image(image) => {
                ensure!(
                    self.api.has_image(&image.0).await?,
                    Failure::new(
                        ErrorCode::NoImage,
                        format!("the engine has no image {image}, and there is no such file"),
                        "build or pull it first"
                    )
                );
                (image.0.as_str(), Input::text(""))
            }
        };
        self.reporter.step(&format!("Loading {loadable} into the cluster {name}"));
        let load = engine.script(LOAD, &[&name.0, engine.client(), image]);
        let hint = match loadable {
            Loadable::Archive(_) => "an archive must be one that `docker save` writes",
            Loadable::Image(_) => {
                "check that the nodes are running and have free disk space, and try again"
            }
        };
        (self.api.agent.feed(load, input).await.map(drop))
            .with_context(|| format!("cannot load {loadable}; {hint}"))
    }

    /// Loads the images in the settings, except those already loaded with the same contents.
    pub(super) async fn load_planned(&mut self, plan: &Plan) -> Result<()> {
        for loadable in &plan.load {
            let contents = match loadable {
                Loadable::Image(name) => {
                    self.api.provide(&mut self.record.loaded, loadable, self.reporter).await?;
                    self.api.image_id(&name.0).await?
                }
                Loadable::Archive(path) => slipway_images::sha256_of_file(path).ok(),
            };
            if !self
                .record
                .clusters
                .get(&plan.name)
                .is_some_and(|cluster| cluster.loaded.has(loadable, &contents))
            {
                self.load(&plan.name, loadable).await?;
                self.update(&plan.name, |cluster| cluster.loaded.add(loadable, contents))?;
                self.update_agent().await?;
            }
        }
        Ok(())
    }

    pub(super) fn wanted_hosts(&self, name: &Name) -> Result<Hosts> {
        let cluster = self.record.clusters.get(name).cloned().unwrap_or_default();
        Ok(hosts_of(&cluster, &self.record.spec, &Keys::of(self.machine)?.image_token()?))
    }

    /// Configures the machine's registry and mirrors on the nodes, if they have changed.
    pub(super) async fn configure_registries(&mut self, name: &Name) -> Result<()> {
        let engine = self.api.engine;
        let wanted = self.wanted_hosts(name)?;
        let known = self
            .record
            .clusters
            .get(name)
            .map(|cluster| cluster.registry_hosts.clone())
            .unwrap_or_default();
        if known == wanted {
            return Ok(());
        }
        self.reporter.step(&format!("Configuring registries in the cluster {name}"));
        let script = hosts_script(&known, &wanted);
        let nodes = self.nodes_of(name).await?;
        for node in nodes.iter().filter(|node| node.is_node()) {
            let write = engine.client_command(&["exec", &node.name, "sh", "-ec", &script]);
            self.api.agent.run(write).await?;
        }
        let local = self.record.spec.registry.map(registry::name);
        if local.is_some() || has_local_registry(&known) {
            // Tools such as Tilt find the local registry through this ConfigMap.
            let hosting = local.map(|name| format!("host: \"{name}\"\n"));
            let map = json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": { "name": "local-registry-hosting", "namespace": "kube-public" },
                "data": { "localRegistryHosting.v1": hosting },
            });
            let verb = if hosting.is_some() { APPLY } else { DELETE };
            self.kubectl(name, verb, Input::text(&map.to_string())).await?;
        }
        self.update(name, |cluster| cluster.registry_hosts = wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    /// Each registry's hosts in order, with the features requested from the guest's registry.
    fn order(cluster: &ClusterRecord) -> Vec<String> {
        let settings = b"{registry: true, registry_mirrors: {quay.io: 'http://near'}}";
        let settings: Settings = crate::platform::yaml::parse(settings, 99).unwrap().unwrap();
        let show = |(name, text): (String, String)| {
            let file: serde_json::Value = toml::from_str(&text).unwrap();
            let host = |(url, settings): (&String, &serde_json::Value)| match settings["header"]
                .as_object()
            {
                Some(headers) => {
                    let has = |name: &&str| headers.contains_key(&format!("x-slipway-{name}"));
                    let wishes: Vec<&str> = ["cache", "engine"].into_iter().filter(has).collect();
                    assert_eq!(headers[TOKEN_HEADER], "secret");
                    format!(
                        "{}>{}",
                        wishes.join("+"),
                        settings["header"][NEXT_HEADER].as_str().unwrap_or("none")
                    )
                }
                None => url.clone(),
            };
            let mut hosts: Vec<_> = file["host"].as_object().unwrap().iter().collect();
            hosts.sort_by_key(|(url, _)| text.find(*url));
            format!("{name} {}", hosts.into_iter().map(host).collect::<Vec<_>>().join(" "))
        };
        hosts_of(cluster, &settings.spec(), "secret").into_iter().map(show).collect()
    }

    #[test]
    fn a_kind_files_own_local_registry_is_not_taken_for_ours() {
        let mut cluster = ClusterRecord { has_engine_images: true, ..ClusterRecord::default() };
        cluster
            .configured_hosts
            .insert("localhost:5001".into(), "[host.\"http://own:5001\"]\n".into());
        let mut spec = Settings::default().spec();
        assert!(!has_local_registry(&hosts_of(&cluster, &spec, "secret")));
        spec.registry = Some(5001);
        assert!(has_local_registry(&hosts_of(&cluster, &spec, "secret")));
    }

    #[test]
    fn the_guest_is_asked_first_and_a_cluster_of_an_earlier_release_stays_as_it_is() {
        let local = "localhost:5001 http://192.168.211.3:5001";
        let mut cluster = ClusterRecord::default();
        assert_eq!(order(&cluster), [local, "quay.io http://near"]);
        (cluster.has_engine_images, cluster.has_image_cache) = (true, true);
        cluster.configured_hosts.insert("own.test".into(), "[host.\"http://own\"]\n".into());
        for (name, setting) in [("path.test", "override_path"), ("tls.test", "skip_verify")] {
            let hosts = format!("[host.\"https://a/b\"]\n{setting} = true\n[host.\"https://c\"]\n");
            cluster.configured_hosts.insert(name.into(), hosts);
        }
        assert_eq!(
            order(&cluster),
            [
                "_default cache+engine>registry",
                local,
                "own.test engine>http://own/v2 http://own",
                "path.test engine>https://a/b https://a/b https://c",
                "quay.io cache+engine>http://near/v2 http://near",
                "tls.test engine>none https://a/b https://c"
            ]
        );
    }
}

//! Rewrites the containerd patches of a kind configuration. Many patches set `registry.mirrors`,
//! and containerd does not start with both that and a directory of `hosts.toml` files. So those
//! mirrors are converted to `hosts.toml` files, and the directory is always set.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Map, Value, json};

use crate::config::values::RegistryName;
use crate::model::text::toml_string;

pub const HOSTS_DIRECTORY: &str = "/etc/containerd/certs.d";
/// The plugins with a `registry` section, in version 2 of containerd's config and in later
/// versions.
const PLUGINS: [&str; 2] = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images"];
/// The directory for the registries that have none of their own.
pub const ANY_REGISTRY: &str = "_default";

/// What has been taken out of the patches.
#[derive(Default)]
struct Taken {
    /// The list of endpoints for each registry.
    mirrors: Map<String, Value>,
    /// The TLS settings for each host.
    tls: Map<String, Value>,
    directories: Vec<String>,
}

/// A missing scheme is filled in as containerd does it.
fn with_scheme(endpoint: &str) -> String {
    if endpoint.contains("://") {
        return endpoint.into();
    }
    let address = endpoint.parse::<ureq::http::Uri>().ok();
    let is_local = address.as_ref().and_then(|uri| uri.host()).is_some_and(|host| {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
    });
    format!("{}://{endpoint}", if is_local { "http" } else { "https" })
}

impl Taken {
    fn take_from(&mut self, registry: &mut Map<String, Value>) {
        if let Some(Value::Object(mirrors)) = registry.remove("mirrors") {
            self.mirrors.extend(
                mirrors.into_iter().map(|(name, mirror)| (name, mirror["endpoint"].clone())),
            );
        }
        let configs = registry.get_mut("configs").and_then(Value::as_object_mut);
        for (host, config) in configs.into_iter().flatten() {
            let tls = config.as_object_mut().and_then(|config| config.remove("tls"));
            self.tls.extend(tls.map(|tls| (host.clone(), tls)));
        }
        if let Some(Value::String(list)) = registry.remove("config_path") {
            self.directories = list.split_terminator(':').map(String::from).collect();
        }
    }

    fn host_entry(&self, endpoint: &str) -> String {
        let url = with_scheme(endpoint);
        let (host, path) = url
            .split_once("://")
            .map_or(("", ""), |(_, rest)| rest.split_once('/').unwrap_or((rest, "")));
        let tls = self.tls.get(host).unwrap_or(&Value::Null);
        let client = tls["cert_file"].as_str().zip(tls["key_file"].as_str());
        let settings = [
            // An endpoint's path is that of the API itself.
            ("override_path", (!path.is_empty()).then_some(json!(true))),
            ("skip_verify", tls.get("insecure_skip_verify").cloned()),
            ("ca", tls.get("ca_file").cloned()),
            ("client", client.map(|pair| json!([pair]))),
        ];
        let lines =
            settings.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)));
        format!(
            "[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n{}",
            toml_string(&url),
            lines.collect::<String>()
        )
    }

    fn hosts(&self) -> Result<BTreeMap<String, String>, String> {
        let mut hosts = BTreeMap::new();
        for name in self.mirrors.keys().chain(self.tls.keys()) {
            let endpoints =
                self.mirrors.get(name).or(self.mirrors.get("*")).and_then(Value::as_array);
            let endpoints = endpoints.into_iter().flatten().filter_map(Value::as_str);
            let itself = self.tls.contains_key(name).then(|| format!("https://{name}"));
            let entries =
                endpoints.chain(itself.as_deref()).map(|endpoint| self.host_entry(endpoint));
            let directory = match name.as_str() {
                "*" => ANY_REGISTRY.into(),
                name => name.parse::<RegistryName>()?.0,
            };
            hosts.insert(directory, entries.fold(String::new(), |all, entry| joined(all, &entry)));
        }
        Ok(hosts)
    }
}

/// Rewrites `patches`, and returns each registry's `hosts.toml`.
pub fn take_mirrors(patches: &mut Vec<Value>) -> Result<BTreeMap<String, String>, String> {
    let mut taken = Taken::default();
    for patch in patches.iter_mut() {
        let text = patch.as_str().ok_or("each patch must be TOML as text, after `- |`")?;
        let given: Value = toml::from_str(text).map_err(|error| error.to_string())?;
        let mut settings = given.clone();
        for plugin in PLUGINS {
            let registry = settings.pointer_mut(&format!("/plugins/{plugin}/registry"));
            if let Some(Value::Object(registry)) = registry {
                taken.take_from(registry);
            }
        }
        if settings != given {
            *patch = toml::to_string(&settings).map_err(|error| error.to_string())?.into();
        }
    }
    if !taken.directories.iter().any(|directory| directory.trim_end_matches('/') == HOSTS_DIRECTORY)
    {
        taken.directories.push(HOSTS_DIRECTORY.into());
    }
    let list = toml_string(&taken.directories.join(":"));
    let section = |plugin| format!("[plugins.\"{plugin}\".registry]\nconfig_path = {list}\n");
    patches.push(PLUGINS.map(section).concat().into());
    taken.hosts()
}

/// Appends the hosts of `second` that `first` lacks, because TOML forbids duplicate tables.
fn joined(mut first: String, second: &str) -> String {
    let mut is_new = false;
    for line in second.split_inclusive('\n') {
        if line.starts_with('[') {
            is_new = !first.contains(line);
        }
        if is_new {
            first.push_str(line);
        }
    }
    first
}

/// A kind file's hosts are tried before those of the machine's settings.
pub fn merge_hosts(
    mut configured: BTreeMap<String, String>,
    of_machine: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let for_any = configured.get(ANY_REGISTRY).cloned().unwrap_or_default();
    for (registry, hosts) in of_machine {
        let first = configured.remove(&registry).unwrap_or_else(|| for_any.clone());
        configured.insert(registry, joined(first, &hosts));
    }
    configured
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `Plan::needs_containerd_patched` counts on this.
    #[test]
    fn an_assembled_node_reads_the_hosts_directory_unpatched() {
        let settings = include_str!("../../../../images/recipes/node/files/containerd.toml");
        assert!(settings.contains(&format!("config_path = \"{HOSTS_DIRECTORY}\"")));
    }

    const REGISTRY: &str = "plugins.\"io.containerd.grpc.v1.cri\".registry";

    fn take(patch: &str) -> (Vec<Value>, BTreeMap<String, String>) {
        let mut patches = vec![patch.replace("REGISTRY", REGISTRY).into()];
        let hosts = take_mirrors(&mut patches).unwrap();
        (
            patches.iter().map(|patch| toml::from_str(patch.as_str().unwrap()).unwrap()).collect(),
            hosts,
        )
    }

    fn parsed(hosts: &str) -> Value {
        toml::from_str::<Value>(hosts).unwrap()["host"].take()
    }

    #[test]
    fn mirrors_and_their_tls_become_hosts_and_all_else_stays() {
        let (patches, hosts) = take(
            "[REGISTRY.mirrors.'localhost:5000']\nendpoint = ['http://kind-registry:5000', 'localhost:1']
            [REGISTRY.mirrors.'*']\nendpoint = ['near.test/v2/hub']
            [REGISTRY.configs.'near.test'.tls]\ninsecure_skip_verify = true
            [REGISTRY.configs.'near.test'.auth]\nusername = 'me'",
        );
        let registry = |patch: &Value| patch["plugins"][PLUGINS[0]]["registry"].clone();
        assert_eq!(
            registry(&patches[0]),
            json!({"configs": {"near.test": {"auth": {"username": "me"}}}})
        );
        assert_eq!(registry(&patches[1]), json!({"config_path": HOSTS_DIRECTORY}));
        let pulls = json!({"capabilities": ["pull", "resolve"]});
        assert_eq!(
            parsed(&hosts["localhost:5000"]),
            json!({"http://kind-registry:5000": pulls, "http://localhost:1": pulls})
        );
        assert_eq!(
            parsed(&hosts["_default"])["https://near.test/v2/hub"],
            json!({"capabilities": ["pull", "resolve"], "override_path": true, "skip_verify": true})
        );
        assert_eq!(parsed(&hosts["near.test"])["https://near.test"]["skip_verify"], true);
    }

    #[test]
    fn a_directory_of_the_users_own_comes_first() {
        let (patches, hosts) = take("[REGISTRY]\nconfig_path = '/own'");
        let list = &patches[1]["plugins"][PLUGINS[1]]["registry"]["config_path"];
        assert_eq!((list.as_str(), hosts.len()), (Some("/own:/etc/containerd/certs.d"), 0));
    }

    #[test]
    fn the_machines_mirrors_follow_the_files_and_none_comes_twice() {
        let configured =
            take("[REGISTRY.mirrors.'docker.io']\nendpoint = ['https://b', 'https://b']").1;
        let of_machine =
            [("docker.io".into(), "[host.\"https://b\"]\nx = 1\n[host.\"https://a\"]\n".into())];
        assert_eq!(
            merge_hosts(configured, of_machine.into())["docker.io"],
            "[host.\"https://b\"]\ncapabilities = [\"pull\", \"resolve\"]\n[host.\"https://a\"]\n"
        );
    }

    #[test]
    fn a_name_that_is_a_path_is_refused() {
        let mut patches = vec![format!("[{REGISTRY}.mirrors.'../x']").into()];
        assert!(take_mirrors(&mut patches).unwrap_err().contains("not a registry's name"));
    }
}

//! The user's kubeconfig.

mod lock;
mod namespaces;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use self::lock::KubeconfigLock;
use self::namespaces::Namespaces;
use super::{Mark, Switch};
use crate::config::cluster::credentials::Credentials;
use crate::config::values::Name;
use crate::model::error::{ErrorCode, Failure};
use crate::platform::{files, paths, yaml};
use crate::store::Machine;

const MAX_BYTES: usize = 64 << 20;
const CURRENT: &str = "current-context";
/// Each list, and the key under which its entries have their contents.
const LISTS: [(&str, &str); 3] =
    [("clusters", "cluster"), ("users", "user"), ("contexts", "context")];

/// kind gives its entries this prefix. Tilt takes it as the sign of a local cluster, and passes the
/// rest to `kind load`.
const KIND_PREFIX: &str = "kind-";

/// A cluster's context, with its user and its server.
pub struct Entry {
    /// The name of the context and of the user.
    name: String,
    /// The name of the cluster's entry, unless another cluster has it.
    name_by_kind: String,
    credentials: Credentials,
}

impl Entry {
    pub fn of(machine: &Machine, cluster: &Name, credentials: Credentials) -> Self {
        let name_by_kind = format!("{KIND_PREFIX}{cluster}");
        Self { name: machine.context_name(cluster), name_by_kind, credentials }
    }
}

/// The context that one of the machine's entries belongs to.
fn context_of(machine: &Machine, entry_name: &str) -> String {
    match entry_name.strip_prefix(KIND_PREFIX) {
        Some(cluster) => machine.context_name(&Name(cluster.into())),
        None => entry_name.into(),
    }
}

/// One kubeconfig file, with everything in it kept, known or not.
#[derive(Clone, PartialEq)]
struct Document(Value);

fn mark_of(entry: &Value, key: &str) -> Option<Mark> {
    let extensions = entry[key]["extensions"].as_array()?;
    Mark::read(&extensions.iter().find(|extension| extension["name"] == "slipway")?["extension"])
}

/// kubectl reads YAML 1.1, in which these words are booleans. Written back as text they would not be.
fn settle_booleans(value: &mut Value) {
    const BOOLEANS: [&str; 4] =
        ["insecure-skip-tls-verify", "disable-compression", "provideClusterInfo", "colors"];
    match value {
        Value::Array(items) => items.iter_mut().for_each(settle_booleans),
        Value::Object(map) => {
            for (key, child) in map {
                match child
                    .as_str()
                    .filter(|_| BOOLEANS.contains(&key.as_str()))
                    .map(str::to_lowercase)
                    .as_deref()
                {
                    Some("y" | "yes" | "on") => *child = true.into(),
                    Some("n" | "no" | "off") => *child = false.into(),
                    _ => settle_booleans(child),
                }
            }
        }
        _ => {}
    }
}

impl Document {
    fn empty() -> Self {
        Self(json!({ "apiVersion": "v1", "kind": "Config" }))
    }

    fn read(path: &Path) -> Result<Self> {
        let parsed = yaml::parse(&files::read(path)?.unwrap_or_default(), MAX_BYTES);
        let Some(mut value): Option<Value> =
            parsed.map_err(|problem| anyhow!(problem.in_file(path)))?
        else {
            return Ok(Self::empty());
        };
        let is_list = |list: &Value| {
            list.is_null()
                || list.as_array().is_some_and(|items| items.iter().all(Value::is_object))
        };
        ensure!(
            value.is_object() && LISTS.iter().all(|(list, _)| is_list(&value[list])),
            "{} is not a kubeconfig, and was left as it is",
            path.display()
        );
        settle_booleans(&mut value);
        Ok(Self(value))
    }

    fn entries(&self, list: &str) -> impl Iterator<Item = &Value> {
        self.0[list].as_array().into_iter().flatten()
    }

    fn current(&self) -> String {
        self.0[CURRENT].as_str().unwrap_or_default().into()
    }

    fn context(&self, name: &str) -> Option<&Value> {
        self.entries("contexts").find(|entry| entry["name"] == name)
    }

    /// Takes out the entries that `is_ours` claims.
    fn remove(&mut self, is_ours: impl Fn(&str, &Mark) -> bool) {
        for (list, key) in LISTS {
            let is_claimed = |entry: &Value| {
                mark_of(entry, key)
                    .is_some_and(|mark| is_ours(entry["name"].as_str().unwrap_or_default(), &mark))
            };
            if let Some(entries) = self.0.get_mut(list).and_then(Value::as_array_mut) {
                entries.retain(|entry| !is_claimed(entry));
            }
        }
    }

    /// Whether a cluster's entry of this name belongs to someone else.
    fn has_foreign_cluster(&self, machine: &Machine, name: &str) -> bool {
        let is_free = |mark: Mark| mark.is_of(machine) || mark.is_orphaned();
        let mut entries = self.entries("clusters");
        entries
            .any(|entry| entry["name"] == name && !mark_of(entry, "cluster").is_some_and(is_free))
    }

    fn add(
        &mut self,
        machine: &Machine,
        entry: &Entry,
        cluster_name: &String,
        namespace: Option<Value>,
    ) -> Result<()> {
        let Entry { name, name_by_kind, credentials } = entry;
        self.remove(|entry_name, mark| {
            (entry_name == name || entry_name == name_by_kind)
                && (mark.is_of(machine) || mark.is_orphaned())
        });
        let contents = [
            json!({ "server": credentials.server(), "certificate-authority-data": credentials.authority }),
            json!({ "client-certificate-data": credentials.certificate, "client-key-data": credentials.key }),
            json!({ "cluster": cluster_name, "user": name }),
        ];
        for ((list, key), mut content) in LISTS.into_iter().zip(contents) {
            let name = if key == "cluster" { cluster_name } else { name };
            if self.entries(list).any(|entry| entry["name"] == *name) {
                bail!(Failure::new(
                    ErrorCode::AlreadyExists,
                    format!("its {key} {name} is not this machine's"),
                    format!(
                        "remove it with `kubectl config delete-{key} {name}`, or use another \
                         profile"
                    )
                ));
            }
            if let Some(namespace) = namespace.clone().filter(|_| key == "context") {
                content["namespace"] = namespace;
            }
            content["extensions"] =
                json!([{ "name": "slipway", "extension": Mark::new(machine, String::new()) }]);
            self.0[list] = self
                .entries(list)
                .cloned()
                .chain([json!({ "name": name, key: content })])
                .collect();
        }
        Ok(())
    }

    /// Whether adding the entry would change nothing but what the user may have set, its namespace.
    fn has(&self, machine: &Machine, entry: &Entry, cluster_name: &String) -> bool {
        let credentials = &entry.credentials;
        let marked_contents = |(list, key): (&str, &str)| {
            let name = if key == "cluster" { cluster_name } else { &entry.name };
            let entry = self.entries(list).find(|entry| entry["name"] == *name)?;
            mark_of(entry, key).is_some_and(|mark| mark.is_of(machine)).then(|| &entry[key])
        };
        matches!(LISTS.map(marked_contents), [Some(cluster), Some(user), Some(context)]
            if context["cluster"] == *cluster_name
                && cluster["server"] == credentials.server()
                && user["client-key-data"] == credentials.key)
    }
}

/// Applies `change` under kubectl's lock, and writes the file only if that has changed anything.
fn edit(path: &Path, change: impl Fn(&mut Document) -> Result<()>) -> Result<()> {
    let changed = || -> Result<Option<Document>> {
        let before = Document::read(path)?;
        let mut after = before.clone();
        change(&mut after)
            .map_err(|error| error.context(format!("cannot update {}", path.display())))?;
        Ok((after != before).then_some(after))
    };
    // A file that needs no change may be one that we could not lock.
    if changed()?.is_none() {
        KubeconfigLock::break_if_abandoned(path);
        files::remove_leftovers_beside(path);
        return Ok(());
    }
    let _lock = KubeconfigLock::take(path)?;
    changed()?
        .map_or(Ok(()), |document| files::replace(path, yaml::to_string(&document.0).as_bytes()))
}

/// The files that kubectl would read, in its order.
pub struct Kubeconfig {
    pub files: Vec<PathBuf>,
}

impl Kubeconfig {
    pub fn of_user() -> Result<Self> {
        let listed = env::var_os("KUBECONFIG").unwrap_or_default();
        let files = env::split_paths(&listed)
            .filter(|path| !path.as_os_str().is_empty())
            .map(std::path::absolute);
        let files: Vec<PathBuf> = files.collect::<Result<_, _>>()?;
        Ok(Self {
            files: if files.is_empty() { vec![paths::home()?.join(".kube/config")] } else { files },
        })
    }

    /// As in kubectl, the first file that exists takes new entries, or else the last.
    pub fn target(&self) -> Option<&PathBuf> {
        self.files.iter().find(|file| file.exists()).or(self.files.last())
    }

    /// The context that kubectl uses, if it exists. The first file that names one wins.
    pub fn current(&self) -> Option<String> {
        let documents: Vec<Document> =
            self.files.iter().flat_map(|file| Document::read(file)).collect();
        let name = documents.iter().map(Document::current).find(|name| !name.is_empty())?;
        documents.iter().any(|document| document.context(&name).is_some()).then_some(name)
    }

    /// Adds the missing `entries`. Only the last one may become the current context.
    pub fn add(&self, machine: &Machine, entries: &[Entry], switch: Switch) -> Result<()> {
        let Some(target) = self.target() else { return Ok(()) };
        let namespaces = Namespaces::of(machine, target);
        let others = self.files.iter().filter(|file| *file != target);
        let others: Vec<Document> = others.flat_map(|file| Document::read(file)).collect();
        edit(target, |document| {
            if let Some(last) = entries
                .last()
                .filter(|entry| switch.applies(document.context(&entry.name).is_none()))
            {
                document.0[CURRENT] = last.name.as_str().into();
            }
            for entry in entries {
                let namespace = match document.context(&entry.name) {
                    Some(old) => old["context"].get("namespace").cloned(),
                    None => namespaces.get(&entry.name),
                };
                let has_name =
                    |file: &Document| file.has_foreign_cluster(machine, &entry.name_by_kind);
                let is_taken = has_name(document) || others.iter().any(has_name);
                let cluster_name = if is_taken { &entry.name } else { &entry.name_by_kind };
                if !document.has(machine, entry, cluster_name) {
                    document.add(machine, entry, cluster_name, namespace)?;
                }
            }
            Ok(())
        })
    }

    /// Removes the machine's entries that `is_gone` names. No other context takes the place of a current
    /// one, or a script that is still running would act on another cluster.
    pub fn remove(&self, machine: &Machine, is_gone: &dyn Fn(&str) -> bool) -> Result<()> {
        for (index, file) in self.files.iter().enumerate().filter(|(_, file)| file.is_file()) {
            let mut later = self.files[index + 1..].iter().flat_map(|file| Document::read(file));
            // A dangling `current-context` keeps kubectl from using that of a later file.
            let keeps_name = later.any(|document| !document.current().is_empty());
            edit(file, |document| {
                let before = document.clone();
                let current = document.current();
                document.remove(|name, mark| {
                    mark.is_of(machine) && is_gone(&context_of(machine, name))
                });
                let is_removed =
                    |name: &str| before.context(name).is_some() && document.context(name).is_none();
                let removed = before
                    .entries("contexts")
                    .filter(|context| context["name"].as_str().is_some_and(is_removed));
                Namespaces::of(machine, file).keep(removed);
                if is_removed(&current) && !keeps_name {
                    document.0[CURRENT] = "".into();
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

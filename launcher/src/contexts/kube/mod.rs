//! The user's kubeconfig.

mod lock;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use self::lock::KubeconfigLock;
use super::Mark;
use crate::cluster::Credentials;
use crate::machine::Machine;
use crate::{files, paths, yaml};

const MAX_BYTES: usize = 64 << 20;
const CURRENT: &str = "current-context";
/// Each list, and the key under which its entries have their contents.
const LISTS: [(&str, &str); 3] =
    [("clusters", "cluster"), ("users", "user"), ("contexts", "context")];

/// A cluster, under the name of its context.
pub struct Entry {
    pub name: String,
    pub credentials: Credentials,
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

    /// Takes out the entries that `is_ours` claims, mending every reference to their contexts.
    fn remove(&mut self, is_ours: impl Fn(&Value, &Mark) -> bool) {
        let claimed =
            |entry: &Value, key: &str| mark_of(entry, key).filter(|mark| is_ours(entry, mark));
        let names: Vec<Value> = self
            .entries("contexts")
            .filter(|entry| claimed(entry, "context").is_some())
            .map(|entry| entry["name"].clone())
            .collect();
        for name in names {
            let mark = self
                .entries("contexts")
                .find(|entry| entry["name"] == name)
                .and_then(|entry| mark_of(entry, "context"));
            let previous = Value::from(mark.map(|mark| mark.previous).unwrap_or_default());
            let contexts = self.0["contexts"].as_array_mut().into_iter().flatten();
            let extensions = contexts
                .filter_map(|entry| entry.pointer_mut("/context/extensions")?.as_array_mut())
                .flatten();
            let ours = extensions.filter(|extension| extension["name"] == "slipway");
            for link in ours
                .filter_map(|extension| extension.pointer_mut("/extension/previous"))
                .filter(|link| **link == name)
            {
                link.clone_from(&previous);
            }
            if self.0[CURRENT] == name {
                self.0[CURRENT] = previous;
            }
        }
        for (list, key) in LISTS {
            if let Some(entries) = self.0.get_mut(list).and_then(Value::as_array_mut) {
                entries.retain(|entry| claimed(entry, key).is_none());
            }
        }
    }

    /// Adds the entry, and makes its context the current one.
    fn add(&mut self, machine: &Machine, Entry { name, credentials }: &Entry) -> Result<()> {
        self.remove(|entry, mark| {
            entry["name"] == *name && (mark.is_of(machine) || mark.is_orphaned())
        });
        let contents = [
            json!({ "server": credentials.server(), "certificate-authority-data": credentials.authority }),
            json!({ "client-certificate-data": credentials.certificate, "client-key-data": credentials.key }),
            json!({ "cluster": name, "user": name }),
        ];
        for ((list, key), mut content) in LISTS.into_iter().zip(contents) {
            if self.entries(list).any(|entry| entry["name"] == *name) {
                bail!(
                    "its {key} {name} is not this machine's; remove it with `kubectl config \
                     delete-{key} {name}`, or use another profile"
                );
            }
            let previous = if key == "context" { self.current() } else { String::new() };
            content["extensions"] =
                json!([{ "name": "slipway", "extension": Mark::new(machine, previous) }]);
            self.0[list] = self
                .entries(list)
                .cloned()
                .chain([json!({ "name": name, key: content })])
                .collect();
        }
        self.0[CURRENT] = name.as_str().into();
        Ok(())
    }

    /// Whether adding the entry would change nothing but what the user may have set, its namespace.
    fn has(&self, machine: &Machine, Entry { name, credentials }: &Entry) -> bool {
        let own = |(list, key): (&str, &str)| {
            let entry = self.entries(list).find(|entry| entry["name"] == *name)?;
            mark_of(entry, key).is_some_and(|mark| mark.is_of(machine)).then(|| &entry[key])
        };
        matches!(LISTS.map(own), [Some(cluster), Some(user), Some(_)]
            if cluster["server"] == credentials.server() && user["client-key-data"] == credentials.key)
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

    /// Adds what is missing of `entries`. The last of them becomes the current context.
    pub fn add(&self, machine: &Machine, entries: &[Entry]) -> Result<()> {
        let Some(target) = self.target() else { return Ok(()) };
        edit(target, |document| {
            for (position, entry) in entries.iter().enumerate() {
                let must_switch = position + 1 == entries.len() && document.current() != entry.name;
                if must_switch || !document.has(machine, entry) {
                    document.add(machine, entry)?;
                }
            }
            Ok(())
        })
    }

    /// Removes the machine's entries, or only the one named `only`.
    pub fn remove(&self, machine: &Machine, only: Option<&str>) -> Result<()> {
        self.files.iter().filter(|file| file.is_file()).try_for_each(|file| {
            edit(file, |document| {
                document.remove(|entry, mark| {
                    mark.is_of(machine) && only.is_none_or(|name| entry["name"] == name)
                });
                Ok(())
            })
        })
    }
}

#[cfg(test)]
mod tests;

//! Where each setting comes from, and how a machine forgets one.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Layers, Origin, Settings};
use crate::model::error::bad_input;
use crate::model::text;

/// For each key, `flag`, a file's path, `remembered` or `default`. A merged key may have several
/// origins.
pub type Origins = BTreeMap<String, Vec<String>>;

/// These keys are merged from all layers, instead of taken from the first layer that sets them.
const MERGED: [&str; 2] = ["kubernetes", "mounts"];
/// A project adds entries to these keys, and the next layer's entries are kept.
const EXTENDED: [&str; 5] = ["dns_hosts", "docker", "env", "registry_mirrors", "secrets"];

impl Layers {
    pub fn origins(&self) -> Origins {
        let file = self.file.iter().map(|file| (file.path.display().to_string(), &file.settings));
        let of_profile = self.profile_values();
        let profile =
            self.profile_file.iter().map(|path| (path.display().to_string(), &of_profile));
        let layers = [("flag".into(), &self.flags)].into_iter().chain(file).chain(profile);
        let layers = layers.chain([("remembered".into(), &self.remembered)]);
        let layers: Vec<(String, Value)> =
            layers.map(|(name, settings)| (name, json!(settings))).collect();
        let project = self.file.as_ref().filter(|file| file.origin == Origin::Project);
        let of_project = json!(project.map(|file| &file.settings));
        let origins_of = |key: String| {
            let setting = layers.iter().filter(|(_, values)| !values[&key].is_null());
            let count = match key.as_str() {
                key if MERGED.contains(&key) => layers.len(),
                key if EXTENDED.contains(&key) && !of_project[key].is_null() => 2,
                _ => 1,
            };
            let names: Vec<String> = setting.take(count).map(|(name, _)| name.clone()).collect();
            (key, if names.is_empty() { vec!["default".into()] } else { names })
        };
        Settings::keys().into_iter().map(origins_of).collect()
    }
}

impl Settings {
    fn keys() -> Vec<String> {
        json!(Self::default()).as_object().into_iter().flat_map(|all| all.keys().cloned()).collect()
    }

    /// Unsets a key such as `cpus` or `kubernetes.version`, and returns whether it was set.
    pub(crate) fn unset(&mut self, key: &str) -> Result<bool> {
        let (first, rest) = key.split_once('.').unzip();
        let first = first.unwrap_or(key).to_ascii_lowercase().replace('-', "_");
        let keys = Self::keys();
        if !keys.contains(&first) {
            let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
            let nearest = text::nearest(&first, &keys).unwrap_or_default();
            bad_input!("there is no setting `{key}`; did you mean `{nearest}`?");
        }
        // `memory` skips the JSON round trip, where it would fail validation if the host now has
        // less memory.
        let memory = self.memory.take();
        if first == "memory" {
            return Ok(memory.is_some());
        }
        let mut values = json!(self);
        let old = match rest {
            Some(inner) => values[&first].as_object_mut().and_then(|section| section.remove(inner)),
            None => Some(values[&first].take()),
        };
        *self = Self { memory, ..serde_json::from_value(values)? };
        Ok(old.is_some_and(|value| !value.is_null()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_unset_alone_and_says_whether_it_was_set() {
        let read = |text: &str| {
            crate::platform::yaml::parse::<Settings>(text.as_bytes(), 99).unwrap().unwrap()
        };
        let mut settings = read("{cpus: 1, memory: 1, kubernetes: {version: '1.34', load: a}}");
        let outcomes =
            ["CPUs", "cpus", "kubernetes.version", "env.A"].map(|key| settings.unset(key).unwrap());
        assert_eq!(outcomes, [true, false, true, false]);
        assert_eq!(settings, read("{memory: 1, kubernetes: {load: a}}"));
    }
}

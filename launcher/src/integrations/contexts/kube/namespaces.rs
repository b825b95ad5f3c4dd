//! Keeps the namespace that the user has set in one of our contexts, while that context is gone.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::platform::files;
use crate::store::Machine;

const FORMAT: u32 = 1;

/// The file that stores the namespaces. `None` for the machine's own kubeconfig, whose contexts are
/// never removed.
pub struct Namespaces(Option<PathBuf>);

impl Namespaces {
    pub fn of(machine: &Machine, kubeconfig: &Path) -> Self {
        Self((kubeconfig != machine.kubeconfig()).then(|| machine.namespaces()))
    }

    fn read(&self) -> Option<Map<String, Value>> {
        let stored: Value = serde_json::from_slice(&std::fs::read(self.0.as_ref()?).ok()?).ok()?;
        stored["contexts"].as_object().cloned().filter(|_| stored["format"] == FORMAT)
    }

    pub fn get(&self, context: &str) -> Option<Value> {
        self.read()?.remove(context)
    }

    /// A full disk must not keep the contexts from being removed, so this cannot fail.
    pub fn keep<'a>(&self, contexts: impl Iterator<Item = &'a Value>) {
        let before = self.read().unwrap_or_default();
        let mut all = before.clone();
        for context in contexts {
            let name = context["name"].as_str().unwrap_or_default();
            match context["context"].get("namespace") {
                Some(namespace) => all.insert(name.into(), namespace.clone()),
                None => all.remove(name),
            };
        }
        if let Some(file) = self.0.as_ref().filter(|_| all != before) {
            let _ = files::replace(
                file,
                json!({ "format": FORMAT, "contexts": all }).to_string().as_bytes(),
            );
        }
    }
}

//! The entries of `mounts`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use slipway_share::Access;

use crate::model::scalar::stored_as_text;
use crate::platform::paths::resolved;

/// `w` is Colima's.
const SUFFIXES: [(&str, Access); 4] = [
    ("rw", Access::Writable),
    ("ro", Access::ReadOnly),
    ("off", Access::Hidden),
    ("w", Access::Writable),
];

/// A path of the host, written like `~/code` or `/data:ro`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The guest has it at the same place.
    pub path: PathBuf,
    /// For all that is below it, but for other entries.
    pub access: Access,
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let suffixed = text.rsplit_once(':').and_then(|(path, suffix)| {
            let known = SUFFIXES.iter().find(|(own, _)| own.eq_ignore_ascii_case(suffix.trim()));
            Some((path, known?.1))
        });
        let (path, access) = match suffixed {
            None if text.eq_ignore_ascii_case("none") => ("~", Access::Hidden),
            other => other.unwrap_or((text, Access::Writable)),
        };
        if path.is_empty() || path.contains(char::is_control) {
            return Err(format!("{text:?} is not a path; write it like ~/code or /data:ro"));
        }
        Ok(Self { path: path.into(), access })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let suffix = SUFFIXES.iter().find(|(_, access)| *access == self.access);
        write!(formatter, "{}:{}", self.path.display(), suffix.map_or("", |(word, _)| word))
    }
}

stored_as_text!(Mount: "a path, perhaps followed by :ro or :off");

/// The last word on each path, whatever link it was named by.
#[derive(Clone, Default)]
pub struct MountRules(BTreeMap<PathBuf, Mount>);

impl MountRules {
    pub fn of<'a>(mounts: impl IntoIterator<Item = &'a Mount>) -> Self {
        let mut rules = Self::default();
        mounts.into_iter().for_each(|mount| rules.add(mount.clone()));
        rules
    }

    pub fn add(&mut self, mount: Mount) {
        self.0.insert(resolved(&mount.path), mount);
    }

    /// Each after any that it lies in.
    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.values()
    }

    /// The entry for this very path.
    pub fn get(&self, path: &Path) -> Option<&Mount> {
        self.0.get(&resolved(path))
    }

    /// The entry for this path, or else for the nearest directory above it.
    pub fn nearest(&self, path: &Path) -> Option<&Mount> {
        resolved(path).ancestors().find_map(|above| self.0.get(above))
    }

    /// In the order of the paths as they were written.
    pub fn into_list(self) -> Vec<Mount> {
        let mut list: Vec<Mount> = self.0.into_values().collect();
        list.sort_by(|a, b| a.path.cmp(&b.path));
        list
    }
}

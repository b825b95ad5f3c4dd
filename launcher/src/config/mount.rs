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

const ANY_OWNER: &str = "any-owner";

/// A path of the host, written like `~/code` or `/data:ro`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The guest has it at the same place.
    pub path: PathBuf,
    /// For all that is below it, but for other entries.
    pub access: Access,
    /// The user's files there belong to whoever in the guest looks at them.
    pub any_owner: bool,
}

impl Mount {
    /// With the usual owners.
    pub fn new(path: impl Into<PathBuf>, access: Access) -> Self {
        Self { path: path.into(), access, any_owner: false }
    }

    /// `None` unless each of `options`, which have commas between them, is one.
    fn with_options(path: &str, options: &str) -> Option<Self> {
        let mut access = None;
        let mut any_owner = false;
        for option in options.split(',').map(|option| option.trim().to_ascii_lowercase()) {
            match SUFFIXES.iter().find(|(own, _)| *own == option) {
                Some((_, own)) if access.is_none() => access = Some(*own),
                None if option == ANY_OWNER => any_owner = true,
                _ => return None,
            }
        }
        Some(Self { path: path.into(), access: access.unwrap_or(Access::Writable), any_owner })
    }
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mount =
            match text.rsplit_once(':').and_then(|(path, rest)| Self::with_options(path, rest)) {
                Some(mount) => mount,
                None if text.eq_ignore_ascii_case("none") => Self::new("~", Access::Hidden),
                // YAML's brackets have split `[~:ro,any-owner]`.
                None if text.eq_ignore_ascii_case(ANY_OWNER) => {
                    return Err(format!(
                        "`{text}` is no path; put quotes around the entry that it belongs to"
                    ));
                }
                None => Self::new(text, Access::Writable),
            };
        if mount.path.as_os_str().is_empty() || text.contains(char::is_control) {
            return Err(format!("{text:?} is not a path; write it like ~/code or /data:ro"));
        }
        Ok(mount)
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let suffix = SUFFIXES.iter().find(|(_, access)| *access == self.access);
        write!(formatter, "{}:{}", self.path.display(), suffix.map_or("", |(word, _)| word))?;
        if self.any_owner { write!(formatter, ",{ANY_OWNER}") } else { Ok(()) }
    }
}

stored_as_text!(Mount: "a path, perhaps followed by :ro, :off or :any-owner");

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_follow_the_last_colon_in_any_order() {
        for (text, read) in [
            ("/a:Any-Owner", "/a:rw,any-owner"),
            ("/a:any-owner, RO", "/a:ro,any-owner"),
            ("/a:b:off", "/a:b:off"),
            ("/a:ro,rw", "/a:ro,rw:rw"),
            ("/a:ro,other", "/a:ro,other:rw"),
            ("None", "~:off"),
        ] {
            assert_eq!(text.parse::<Mount>().unwrap().to_string(), read);
        }
        for (text, words) in
            [("any-owner", "quotes"), (":ro", "not a path"), ("/a\n", "not a path")]
        {
            assert!(text.parse::<Mount>().unwrap_err().contains(words), "{text}");
        }
    }
}

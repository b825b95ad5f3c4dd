//! The entries of `mounts`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use slipway_share::Access;

use crate::model::scalar::stored_as_text;
use crate::platform::paths::resolved;

/// `w` is Colima's spelling of `rw`.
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
    /// The path, which is the same on the host and in the guest.
    pub path: PathBuf,
    /// The access to everything below the path, unless another entry overrides it.
    pub access: Access,
    /// Whether the user's files appear to be owned by the guest user who accesses them.
    pub any_owner: bool,
}

impl Mount {
    /// Creates a mount without `any-owner`.
    pub fn new(path: impl Into<PathBuf>, access: Access) -> Self {
        Self { path: path.into(), access, any_owner: false }
    }

    /// Parses comma-separated `options`. Returns `None` if one is unknown or access is given twice.
    fn with_options(path: &str, options: &str) -> Option<Self> {
        let mut access = None;
        let mut any_owner = false;
        for option in options.split(',').map(|option| option.trim().to_ascii_lowercase()) {
            match SUFFIXES.iter().find(|(word, _)| *word == option) {
                Some((_, given)) if access.is_none() => access = Some(*given),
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
                // YAML splits an unquoted `[~:ro,any-owner]` at the comma.
                None if text.eq_ignore_ascii_case(ANY_OWNER) => {
                    return Err(format!(
                        "`{text}` is not a path; put quotes around the entry that it belongs to"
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

/// The last entry for each path, keyed by the path with its symbolic links resolved.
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

    /// Yields parents before their children.
    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.values()
    }

    /// The entry for exactly this path.
    pub fn get(&self, path: &Path) -> Option<&Mount> {
        self.0.get(&resolved(path))
    }

    /// The entry for this path, or else for the nearest directory above it.
    pub fn nearest(&self, path: &Path) -> Option<&Mount> {
        resolved(path).ancestors().find_map(|above| self.0.get(above))
    }

    /// Returns the entries, sorted by their paths as the user wrote them.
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

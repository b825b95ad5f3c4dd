//! An entry of `mounts`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use slipway_share::Access;

use super::values::stored_as_text;

/// `w` is Colima's.
const SUFFIXES: [(&str, Access); 4] = [
    ("rw", Access::Writable),
    ("ro", Access::ReadOnly),
    ("off", Access::Hidden),
    ("w", Access::Writable),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub path: PathBuf,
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

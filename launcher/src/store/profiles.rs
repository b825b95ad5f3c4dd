//! The profiles that a user has: each with a machine, a settings file, or both.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{DEFAULT_PROFILE, RECORD_FILE};
use crate::config::values::Name;
use crate::platform::paths::Paths;

/// The largest edit distance that counts as a typo.
const MAX_TYPOS: usize = 2;

fn names_in(directory: &Path, end: &'static str) -> impl Iterator<Item = Name> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_suffix(end)?.parse().ok())
}

pub fn all(paths: &Paths) -> BTreeSet<Name> {
    let has_record = |name: &Name| paths.machines.join(&name.0).join(RECORD_FILE).exists();
    names_in(&paths.machines, "")
        .filter(has_record)
        .chain(names_in(&paths.config, ".yaml"))
        .collect()
}

/// Returns the profile of which `given` may be a misspelling.
pub fn similar(paths: &Paths, given: &Name) -> Option<Name> {
    let typos = |name: &Name| strsim::damerau_levenshtein(&name.0, &given.0);
    let known = all(paths).into_iter().chain([Name(DEFAULT_PROFILE.into())]);
    known.min_by_key(typos).filter(|name| (1..=MAX_TYPOS).contains(&typos(name)))
}

//! Resolves the source of a bind mount to a guest path, or explains why it cannot be mounted.

use std::path::{Path, PathBuf};

use slipway_guest::binds::Meaning;
use slipway_share::Access;

use super::{Machine, Record};
use crate::config::MountRules;
use crate::config::shares::{Shared, Shares};
use crate::model::text;
use crate::platform::paths::{self, Paths};

pub enum Source {
    /// The source is shared, at this guest path.
    Shared(PathBuf),
    OfTheGuest,
    Copied,
    Unshared,
    /// The user has set the path `:off`, or it holds Slipway's own files.
    Hidden,
}

#[derive(Clone)]
pub struct Binds {
    shares: Vec<Shares>,
    rules: MountRules,
    caches: Vec<PathBuf>,
    state: Vec<PathBuf>,
}

fn state_directories() -> Vec<PathBuf> {
    Paths::find(PathBuf::new()).iter().flat_map(Paths::state).collect()
}

impl Binds {
    pub fn new(shares: &Shares, rules: MountRules) -> Self {
        Self { shares: vec![shares.clone()], rules, caches: Vec::new(), state: state_directories() }
    }

    pub fn with_temporary_shares(mut self, shares: &Shares) -> Self {
        self.shares.push(shares.clone());
        self
    }

    pub fn of(record: &Record) -> Self {
        let shares = record.all_shares().map(Shares::clone).into();
        Self {
            shares,
            rules: MountRules::of(&record.spec.mounts),
            caches: record.spec.caches.clone(),
            state: state_directories(),
        }
    }

    /// The self-test's share is the only one that lies among Slipway's own files.
    fn is_state(&self, path: &Path) -> bool {
        let real = paths::resolved(path);
        let Some(directory) = self.state.iter().find(|directory| real.starts_with(directory))
        else {
            return false;
        };
        let mut shared = self.shares.iter().flat_map(|shares| &shares.0);
        !shared.any(|share| share.path.starts_with(directory) && real.starts_with(&share.path))
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.is_state(path)
            || self.rules.nearest(path).is_some_and(|rule| rule.access == Access::Hidden)
    }

    /// Whether `path` resolved to `real` through a symbolic link that the guest could have made.
    pub fn is_by_a_guests_link(&self, path: &Path, real: &Path) -> bool {
        let mut inside =
            self.shares.iter().filter_map(|shares| shares.entered(path, Access::Writable));
        inside.any(|inside| inside != real)
    }

    /// Whether an entry of `mounts` lets the guest write there.
    pub fn is_granted(&self, path: &Path) -> bool {
        self.rules.nearest(path).is_some_and(|rule| rule.access == Access::Writable)
    }

    /// `path` is absolute and has no `..`.
    pub fn source(&self, path: &Path, is_read_only: bool) -> Source {
        let shared = self.shares.iter().find_map(|shares| shares.in_guest(path));
        match (shared, Meaning::of(path, is_read_only)) {
            _ if self.is_state(path) => Source::Hidden,
            (Some(shared), _) => Source::Shared(shared),
            (None, Meaning::OfTheGuest) => Source::OfTheGuest,
            _ if self.caches.iter().any(|cache| path.starts_with(cache)) => Source::OfTheGuest,
            _ if self.is_hidden(path) => Source::Hidden,
            (None, Meaning::Copied) => Source::Copied,
            (None, Meaning::Unshared) => Source::Unshared,
        }
    }
}

/// Explains why `path` cannot be mounted, with a hint.
pub fn refusal(machine: &Machine, path: &Path) -> String {
    let real = paths::resolved(path);
    if state_directories().iter().any(|directory| real.starts_with(directory)) {
        return format!(
            "{} is one of Slipway's own files, which no guest sees; mount a copy of it",
            path.display()
        );
    }
    let directory = if real.is_file() { real.with_file_name("") } else { real };
    let share = format!("restart --mount {}", text::shell_word(&directory.to_string_lossy()));
    let hint = match Shared::blocker(&directory) {
        _ if path == "/" => "a monitoring tool can mount the machine's own root with :ro".into(),
        Some(_) if path.exists() => "copy it to a directory that is shared".into(),
        Some(_) => format!("create it and run `{}`, or use a volume", machine.command(&share)),
        None => format!("run `{}`", machine.command(&share)),
    };
    format!("{} is not shared with the machine; {hint}", path.display())
}

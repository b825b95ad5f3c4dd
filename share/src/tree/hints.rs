//! Turns a late watcher's hints into events, by comparing each path with what the guest knows.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::fs::FileType;

use super::changes::Event;
use super::nodes::Stamp;
use super::{ROOT_ID, Tree};
use crate::host::{Identity, Status};
use crate::rules::is_same_when_folded;
use crate::watch::{Happened, Hint};

/// The hint of a guest's own change arrives well within this time.
const LONGEST_LAG: Duration = Duration::from_secs(30);
const MAX_OWN_CHANGES: usize = 1 << 20;

/// What a name stands for. A directory has no stamp here, because its entries have their own hints.
type Look = Option<(Identity, u32, Option<Stamp>)>;

fn look_of(status: Option<&Status>) -> Look {
    status.map(|status| {
        (
            status.identity,
            status.mode,
            (status.kind != FileType::Directory).then(|| Stamp::of(status)),
        )
    })
}

/// How the guest has left each name that it recently changed.
#[derive(Default)]
pub struct OwnChanges {
    looks: HashMap<(u64, CString), (Look, Instant)>,
    last_purge: Option<Instant>,
}

impl OwnChanges {
    fn purge(&mut self) {
        if self.looks.len() >= MAX_OWN_CHANGES {
            self.looks.clear();
        } else if self.last_purge.is_none_or(|time| time.elapsed() > LONGEST_LAG) {
            self.looks.retain(|_, (_, time)| time.elapsed() < LONGEST_LAG);
            self.last_purge = Some(Instant::now());
        }
    }
}

/// A name that the host has changed.
struct Changed {
    hint: Hint,
    parent: u64,
    name: CString,
    /// The file that the guest knows by this name, and whether it is a directory.
    before: Option<(Identity, bool)>,
    now: Option<Status>,
}

impl Changed {
    fn event(&self, happened: Happened, is_directory: bool) -> Event {
        Event { parent: self.parent, name: self.name.clone(), happened, is_directory }
    }

    fn has_left(&self) -> Option<(Identity, bool)> {
        self.before.filter(|(identity, _)| self.now.is_none_or(|now| now.identity != *identity))
    }
}

impl Tree<'_> {
    fn look_at(&mut self, parent: u64, name: &CStr) -> Option<Status> {
        let directory = self.file(parent).ok()?;
        self.on_host(|| directory.status_of(name)).ok()
    }

    pub(super) fn remember_own_change(&mut self, parent: u64, name: CString) {
        let look = look_of(self.look_at(parent, &name).as_ref());
        self.own_changes.purge();
        self.own_changes.looks.insert((parent, name), (look, Instant::now()));
    }

    /// The host reports a name as it is stored, and the guest may know it in another spelling.
    fn as_known(&self, parent: u64, name: CString) -> CString {
        const MAX_COMPARISONS: usize = 1024;
        let Ok(directory) = self.nodes.get(parent) else { return name };
        if directory.children.contains_key(&name) || !cfg!(target_os = "macos") {
            return name;
        }
        let mut known = directory.children.keys().take(MAX_COMPARISONS);
        known.find(|known| is_same_when_folded(known, &name)).cloned().unwrap_or(name)
    }

    /// `None` if the guest does not know the path's directory.
    fn resolve(&self, path: &Path) -> Option<(u64, CString)> {
        let mut names = path.iter().map(|name| CString::new(name.as_bytes()).ok());
        let last = names.next_back()??;
        let parent = names.try_fold(ROOT_ID, |parent, name| {
            self.nodes.child(parent, &self.as_known(parent, name?))
        })?;
        Some((parent, self.as_known(parent, last)))
    }

    /// `None` if the guest has made the change, or cannot notice it.
    fn compare(&mut self, hint: Hint) -> Option<Changed> {
        let (parent, name) = self.resolve(&hint.path)?;
        if !self.answers(parent) {
            return None;
        }
        let now = self.look_at(parent, &name);
        let key = (parent, name);
        let left_by_the_guest = self.own_changes.looks.get(&key).map(|(look, _)| *look);
        if self.changes.is_changing(parent, &key.1)
            || left_by_the_guest == Some(look_of(now.as_ref()))
        {
            return None;
        }
        self.own_changes.looks.remove(&key);
        let known = self.nodes.child(parent, &key.1).and_then(|id| self.nodes.get(id).ok());
        let before = known.map(|node| (node.identity, node.kind == FileType::Directory));
        Some(Changed { hint, parent, name: key.1, before, now })
    }

    pub(super) fn apply_hints(&mut self) {
        let (lost, hints): (Vec<Hint>, Vec<Hint>) =
            self.share.watcher.hints().into_iter().partition(|hint| hint.path == Path::new(""));
        if !lost.is_empty() {
            self.note_lost_events();
        }
        let changed: Vec<Changed> =
            hints.into_iter().filter_map(|hint| self.compare(hint)).collect();
        // A known file that has left one name and is now at another has been renamed.
        let arrivals: HashMap<Identity, usize> = changed
            .iter()
            .enumerate()
            .filter(|(_, name)| name.hint.may_have_changed_name)
            .filter_map(|(position, name)| Some((name.now?.identity, position)))
            .collect();
        let mut is_renamed_to = vec![false; changed.len()];
        for (number, from) in (0..).zip(&changed) {
            if let Some((identity, is_directory)) = from.has_left()
                && let Some(&to) = arrivals.get(&identity)
            {
                self.apply(from.event(Happened::MovedFrom(number), is_directory));
                self.apply(changed[to].event(Happened::MovedTo(number), is_directory));
                is_renamed_to[to] = true;
            }
        }
        for (name, is_renamed_to) in changed.iter().zip(is_renamed_to) {
            let is_renamed_from =
                name.has_left().is_some_and(|(identity, _)| arrivals.contains_key(&identity));
            events_of(name, is_renamed_from, is_renamed_to)
                .into_iter()
                .for_each(|event| self.apply(event));
        }
    }
}

/// The events of a name, apart from its renames.
fn events_of(name: &Changed, is_renamed_from: bool, is_renamed_to: bool) -> Vec<Event> {
    let mut events = Vec::new();
    let left = name.has_left().filter(|_| !is_renamed_from);
    // Half a rename makes the server drop the directory, which may have left the share.
    if let Some((_, true)) = left {
        events.push(name.event(Happened::MovedFrom(u32::MAX), true));
    }
    let Some(now) = name.now else {
        if events.is_empty()
            && !is_renamed_from
            && (left.is_some() || name.hint.may_have_changed_name)
        {
            events.push(name.event(Happened::Removed, false));
        }
        return events;
    };
    let is_directory = now.kind == FileType::Directory;
    let is_same = name.before.is_some() && name.has_left().is_none();
    let is_new =
        !is_renamed_to && !is_same && (name.hint.may_have_changed_name || name.before.is_some());
    if is_new {
        events.push(name.event(Happened::Created, is_directory));
    }
    // An editor saves by renaming a file that the guest never saw, which must count as a write.
    let may_be_replaced = name.hint.may_have_changed_name && !is_renamed_to;
    if now.kind == FileType::RegularFile && (name.hint.may_have_been_written || may_be_replaced) {
        events.extend(
            [Happened::Written, Happened::Closed].map(|happened| name.event(happened, false)),
        );
    } else if !is_new && !is_renamed_to {
        events.push(name.event(Happened::Attributes, is_directory));
    }
    events
}

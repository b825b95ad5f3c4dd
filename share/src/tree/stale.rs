//! What the guest has cached and the host has since changed. The agent invalidates it in passes,
//! whose length does not depend on how many events wait to be replayed.

use std::ffi::{CStr, CString};
use std::time::Instant;

use foldhash::HashMap;
use rustix::fs::FileType;
use slipway_guest::replay::{Change, Kind, Query};

use super::unwatched::{Files, Probes};
use super::{ROOT_ID, Tree};

/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;
/// This limit is reached only if the agent never queries. The agent then drops all its caches when
/// it connects.
const MAX_PENDING: usize = 1 << 20;
/// Stands for a file that the server has dropped, and the guest still knows.
const DROPPED: u64 = 0;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Item {
    /// A cached directory entry: the directory, the name, and the file that the guest expects
    /// there.
    Name(u64, CString, u64),
    /// A file's cached attributes, and perhaps its pages.
    File(u64),
}

#[derive(Default)]
pub struct Stale {
    /// The stale items, each with the value of `marks` when it went stale.
    pending: HashMap<Item, u64>,
    /// The items of the pass that is under way, and those of its changes that the agent has yet to
    /// get.
    pass: Option<(HashMap<Item, u64>, Vec<Change>)>,
    /// The files that the guest may know by a name that the host has taken from them.
    misnamed: HashMap<u64, u64>,
    marks: u64,
    passes_ended: u64,
    pub last_brief_trust: Option<Instant>,
    /// Events were lost, so the next pass checks every file.
    pub has_lost_events: bool,
    pub probes: Probes,
}

impl Stale {
    fn add(&mut self, item: Item) {
        if self.pending.len() == MAX_PENDING {
            (self.pending, self.misnamed) = Default::default();
        }
        self.marks += 1;
        if let Item::Name(.., id) = item {
            self.misnamed.insert(id, self.marks);
        }
        self.pending.insert(item, self.marks);
    }

    pub fn add_dropped_name(&mut self, parent: u64, name: &CStr) {
        self.add(Item::Name(parent, name.into(), DROPPED));
    }

    /// The number of the first pass that will hold all that is stale now.
    pub fn next_pass(&self) -> u64 {
        self.passes_ended + 1 + u64::from(self.pass.is_some())
    }

    pub fn is_misnamed(&self, id: u64) -> bool {
        self.misnamed.contains_key(&id)
    }

    pub fn has_ended(&self, pass: u64) -> bool {
        self.passes_ended >= pass
    }
}

impl Tree<'_> {
    pub(super) fn mark_file_stale(&mut self, id: u64) {
        if let Ok(node) = self.nodes.get_mut(id) {
            node.has_stale_attributes = true;
            node.cached = None;
            node.lacks_default_acl = false;
            self.stale.add(Item::File(id));
        }
    }

    /// Returns whether the guest knows `name` as another file than the host has there.
    pub(super) fn check_name(&mut self, parent: u64, name: &CStr) -> bool {
        let known = self.nodes.child(parent, name);
        let Some(id) = known else { return false };
        if self.is_current(parent, name) == Ok(true) {
            return false;
        }
        self.stale.add(Item::Name(parent, name.into(), id));
        true
    }

    /// The misnamed file that is nearest to the root on the way to `id`, with its mark.
    pub(super) fn first_misnamed(&self, id: u64) -> Option<(u64, u64)> {
        let marked = |id| self.stale.misnamed.get(&id).map(|mark| (id, *mark));
        if self.stale.misnamed.is_empty() {
            return None;
        }
        self.nodes.ancestors(id).filter_map(marked).last()
    }

    pub(super) fn has_stale_entries(&self, directory: u64) -> bool {
        let in_hand = self.stale.pass.iter().flat_map(|(items, _)| items.keys());
        self.stale.pending.keys().chain(in_hand).any(|item| match item {
            Item::Name(parent, ..) => *parent == directory,
            Item::File(id) => self.nodes.get(*id).is_ok_and(|node| node.parent == directory),
        })
    }

    /// The change that invalidates `item`. Returns `None` if the guest has already refreshed the
    /// item, or will drop it with its directory.
    fn invalidation(&mut self, item: &Item) -> Option<Change> {
        let (kind, parent, name) = match item {
            Item::Name(parent, name, id) => {
                if *id != DROPPED && self.nodes.child(*parent, name) != Some(*id) {
                    return None;
                }
                (Kind::Removed, *parent, name.clone())
            }
            Item::File(ROOT_ID) => {
                return Some(Change { kind: Kind::Attributes, ..Change::lost() });
            }
            Item::File(id) => {
                let node = self.nodes.get(*id).ok()?;
                let is_open = node.kind == FileType::RegularFile && node.open_handles > 0;
                if !is_open && !node.has_stale_attributes {
                    return None;
                }
                (
                    if is_open { Kind::Written } else { Kind::Attributes },
                    node.parent,
                    node.name.clone(),
                )
            }
        };
        if !self.answers(parent) || self.status(parent).ok()?.links == 0 {
            return None;
        }
        Some(Change { kind, path: self.nodes.path(parent, &name)?, ..Change::lost() })
    }

    fn begin_pass(&mut self, query: Query) -> (HashMap<Item, u64>, Vec<Change>) {
        self.collect_events();
        if std::mem::take(&mut self.stale.has_lost_events) {
            self.check_files(Files::All);
        } else if query == Query::StaleOrUnwatched {
            self.check_files(Files::Recent);
        }
        let items = std::mem::take(&mut self.stale.pending);
        // The pass counts as under way from here, although its changes are not known yet.
        self.stale.pass = Some((items.clone(), Vec::new()));
        let mut changes: Vec<_> = items.keys().filter_map(|item| self.invalidation(item)).collect();
        // Changes are popped from the end. Sort parents last, so that a path is walked only after
        // the names in it are fixed.
        changes.sort_by_cached_key(|change| {
            std::cmp::Reverse((change.path.iter().count(), change.kind != Kind::Removed))
        });
        (items, changes)
    }

    /// Answers [`Query::Stale`].
    pub(super) fn next_stale(&mut self, query: Query) -> Vec<u8> {
        let (items, mut changes) = self.stale.pass.take().unwrap_or_else(|| self.begin_pass(query));
        self.stale.pass = None;
        let mut answer = Vec::new();
        while answer.len() + MAX_PATH_BYTES + 4 <= Query::MAX_ANSWER_BYTES
            && let Some(change) = changes.pop()
        {
            if change.path.as_os_str().len() < MAX_PATH_BYTES {
                change.encode(&mut answer);
            }
        }
        if !answer.is_empty() {
            self.stale.pass = Some((items, changes));
            return answer;
        }
        for (item, mark) in items {
            if let Item::Name(.., id) = item
                && self.stale.misnamed.get(&id) == Some(&mark)
            {
                self.stale.misnamed.remove(&id);
            }
        }
        self.stale.passes_ended += 1;
        self.locks.wake();
        answer
    }
}

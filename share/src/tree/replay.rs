//! Answers the agent's replays of the host's changes, and its queries. Nothing here alters a file.

use std::ffi::CStr;
use std::time::Duration;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use slipway_guest::replay::{Intent, Query};

use super::Tree;
use super::describe::TRUST_IF_FOLLOWED;
use crate::protocol::Entry;
use crate::protocol::numbers::type_bits;

impl Tree<'_> {
    /// Looks up `name` as it was before the change.
    pub fn look_back(&mut self, intent: Intent, parent: u64, name: &CStr) -> Result<Entry> {
        let (directory, _) = self.locate(parent, name)?;
        let known = self.nodes.child(parent, name);
        let file = known.and_then(|id| self.nodes.get(id).ok());
        let is_directory = file.is_some_and(|node| node.kind == FileType::Directory);
        let kind = match intent {
            Intent::Touch => return self.look_up(parent, name),
            // If the lookup of a directory fails, the guest loses its mounts inside it.
            Intent::Create if is_directory && self.is_current(parent, name)? => {
                return self.look_up(parent, name);
            }
            Intent::Invalidate if self.is_current(parent, name)? => {
                return self.look_up(parent, name);
            }
            // The file stays known by this name, for the events that are still to be replayed.
            Intent::Create | Intent::Invalidate => return Err(Errno::NOENT),
            Intent::RemoveFile => FileType::RegularFile,
            Intent::RemoveDirectory => FileType::Directory,
        };
        if let Some(entry) = known.and_then(|id| self.describe(id).ok()) {
            self.nodes.count_lookup(entry.id);
            return Ok(Entry { name_trust: Duration::ZERO, ..entry });
        }
        if self.on_host(|| directory.status_of(name)).is_ok() {
            return Err(Errno::NOENT);
        }
        // The file is gone, so a placeholder stands in for one call. It keeps the file's ID if the
        // guest knows one, so that the file's own watchers are told.
        let known = known.filter(|id| self.nodes.get(*id).is_ok_and(|node| node.kind == kind));
        let id = known.unwrap_or_else(|| self.nodes.unused_id());
        self.nodes.count_lookup(id);
        let mut entry = Entry { id, attribute_trust: TRUST_IF_FOLLOWED, ..Entry::none() };
        entry.attributes.mode = type_bits(kind) | 0o777;
        entry.attributes.nlink = 1;
        Ok(entry)
    }

    pub fn answer(&mut self, query: Query) -> Vec<u8> {
        match query {
            Query::Stale | Query::StaleOrUnwatched => self.next_stale(query),
            Query::Waits => self.locks.list_waits(),
            Query::Interrupt(number) => {
                self.locks.interrupt(number);
                Vec::new()
            }
        }
    }

    pub fn repeat_creation(&mut self, parent: u64, name: &CStr, kind: FileType) -> Result<Entry> {
        let (directory, _) = self.locate(parent, name)?;
        if self.on_host(|| directory.status_of(name))?.kind != kind {
            return Err(Errno::INVAL);
        }
        self.look_up(parent, name)
    }

    /// Replays a removal. Fails if the guest has since seen a new file of that name, which it would
    /// then consider deleted.
    pub fn repeat_removal(&mut self, parent: u64, name: &CStr) -> Result<()> {
        if self.is_current(parent, name)? {
            return Err(Errno::BUSY);
        }
        self.nodes.rename(parent, name, None);
        Ok(())
    }

    pub fn repeat_rename(&mut self, from: (u64, &CStr), to: (u64, &CStr)) -> Result<()> {
        if self.is_current(from.0, from.1)? || self.is_current(to.0, to.1)? {
            return Err(Errno::BUSY);
        }
        let moved = self.nodes.rename(from.0, from.1, None);
        self.nodes.rename(to.0, to.1, moved);
        // The host may have renamed the file again since.
        self.check_name(to.0, to.1);
        Ok(())
    }
}

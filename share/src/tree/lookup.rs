//! How a name becomes a file that the guest knows, and a known file is found again.

use std::cell::Cell;
use std::ffi::CStr;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::Tree;
use super::describe::Found;
use super::nodes::MAX_DEPTH;
use crate::host::{self, Held, hold};
use crate::protocol::Entry;
use crate::rules::Place;
use crate::{Access, Use};

impl Tree<'_> {
    /// The file of a node, for its attributes or as a directory.
    pub(super) fn file(&mut self, id: u64) -> Result<Held> {
        match self.nodes.get(id)?.held() {
            Some(file) => Ok(file),
            None => self.find_by_name(id),
        }
    }

    /// The file of a node, to be opened or linked. Some hosts can do that only by its current name.
    pub(super) fn source(&mut self, id: u64) -> Result<Held> {
        let node = self.nodes.get(id)?;
        let (held, kept) = (node.held(), node.kept());
        match (held, kept) {
            (Some(file), _) if file.follows_renames() => Ok(file),
            (_, Some(file)) if self.retries.is_retrying(self.caller.thread) => Ok(file),
            (held, kept) => self.find_by_name(id).or_else(|error| kept.or(held).ok_or(error)),
        }
    }

    fn find_by_name(&mut self, id: u64) -> Result<Held> {
        let mut missing = vec![id];
        let mut file = loop {
            let parent = self.nodes.get(missing[missing.len() - 1])?.parent;
            match self.nodes.get(parent)?.held() {
                Some(directory) => break directory,
                None if missing.len() == MAX_DEPTH => return Err(Errno::STALE),
                None => missing.push(parent),
            }
        };
        for id in missing.into_iter().rev() {
            let (_, name) = self.nodes.name_of(id)?;
            let (found, status) = self.on_host(|| hold(&file, &name)).map_err(|_| Errno::STALE)?;
            if !self.nodes.get(id)?.is(&status) {
                return Err(Errno::STALE);
            }
            self.nodes.offer(id, &found);
            file = found;
        }
        Ok(file)
    }

    /// A file that the guest is about to change.
    pub(super) fn writable(&mut self, id: u64) -> Result<Held> {
        self.expect_change(id)?;
        self.file(id)
    }

    /// The directory `parent`, and the place of `name` in it. Every name from the guest is
    /// validated here.
    pub(super) fn locate(&mut self, parent: u64, name: &CStr) -> Result<(Held, Place)> {
        if matches!(name.to_bytes(), b"" | b"." | b"..") || name.to_bytes().contains(&b'/') {
            return Err(Errno::INVAL);
        }
        let node = self.nodes.get(parent)?;
        if node.kind != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        let around = node.place;
        let directory = self.file(parent)?;
        let rules = &self.share.rules;
        if host::is_placeholder_name(name) {
            return Ok((directory, Place { access: Access::Hidden, ..around }));
        } else if !rules.apply_in(around) {
            return Ok((directory, Place { rule: None, ..around }));
        }
        // If the host cannot say whether the name is an alias, the request must not go on.
        let failure = Cell::new(None);
        let identify = |name: &CStr| match directory.status_of(name) {
            Ok(status) => Some(status.identity),
            Err(Errno::NOENT) => None,
            Err(error) => {
                failure.set(Some(error));
                None
            }
        };
        let is_alias =
            |other: &CStr| identify(name).is_some_and(|found| Some(found) == identify(other));
        let place = self.on_host(|| rules.descend(around, name, is_alias));
        failure.get().map_or(Ok((directory, place)), Err)
    }

    pub fn look_up_for_caller(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        self.collect_events();
        self.check_path(parent)?;
        let is_cold = self.is_cold(parent, name);
        let found = self.look_up_to_open(parent, name);
        // A file that is found has its path checked when it is opened.
        if matches!(found, Err(Errno::NOENT)) && !self.nodes.get(parent)?.is_followed {
            self.check_whole_path(parent)?;
        }
        if matches!(found, Ok(_) | Err(Errno::NOENT)) {
            self.log_name(Use::LookedUp, parent, name)?;
        }
        let entry = found?;
        if is_cold {
            self.note_cold_lookup(parent, entry.id);
        }
        Ok(entry)
    }

    /// A thread that walks its path again has no further attempt, so the file that it finds must
    /// outlast its name.
    pub(super) fn look_up_to_open(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        // Another attempt is needed only if the host removes the file between two calls.
        const ATTEMPTS: usize = 16;
        let thread = self.caller.thread;
        for _ in 0..ATTEMPTS {
            let entry = self.look_up(parent, name)?;
            if !self.retries.note_found(thread, entry.id)
                || self.hold_on_to(entry.id) != Err(Errno::STALE)
            {
                return Ok(entry);
            }
            self.nodes.forget(entry.id, 1);
        }
        Err(Errno::STALE)
    }

    fn hold_on_to(&mut self, id: u64) -> Result<()> {
        let node = self.nodes.get(id)?;
        if node.kind == FileType::RegularFile && node.kept().is_none() {
            let file = self.source(id)?;
            let lasting = self.lasting(id, file)?;
            self.nodes.keep(id, lasting);
        }
        Ok(())
    }

    pub(super) fn lasting(&mut self, id: u64, file: Held) -> Result<Held> {
        let may_write = self.nodes.get(id)?.place.access == Access::Writable;
        self.on_host(|| file.lasting(may_write))
    }

    pub(super) fn look_up(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        let (directory, place) = self.locate(parent, name)?;
        if place.access == Access::Hidden {
            return Err(Errno::NOENT);
        }
        let (known, found) = loop {
            let known = self.nodes.child(parent, name);
            let found = self.find_in(&directory, name, known, place);
            // Otherwise another request has renamed or removed the file meanwhile.
            if self.nodes.child(parent, name) == known {
                break (known, found);
            }
        };
        let is_same = |id: u64| {
            found.as_ref().is_ok_and(|(found, _)| {
                self.nodes.find((parent, name), &found.status, place) == Some(id)
            })
        };
        // A request that is renaming the file updates the name itself.
        let is_leaving = found.is_err() && self.changes.is_changing(parent, name);
        if !is_leaving && known.is_some_and(|id| !is_same(id)) {
            if matches!(found, Ok(_) | Err(Errno::NOENT)) {
                self.revoke_if_moved_unseen(parent, name);
            }
            self.nodes.rename(parent, name, None);
        }
        let (found, is_newly_held) = found?;
        let entry = self.enter((parent, name), place, &found)?;
        // A handle's descriptor must be closed with the handle.
        if is_newly_held {
            self.nodes.offer(entry.id, &found.file);
        }
        Ok(entry)
    }

    /// Also returns whether the file had to be held anew, because it is not that of `known`.
    fn find_in(
        &mut self,
        directory: &Held,
        name: &CStr,
        known: Option<u64>,
        place: Place,
    ) -> Result<(Found, bool)> {
        let known = known.and_then(|id| self.nodes.get(id).ok());
        let known = known.and_then(|node| Some((node.held()?, node.identity)));
        let (owners, user) = (&self.share.owners, self.user_in(place));
        self.on_host(|| {
            let mut same = None;
            // A file that is held keeps its inode number, so the number alone identifies it.
            if let Some((file, identity)) = known {
                let status = directory.status_of(name)?;
                same = (status.identity == identity).then_some((file, status));
            }
            let is_newly_held = same.is_none();
            let (file, status) = same.map_or_else(|| hold(directory, name), Ok)?;
            Ok((Found { owner: owners.of(&*file, &status, user), file, status }, is_newly_held))
        })
    }

    /// Lets the guest know a file as `name`.
    pub(super) fn enter(
        &mut self,
        (parent, name): (u64, &CStr),
        place: Place,
        found: &Found,
    ) -> Result<Entry> {
        let is_new_directory = found.status.kind == FileType::Directory
            && self.nodes.find((parent, name), &found.status, place).is_none();
        let is_local = is_new_directory && self.is_local(&found.file);
        let id = match self.nodes.find((parent, name), &found.status, place) {
            Some(id) => id,
            None => {
                let id = self.nodes.unused_id();
                self.nodes.add(
                    id,
                    (parent, name),
                    place,
                    (&found.file, &found.status),
                    is_local,
                )?;
                id
            }
        };
        self.nodes.relocate(id, parent, name);
        self.nodes.rename(parent, name, Some(id));
        self.nodes.count_lookup(id);
        // The directory may have changed before its watch began.
        match is_new_directory {
            true => self.examine(found.file.clone(), place).and_then(|again| self.tell(id, &again)),
            false => self.tell(id, found),
        }
    }

    pub fn is_overlay(&self) -> bool {
        self.share.config.is_overlay
    }

    pub(super) fn is_local(&mut self, directory: &Held) -> bool {
        let config = &self.share.config;
        self.on_host(|| host::reports_changes(config, directory))
    }

    /// Runs a request that Linux also makes to check an open's permissions.
    pub fn perhaps_for_an_open<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (thread, outcome) = (self.caller.thread, work(self));
        if matches!(outcome, Err(Errno::STALE)) {
            self.retries.note_stale_attributes(thread);
        }
        outcome
    }

    pub fn read_link(&mut self, id: u64) -> Result<Vec<u8>> {
        self.collect_events();
        self.check_whole_path(id)?;
        self.log_file(Use::Read, id)?;
        let link = self.file(id)?;
        Ok(self.on_host(|| link.read_link())?.into_bytes())
    }

    /// Whether the guest knows `name` as the very file that the host has there.
    pub(super) fn is_current(&mut self, parent: u64, name: &CStr) -> Result<bool> {
        let (directory, place) = self.locate(parent, name)?;
        let status = self.on_host(|| directory.status_of(name));
        let found = status.ok().and_then(|status| self.nodes.find((parent, name), &status, place));
        Ok(found.is_some() && found == self.nodes.child(parent, name))
    }

    /// Makes the caller walk its path again if a name on the way to `id` is stale.
    pub(super) fn check_path(&mut self, id: u64) -> Result<()> {
        let (thread, cause) = (self.caller.thread, self.first_misnamed(id));
        self.retries.refuse_once(thread, id, cause)
    }

    /// Like `check_path`, but also asks the host about names whose events come late or never.
    pub(super) fn check_whole_path(&mut self, id: u64) -> Result<()> {
        self.check_unwatched_names(id);
        self.check_path(id)
    }
}

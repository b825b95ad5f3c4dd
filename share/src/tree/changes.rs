//! Turns the host's events into changes, leaving out those that the guest caused.

use std::ffi::{CStr, CString};
use std::io;
use std::path::Path;
use std::time::Duration;

use rustix::io::{Errno, Result};
use slipway_guest::replay::{Change, Kind};

use super::outbox::{self, Outbox};
use super::{ROOT_ID, Tree};
use crate::Access;
use crate::watch::{Happened, Report};

pub struct Event {
    pub parent: u64,
    pub name: CString,
    pub happened: Happened,
    pub is_directory: bool,
}

/// Which events a request may raise for a name.
#[derive(Clone, Copy, PartialEq)]
pub enum Raises {
    Close,
    /// Any event that leaves the name as it is.
    Edit,
    Any,
}

struct Expected {
    ticket: u64,
    parent: u64,
    name: CString,
    raises: Raises,
    has_changed_name: bool,
}

impl Expected {
    fn covers(&self, event: &Event) -> bool {
        (self.parent, &self.name) == (event.parent, &event.name)
            && match self.raises {
                Raises::Close => event.happened == Happened::Closed,
                Raises::Edit => !event.happened.changes_the_name(),
                Raises::Any => true,
            }
    }
}

pub struct Changes {
    pub outbox: Outbox,
    /// The names that the requests in progress change.
    expected: Vec<Expected>,
    last_ticket: u64,
    /// How many of the host's own changes have been applied.
    pub applied: u64,
    /// The first half of a rename.
    moving: Option<Event>,
    /// In the root directory, report only the names that the guest knows.
    pub omits_unknown_names: bool,
}

impl Changes {
    pub fn listen(socket: &Path, omits_unknown_names: bool) -> io::Result<Self> {
        Ok(Self {
            outbox: Outbox::listen(socket)?,
            expected: Vec::new(),
            last_ticket: 0,
            applied: 0,
            moving: None,
            omits_unknown_names,
        })
    }

    pub fn last_ticket(&self) -> u64 {
        self.last_ticket
    }

    pub fn next_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// Whether a request in progress changes this name or its file.
    pub fn is_changing(&self, parent: u64, name: &CStr) -> bool {
        self.expected.iter().any(|expected| {
            (expected.parent, &*expected.name) == (parent, name) && expected.raises != Raises::Close
        })
    }

    /// Returns whether a request in progress has caused `event`.
    fn attribute_to_a_request(&mut self, event: &Event) -> bool {
        let mut is_expected = false;
        for expected in self.expected.iter_mut().filter(|expected| expected.covers(event)) {
            expected.has_changed_name |= event.happened.changes_the_name();
            is_expected = true;
        }
        is_expected
    }
}

impl Tree<'_> {
    /// Runs `work` on the guest's behalf. The events that it raises are not sent back to the guest.
    pub fn for_the_guest<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.collect_events();
        let result = work(self);
        self.discard_own_events();
        result
    }

    pub(super) fn expect(&mut self, parent: u64, name: &CStr, raises: Raises) {
        let expected = Expected {
            ticket: self.ticket,
            parent,
            name: name.into(),
            raises,
            has_changed_name: false,
        };
        self.changes.expected.push(expected);
    }

    /// Call before the guest changes a file.
    pub(super) fn expect_change(&mut self, id: u64) -> Result<()> {
        let node = self.nodes.get_mut(id)?;
        if node.place.access != Access::Writable {
            return Err(Errno::ROFS);
        }
        node.told = None;
        let (parent, name) = self.nodes.name_of(id)?;
        self.expect(parent, &name, Raises::Edit);
        Ok(())
    }

    /// Ends this request's expectations.
    pub(super) fn discard_own_events(&mut self) {
        let ticket = self.ticket;
        let is_ours = |expected: &Expected| expected.ticket == ticket;
        if !self.changes.expected.iter().any(is_ours) {
            return;
        } else if self.share.watcher.is_exact() {
            self.read_events();
        } else {
            let changed = self
                .changes
                .expected
                .iter()
                .filter(|expected| is_ours(expected) && expected.raises != Raises::Close);
            let mut names: Vec<_> =
                changed.map(|expected| (expected.parent, expected.name.clone())).collect();
            names.dedup();
            names.into_iter().for_each(|(parent, name)| self.remember_own_change(parent, name));
        }
        let ended: Vec<_> =
            self.changes.expected.extract_if(.., |expected| is_ours(expected)).collect();
        for Expected { parent, name, has_changed_name, raises, .. } in ended {
            // The host may have changed this very name at the same moment.
            let is_in_doubt =
                has_changed_name || raises == Raises::Any && !self.share.watcher.is_exact();
            if is_in_doubt && self.check_name(parent, &name) {
                self.revoke_if_moved_unseen(parent, &name);
                self.mark_stale_unseen(parent);
            }
        }
    }

    /// Closes descriptors outside a request of the guest to close them. The guest must not mistake
    /// that for a close on the host.
    pub(super) fn close_unnoticed(&mut self, id: u64) {
        let Ok((parent, name)) = self.nodes.name_of(id) else { return };
        let request = self.ticket;
        self.ticket = self.changes.next_ticket();
        self.expect(parent, &name, Raises::Close);
        self.discard_own_events();
        self.ticket = request;
    }

    pub fn pass_on_changes(&mut self) -> Option<Duration> {
        // If a rename's second half has not arrived by the next poll, it never will.
        let waiting = self.changes.moving.as_ref().map(|event| event.happened);
        self.collect_events();
        self.apply_hints();
        let share = self.share;
        if waiting.is_some() {
            let _turn = self.on_host(|| share.reading_events.lock());
            if let Some(event) =
                self.changes.moving.take_if(|event| Some(event.happened) == waiting)
            {
                self.note_move(event, None);
            }
        }
        let pause = self.changes.outbox.send();
        pause.or(self.changes.moving.as_ref().map(|_| outbox::PAUSE))
    }

    /// Applies every event that an exact watcher has reported so far.
    pub(super) fn collect_events(&mut self) {
        let share = self.share;
        // A thread that has taken the events holds the lock until it has applied them.
        let has_events = || share.watcher.has_reports() || share.reading_events.is_locked();
        if share.watcher.is_exact() && self.on_host(has_events) {
            self.read_events();
        }
        self.changes_seen = self.changes.applied;
    }

    fn read_events(&mut self) {
        let share = self.share;
        let (_turn, reports) =
            self.on_host(|| (share.reading_events.lock(), share.watcher.reports()));
        for report in reports {
            match report {
                Report::Lost => self.note_lost_events(),
                Report::Ended(watch) => self.nodes.end_watch(watch),
                Report::Event { watch, name, happened, is_directory } => {
                    match (self.nodes.watched(watch), name) {
                        (Some(parent), Some(name)) => {
                            let event = Event { parent, name, happened, is_directory };
                            if !self.changes.attribute_to_a_request(&event) {
                                self.apply(event);
                            }
                        }
                        // A change to any other directory is also reported to its parent.
                        (Some(ROOT_ID), None) => {
                            self.changes.applied += 1;
                            self.mark_stale_unseen(ROOT_ID);
                        }
                        _ => {}
                    }
                }
            }
        }
        self.changes_seen = self.changes.applied;
    }

    pub(super) fn note_lost_events(&mut self) {
        self.changes.applied += 1;
        self.changes.outbox.add(Change::lost());
        self.stale.has_lost_events = true;
    }

    /// Marks a file stale and prompts the agent. The change is not replayed, so nothing else would
    /// wake the agent.
    fn mark_stale_unseen(&mut self, id: u64) {
        self.mark_file_stale(id);
        self.changes.outbox.prompt();
    }

    /// Applies one of the host's own changes.
    pub(super) fn apply(&mut self, event: Event) {
        let Event { parent, ref name, happened, .. } = event;
        self.changes.applied += 1;
        if !self.locate(parent, name).is_ok_and(|(_, place)| place.access != Access::Hidden) {
            return;
        }
        if happened.changes_the_name() {
            self.mark_file_stale(parent);
        }
        if self.changes.omits_unknown_names
            && parent == ROOT_ID
            && self.nodes.child(parent, name).is_none()
        {
            return;
        }
        // A new file may have reused the inode number of the file that it replaces.
        if !(happened.changes_the_name() && self.check_name(parent, name))
            && let Some(id) = self.nodes.child(parent, name)
        {
            self.mark_file_stale(id);
        }
        self.note(event);
    }

    fn note(&mut self, event: Event) {
        match (self.changes.moving.take(), event.happened) {
            (Some(from), Happened::MovedTo(number))
                if from.happened == Happened::MovedFrom(number) =>
            {
                return self.note_move(from, Some(event));
            }
            (Some(from), _) => self.note_move(from, None),
            (None, _) => {}
        }
        let kind = match event.happened {
            Happened::MovedFrom(_) => return self.changes.moving = Some(event),
            Happened::Created | Happened::MovedTo(_) => Kind::Created,
            Happened::Removed => Kind::Removed,
            Happened::Written => Kind::Written,
            Happened::Closed => Kind::Closed,
            Happened::Attributes => Kind::Attributes,
        };
        self.report(kind, &event, None);
    }

    fn note_move(&mut self, from: Event, to: Option<Event>) {
        let known = self.nodes.child(from.parent, &from.name);
        let mut place =
            |event: &Event| self.locate(event.parent, &event.name).ok().map(|(_, place)| place);
        match to {
            Some(to) if place(&from) == place(&to) => {
                self.report(Kind::Renamed, &from, Some(&to));
                if let Some(id) = known {
                    self.nodes.relocate(id, to.parent, &to.name);
                }
            }
            to => {
                self.report(Kind::Removed, &from, None);
                if let Some(to) = &to {
                    self.report(Kind::Created, to, None);
                }
                // The directory may have left the share. The guest must not see what is put in it
                // from now on.
                if from.is_directory
                    && self.is_current(from.parent, &from.name) != Ok(true)
                    && let Some(id) = known
                {
                    self.nodes.revoke(id);
                    self.stale.add_dropped_name(from.parent, &from.name);
                }
            }
        }
    }

    fn report(&mut self, kind: Kind, event: &Event, to: Option<&Event>) {
        let path = |event: &Event| self.nodes.path(event.parent, &event.name);
        if let Some((path, new_path)) = path(event).zip(to.map_or(Some("".into()), path)) {
            let is_directory = event.is_directory;
            self.changes.outbox.add(Change { kind, is_directory, path, new_path });
        }
    }
}

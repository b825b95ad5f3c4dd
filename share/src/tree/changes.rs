//! Turns the host's inotify events into changes, leaving out those that the guest caused.

use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;
use std::path::Path;
use std::time::Duration;

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::inotify::{self, ReadFlags as Flags};
use slipway_guest::replay::{Change, Kind};

use super::Tree;
use crate::Access;
use crate::outbox::{self, Outbox};

/// A host that never stops changing files must not keep the server from the guest. This is twice
/// what Linux queues by default, so all that came before a request is seen.
const MAX_EVENTS_AT_ONCE: usize = 32_768;
const OF_A_NAME: Flags =
    Flags::CREATE.union(Flags::DELETE).union(Flags::MOVED_FROM).union(Flags::MOVED_TO);

struct Event {
    parent: u64,
    name: CString,
    flags: Flags,
    cookie: u32,
}

pub struct Changes {
    pub outbox: Outbox,
    /// The names that the current request changes, and the events that it may raise for each.
    expected: Vec<(u64, CString, Flags)>,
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
            moving: None,
            omits_unknown_names,
        })
    }

    pub fn expect(&mut self, parent: u64, name: &CStr) {
        self.expected.push((parent, name.into(), Flags::all()));
    }

    pub fn expect_close(&mut self, parent: u64, name: &CStr) {
        self.expected.push((parent, name.into(), Flags::CLOSE_WRITE));
    }

    fn is_expected(&self, event: &Event) -> bool {
        let matches = |(parent, name, flags): &(u64, CString, Flags)| {
            (*parent, name) == (event.parent, &event.name) && flags.contains(event.flags)
        };
        self.expected.iter().any(matches)
    }
}

impl Tree {
    /// Runs `work` on the guest's behalf. The events that it raises are not sent back to the guest.
    pub fn for_the_guest<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.collect_events();
        let result = work(self);
        if !self.changes.expected.is_empty() {
            self.collect_events();
            self.changes.expected.clear();
        }
        result
    }

    /// Discards the event from a close by the server, which the guest must not mistake for a close
    /// on the host.
    pub fn discard_close_event(&mut self, id: u64) {
        let Ok(node) = self.nodes.get(id) else { return };
        self.changes.expect_close(node.parent, &node.name);
        self.collect_events();
        self.changes.expected.pop();
    }

    pub fn pass_on_changes(&mut self) -> Option<Duration> {
        // If a rename's second half has not arrived by the next poll, it never will.
        let waiting = self.changes.moving.as_ref().map(|event| event.cookie);
        self.collect_events();
        if let Some(event) = self.changes.moving.take_if(|event| Some(event.cookie) == waiting) {
            self.note_move(event, None);
        }
        let pause = self.changes.outbox.send();
        pause.or(self.changes.moving.as_ref().map(|_| outbox::PAUSE))
    }

    pub fn collect_events(&mut self) {
        let Some(watcher) = self.nodes.watcher() else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(watcher, &mut buffer);
        let mut events = Vec::new();
        while (events.len() < MAX_EVENTS_AT_ONCE || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(CString::from);
            events.push((event.wd(), name, event.events(), event.cookie()));
        }
        for (watch, name, flags, cookie) in events {
            if flags.contains(Flags::QUEUE_OVERFLOW) {
                self.changes.outbox.add(Change::lost());
                self.check_files(false);
            } else if flags.contains(Flags::IGNORED) {
                self.nodes.end_watch(watch);
            } else if let Some(parent) = self.nodes.watched(watch) {
                match name {
                    Some(name) => self.sort(Event { parent, name, flags, cookie }),
                    // A change to any other directory is also reported to its parent.
                    None if parent == ROOT_ID => self.mark_stale_unseen(parent),
                    None => {}
                }
            }
        }
    }

    /// Marks a file stale and prompts the agent. The change is not replayed, so nothing else would
    /// wake the agent.
    fn mark_stale_unseen(&mut self, id: u64) {
        self.mark_file_stale(id);
        self.changes.outbox.prompt();
    }

    fn sort(&mut self, event: Event) {
        let Event { parent, ref name, flags, .. } = event;
        if self.changes.is_expected(&event) {
            // The host may have changed this very name at the same moment.
            if flags.intersects(OF_A_NAME) && self.check_name(parent, name) {
                self.mark_stale_unseen(parent);
            }
        } else if self.locate(parent, name).is_ok_and(|(_, at)| at.access != Access::Hidden) {
            if flags.intersects(OF_A_NAME) {
                self.mark_file_stale(parent);
            }
            if self.changes.omits_unknown_names
                && parent == ROOT_ID
                && self.nodes.child(parent, name).is_none()
            {
                return;
            }
            // A new file may have reused the inode number of the file that it replaces.
            if !(flags.intersects(OF_A_NAME) && self.check_name(parent, name))
                && let Some(id) = self.nodes.child(parent, name)
            {
                self.mark_file_stale(id);
            }
            self.note(event);
        }
    }

    fn note(&mut self, event: Event) {
        match self.changes.moving.take() {
            Some(from) if from.cookie == event.cookie => return self.note_move(from, Some(event)),
            Some(from) => self.note_move(from, None),
            None => {}
        }
        let kind = match event.flags - Flags::ISDIR {
            Flags::MOVED_FROM => return self.changes.moving = Some(event),
            Flags::CREATE | Flags::MOVED_TO => Kind::Created,
            Flags::DELETE => Kind::Removed,
            Flags::MODIFY => Kind::Written,
            Flags::CLOSE_WRITE => Kind::Closed,
            _ => Kind::Attributes,
        };
        self.report(kind, &event, None);
    }

    fn note_move(&mut self, from: Event, to: Option<Event>) {
        let known = self.nodes.child(from.parent, &from.name);
        let mut access =
            |event: &Event| self.locate(event.parent, &event.name).ok().map(|(_, at)| at.access);
        match to {
            Some(to) if access(&from) == access(&to) => {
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
                if from.flags.contains(Flags::ISDIR)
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
            let is_directory = event.flags.contains(Flags::ISDIR);
            self.changes.outbox.add(Change { kind, is_directory, path, new_path });
        }
    }
}

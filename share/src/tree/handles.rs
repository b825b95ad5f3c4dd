//! The files and directories that the guest has open.
//!
//! A guest may open more files than a process can, so only the latest handles keep their
//! descriptors. The others are reopened on their next use, and must then be the same file.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rustix::io::{Errno, Result};

use super::Tree;
use super::changes::Raises;
use crate::host::locks::Mode;
use crate::host::{Generation, Held, reopen};
use crate::protocol::numbers::OpenFlags;

const MAX_HANDLES: usize = 1 << 16;

enum Descriptor {
    Open(Held),
    Evicted(Generation),
}

pub struct Handle {
    descriptor: Descriptor,
    pub node: u64,
    pub access: OpenFlags,
    pub flock: Mode,
}

#[derive(Default)]
pub struct Handles {
    pub all: HashMap<u64, Handle>,
    /// The handles that have a descriptor.
    open: BTreeSet<u64>,
    /// Eviction is round-robin, by handle number.
    last_evicted: u64,
    /// Open files that have been unlinked. Each is pinned until its last handle is closed.
    unlinked: HashSet<u64>,
    /// The size limit for each of `open` and `unlinked`.
    max_descriptors: usize,
}

impl Handles {
    pub fn new(max_descriptors: usize) -> Self {
        Self { max_descriptors, ..Self::default() }
    }
}

impl Tree<'_> {
    pub(super) fn make_room_for_a_handle(&mut self) -> Result<()> {
        if self.handles.all.len() < MAX_HANDLES {
            self.free_a_descriptor()
        } else {
            Err(Errno::NFILE)
        }
    }

    pub(super) fn add_handle(&mut self, node: u64, file: Held, flags: OpenFlags) -> Result<u64> {
        let number = self.nodes.unused_id();
        self.add_handle_as(number, node, file, flags).map(|()| number)
    }

    pub(super) fn add_handle_as(
        &mut self,
        number: u64,
        id: u64,
        file: Held,
        flags: OpenFlags,
    ) -> Result<()> {
        let node = self.nodes.get_mut(id)?;
        node.open_handles += 1;
        node.descriptors.push(Arc::clone(&file));
        let handle = Handle {
            descriptor: Descriptor::Open(file),
            node: id,
            access: flags.only_access(),
            flock: Mode::Unlocked,
        };
        self.handles.all.insert(number, handle);
        self.handles.open.insert(number);
        Ok(())
    }

    /// A well-behaved guest uses a missing handle only if a restore has dropped it.
    pub(super) fn handle_entry(&mut self, number: u64) -> Result<&mut Handle> {
        self.handles.all.get_mut(&number).ok_or(Errno::STALE)
    }

    pub fn handle(&mut self, number: u64) -> Result<Held> {
        let handle = self.handle_entry(number)?;
        let (id, access, generation) = match &handle.descriptor {
            Descriptor::Open(file) => return Ok(Arc::clone(file)),
            Descriptor::Evicted(generation) => (handle.node, handle.access, *generation),
        };
        self.free_a_descriptor()?;
        let source = self.source(id)?;
        let file = self.on_host(|| match source.status()?.generation() == generation {
            true => reopen(&source, access.for_the_host()),
            false => Err(Errno::STALE),
        })?;
        // Another request may have reopened the handle meanwhile.
        if let Descriptor::Open(earlier) = &self.handle_entry(number)?.descriptor {
            return Ok(Arc::clone(earlier));
        }
        self.nodes.get_mut(id)?.descriptors.push(Arc::clone(&file));
        self.handle_entry(number)?.descriptor = Descriptor::Open(Arc::clone(&file));
        self.handles.open.insert(number);
        Ok(file)
    }

    /// The descriptor of a file that has lost its name may allow more than the handle does.
    pub fn readable_handle(&mut self, number: u64) -> Result<Held> {
        if self.handle_entry(number)?.access.reads() {
            self.handle(number)
        } else {
            Err(Errno::BADF)
        }
    }

    /// An open file that the guest is about to change.
    pub fn writable_handle(&mut self, number: u64, drops_privileges: bool) -> Result<Held> {
        let Handle { node: id, access, .. } = *self.handle_entry(number)?;
        if !access.writes() {
            return Err(Errno::BADF);
        }
        // The handle stays usable if the host has taken its file out of the share.
        let _ = self.expect_change(id);
        if drops_privileges {
            let _ = self.drop_privileges(id);
        }
        self.handle(number)
    }

    /// Takes a handle's descriptor out of the tables. It is closed at the next call to the host.
    fn retire(&mut self, number: u64, id: u64, descriptor: Descriptor) {
        let Descriptor::Open(file) = descriptor else { return };
        self.handles.open.remove(&number);
        if let Ok(node) = self.nodes.get_mut(id) {
            node.descriptors.retain(|other| !Arc::ptr_eq(other, &file));
        }
        self.nodes.to_close.push(file);
    }

    pub fn release(&mut self, number: u64) {
        match self.handle_entry(number).is_ok_and(|handle| handle.access.writes()) {
            true => self.for_the_guest(|tree| tree.close(number)),
            // Closing a file that was only read raises no event.
            false => self.close(number),
        }
    }

    pub(super) fn close(&mut self, number: u64) {
        // Another request may still share the descriptor, which would delay the end of its lock.
        self.release_flock(number);
        let Some(Handle { node: id, descriptor, access, .. }) = self.handles.all.remove(&number)
        else {
            return;
        };
        if access.writes()
            && let Ok((parent, name)) = self.nodes.name_of(id)
        {
            self.expect(parent, &name, Raises::Close);
        }
        self.retire(number, id, descriptor);
        let mut is_last = true;
        if let Ok(node) = self.nodes.get_mut(id) {
            node.open_handles -= 1;
            is_last = node.open_handles == 0;
        }
        if is_last && self.handles.unlinked.remove(&id) {
            self.nodes.unpin(id);
        }
        self.unlock_where(id, |lock| lock.handle == number);
    }

    pub(super) fn close_all(&mut self) {
        let max_descriptors = self.handles.max_descriptors;
        let old = std::mem::replace(&mut self.handles, Handles::new(max_descriptors));
        for (number, handle) in old.all {
            self.retire(number, handle.node, handle.descriptor);
            let _ = self.nodes.get_mut(handle.node).map(|node| node.open_handles = 0);
        }
    }

    /// Call before the guest unlinks or replaces a name. An open file must stay readable
    /// afterwards.
    pub(super) fn keep_if_open(&mut self, parent: u64, name: &CStr) -> Result<()> {
        let is_open = |id: &u64| self.nodes.get(*id).is_ok_and(|node| node.open_handles > 0);
        match self.nodes.child(parent, name).filter(is_open).map(|id| self.pin_unlinked(id)) {
            // The host has replaced the file, so the name belongs to another one.
            None | Some(Err(Errno::STALE)) => Ok(()),
            Some(outcome) => outcome,
        }
    }

    fn pin_unlinked(&mut self, id: u64) -> Result<()> {
        if self.handles.unlinked.contains(&id) {
            return Ok(());
        } else if self.handles.unlinked.len() >= self.handles.max_descriptors {
            return Err(Errno::NFILE);
        }
        let source = self.source(id)?;
        let lasting = self.lasting(id, source)?;
        if self.nodes.get(id)?.open_handles > 0 {
            self.nodes.pin(id, lasting)?;
            self.handles.unlinked.insert(id);
        }
        Ok(())
    }

    fn has_its_name(&mut self, id: u64) -> Result<bool> {
        let (parent, name) = self.nodes.name_of(id)?;
        let directory = self.file(parent)?;
        let status = self.on_host(|| directory.status_of(&name))?;
        Ok(self.nodes.get(id)?.is(&status))
    }

    fn free_a_descriptor(&mut self) -> Result<()> {
        if self.handles.open.len() < self.handles.max_descriptors {
            return Ok(());
        }
        for _ in 0..self.handles.open.len() {
            let Handles { open, last_evicted, .. } = &mut self.handles;
            let later = open.range(last_evicted.saturating_add(1)..).next();
            *last_evicted = *later.or(open.first()).ok_or(Errno::NFILE)?;
            if self.evict(self.handles.last_evicted).is_ok() {
                return Ok(());
            }
        }
        Err(Errno::NFILE)
    }

    /// The descriptor of a handle that is neither locked nor in use by a request.
    fn idle_descriptor(&mut self, number: u64) -> Result<Held> {
        // One reference is the handle's, and one is the node's.
        const WHEN_IDLE: usize = 2;
        let id = self.handle_entry(number)?.node;
        let is_locked = self.locks.has_descriptor_of(id);
        match self.handle_entry(number)? {
            Handle { descriptor: Descriptor::Open(file), flock: Mode::Unlocked, .. }
                if !is_locked && Arc::strong_count(file) <= WHEN_IDLE =>
            {
                Ok(Arc::clone(file))
            }
            _ => Err(Errno::BUSY),
        }
    }

    fn evict(&mut self, number: u64) -> Result<()> {
        let file = self.idle_descriptor(number)?;
        let generation = self.on_host(move || file.status())?.generation();
        let id = self.handle_entry(number)?.node;
        if self.has_its_name(id) != Ok(true) {
            self.pin_unlinked(id)?;
        }
        self.idle_descriptor(number)?;
        let descriptor = std::mem::replace(
            &mut self.handle_entry(number)?.descriptor,
            Descriptor::Evicted(generation),
        );
        self.retire(number, id, descriptor);
        self.close_unnoticed(id);
        Ok(())
    }
}

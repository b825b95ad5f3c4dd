//! The files and directories that the guest has open.
//!
//! A guest may open more files than a process can, so only the latest handles keep their
//! descriptors. The others are reopened on their next use, and must then be the same file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, OFlags, StatxFlags};
use rustix::io::{Errno, Result};

use super::Tree;
use super::locks::Mode;
use crate::host::{host_flags, identity, reopen, stat_in};

const MAX_HANDLES: usize = 1 << 16;

/// Distinguishes a file from a later one that reuses its name and inode number.
type BirthTime = Option<(i64, u32)>;

fn birth_time(file: impl AsFd) -> BirthTime {
    let born = fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?.stx_btime;
    Some((born.tv_sec, born.tv_nsec))
}

enum Descriptor {
    Open(File),
    Evicted(OFlags, BirthTime),
}

pub struct Handle {
    descriptor: Descriptor,
    pub node: u64,
    pub flock: Mode,
}

#[derive(Default)]
pub struct Handles {
    pub all: HashMap<u64, Handle>,
    /// The handles that have a descriptor. Each pins its node.
    open: BTreeSet<u64>,
    /// Eviction is round-robin, by handle number.
    last_evicted: u64,
    /// Open files that have been unlinked. Each is pinned until its last handle is closed.
    unlinked: HashSet<u64>,
    /// The size limit for each of `open` and `unlinked`.
    pub max_descriptors: usize,
}

impl Handles {
    pub fn new(max_descriptors: usize) -> Self {
        Self { max_descriptors, ..Self::default() }
    }
}

impl Tree {
    pub fn make_room_for_a_handle(&mut self) -> Result<()> {
        if self.handles.all.len() < MAX_HANDLES {
            self.free_a_descriptor()
        } else {
            Err(Errno::NFILE)
        }
    }

    pub fn add_handle(&mut self, node: u64, file: OwnedFd) -> Result<u64> {
        let number = self.nodes.unused_id();
        self.add_handle_as(number, node, file).map(|()| number)
    }

    pub fn add_handle_as(&mut self, number: u64, node: u64, file: OwnedFd) -> Result<()> {
        self.nodes.pin(node)?;
        self.nodes.get_mut(node)?.open_handles += 1;
        let descriptor = Descriptor::Open(file.into());
        self.handles.all.insert(number, Handle { descriptor, node, flock: Mode::Unlocked });
        self.handles.open.insert(number);
        Ok(())
    }

    /// A well-behaved guest uses a missing handle only if a restore has dropped it.
    pub fn handle_entry(&mut self, number: u64) -> Result<&mut Handle> {
        self.handles.all.get_mut(&number).ok_or(Errno::STALE)
    }

    pub fn handle(&mut self, number: u64) -> Result<&mut File> {
        if let Handle { descriptor: Descriptor::Evicted(flags, born), node, .. } =
            *self.handle_entry(number)?
        {
            self.free_a_descriptor()?;
            let held = self.nodes.file(node)?;
            if birth_time(&held) != born {
                return Err(Errno::STALE);
            }
            let file = reopen(&held, flags)?;
            self.nodes.pin(node)?;
            self.handle_entry(number)?.descriptor = Descriptor::Open(file.into());
            self.handles.open.insert(number);
        }
        match &mut self.handle_entry(number)?.descriptor {
            Descriptor::Open(file) => Ok(file),
            Descriptor::Evicted(..) => Err(Errno::STALE),
        }
    }

    /// An open file that the guest is about to change.
    pub fn writable_handle(&mut self, number: u64) -> Result<&mut File> {
        let id = self.handle_entry(number)?.node;
        // The descriptor itself says whether it may be written.
        let _ = self.writable(id);
        self.handle(number)
    }

    pub fn close(&mut self, number: u64) {
        let Some(Handle { node: id, .. }) = self.handles.all.remove(&number) else { return };
        if self.handles.open.remove(&number) {
            self.nodes.unpin(id);
        }
        let mut is_last = true;
        if let Ok(node) = self.nodes.get_mut(id) {
            self.changes.expect_close(node.parent, &node.name);
            node.open_handles -= 1;
            is_last = node.open_handles == 0;
        }
        if is_last && self.handles.unlinked.remove(&id) {
            self.nodes.unpin(id);
        }
        self.unlock_where(id, |lock| lock.handle == number);
        self.locks.wake();
    }

    /// Call before the guest unlinks or replaces a name. An open file must stay readable
    /// afterwards.
    pub fn keep_if_open(&mut self, parent: u64, name: &CStr) -> Result<()> {
        let is_open = |id: &u64| self.nodes.get(*id).is_ok_and(|node| node.open_handles > 0);
        match self.nodes.child(parent, name).filter(is_open).map(|id| self.pin_unlinked(id)) {
            // The host has replaced the file, so the name belongs to another one.
            None | Some(Err(Errno::STALE)) => Ok(()),
            Some(outcome) => outcome,
        }
    }

    fn pin_unlinked(&mut self, id: u64) -> Result<()> {
        if !self.handles.unlinked.contains(&id) {
            if self.handles.unlinked.len() >= self.handles.max_descriptors {
                return Err(Errno::NFILE);
            }
            self.nodes.pin(id)?;
            self.handles.unlinked.insert(id);
        }
        Ok(())
    }

    fn has_its_name(&mut self, id: u64) -> Result<bool> {
        let directory = self.nodes.file(self.nodes.get(id)?.parent)?;
        let node = self.nodes.get(id)?;
        Ok(identity(&stat_in(&directory, &node.name)?) == node.identity)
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

    fn evict(&mut self, number: u64) -> Result<()> {
        let Handle { node: id, flock, .. } = *self.handle_entry(number)?;
        if flock != Mode::Unlocked || self.locks.has_descriptor_of(id) {
            return Err(Errno::BUSY);
        }
        if self.has_its_name(id) != Ok(true) {
            self.pin_unlinked(id)?;
        }
        let file = self.handle(number)?;
        let flags = host_flags(fs::fcntl_getfl(&file)?.bits()) - OFlags::TRUNC;
        let evicted = Descriptor::Evicted(flags, birth_time(&file));
        self.handle_entry(number)?.descriptor = evicted;
        self.handles.open.remove(&number);
        self.nodes.unpin(id);
        self.discard_close_event(id);
        Ok(())
    }
}

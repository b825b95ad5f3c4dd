//! SQLite in WAL mode keeps an index in a file that all its processes map, and the guest's mapping
//! is not the host's. So only one side at a time may have that file, and the other side is stopped
//! at the database itself, where SQLite reports "database is locked".

use std::ffi::CString;
use std::sync::Arc;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::ranges::{Lock, conflict_on_the_host};
use crate::Access;
use crate::host::locks::Mode;
use crate::host::{hold, reopen};
use crate::tree::Tree;

const INDEX_SUFFIX: &[u8] = b"-shm";
/// An offset in the index. Each process that has mapped the index holds a shared lock here.
const DEAD_MAN_SWITCH: u64 = 128;
/// An offset in the database. A process locks this byte briefly before it may read.
const PENDING_BYTE: u64 = 0x4000_0000;

impl Tree<'_> {
    fn is_index(&self, id: u64) -> bool {
        self.nodes.get(id).is_ok_and(|node| node.name.to_bytes().ends_with(INDEX_SUFFIX))
    }

    fn database_of(&self, index: u64) -> Option<u64> {
        let node = self.nodes.get(index).ok()?;
        let name = CString::new(node.name.to_bytes().strip_suffix(INDEX_SUFFIX)?).ok()?;
        self.nodes.child(node.parent, &name)
    }

    fn is_index_held_elsewhere(&mut self, database: u64) -> Option<()> {
        let node = self.nodes.get(database).ok()?;
        let name = CString::new([node.name.to_bytes(), INDEX_SUFFIX].concat()).ok()?;
        let (directory, place) = self.locate(node.parent, &name).ok()?;
        self.on_host(|| {
            let (index, status) = hold(&directory, &name).ok()?;
            if place.access == Access::Hidden || status.kind != FileType::RegularFile {
                return None;
            }
            let index = reopen(&index, OFlags::RDONLY).ok()?;
            conflict_on_the_host(&index, &Lock::on_byte(DEAD_MAN_SWITCH, Mode::Exclusive)).map(drop)
        })
    }

    fn reserve(&mut self, id: Option<u64>, byte: Option<u64>) -> Result<()> {
        let id = id.filter(|id| self.locks.files.get(id).is_some_and(|ranges| ranges.is_writable));
        id.map_or(Ok(()), |id| self.change_ranges(id, |ranges| ranges.reserve(byte)))
    }

    /// Call before taking `wanted`. Fails if the other side holds the index.
    pub(super) fn claim_index(&mut self, id: u64, wanted: &Lock) -> Result<()> {
        let ranges = self.locks.files.get(&id).ok_or(Errno::BADF)?;
        if self.is_index(id) && wanted.covers(DEAD_MAN_SWITCH) {
            let switch = Lock::on_byte(DEAD_MAN_SWITCH, Mode::Exclusive);
            let index = Arc::clone(&ranges.file);
            if self.on_host(move || conflict_on_the_host(&index, &switch)).is_some() {
                return Err(Errno::AGAIN);
            }
            self.reserve(Some(id), Some(DEAD_MAN_SWITCH))?;
            return self.reserve(self.database_of(id), Some(PENDING_BYTE));
        }
        let is_about_to_read =
            (wanted.first, wanted.last, wanted.mode) == (PENDING_BYTE, PENDING_BYTE, Mode::Shared);
        match is_about_to_read && ranges.reserved.is_none() {
            true => self.is_index_held_elsewhere(id).map_or(Ok(()), |()| Err(Errno::AGAIN)),
            false => Ok(()),
        }
    }

    /// Call after each change to a file's locks.
    pub(super) fn release_index_if_unused(&mut self, id: u64) {
        let is_unused = self.locks.files.get(&id).is_some_and(|ranges| {
            ranges.reserved == Some(DEAD_MAN_SWITCH)
                && !ranges.held.iter().any(|lock| lock.covers(DEAD_MAN_SWITCH))
        });
        if is_unused {
            let _ = self.reserve(Some(id), None);
            let _ = self.reserve(self.database_of(id), None);
        }
    }
}

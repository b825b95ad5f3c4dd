//! The `fcntl` locks on one file. The guest's owners are told apart here, and the host sees their
//! union, as the locks of one open file description.

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::host::Held;
use crate::host::locks::{self, LAST_BYTE, Mode, Range};

const MAX_RANGES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub first: u64,
    pub last: u64,
    pub mode: Mode,
    /// The guest's number for a process, or for an open file description.
    pub owner: u64,
    pub pid: u32,
    /// The handle through which the lock was taken.
    pub handle: u64,
}

impl Lock {
    pub fn on_byte(byte: u64, mode: Mode) -> Self {
        Self { first: byte, last: byte, mode, owner: 0, pid: 0, handle: 0 }
    }

    pub fn whole(mode: Mode) -> Self {
        Self { last: LAST_BYTE, ..Self::on_byte(0, mode) }
    }

    pub fn covers(&self, byte: u64) -> bool {
        (self.first..=self.last).contains(&byte)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    pub fn is_valid(&self) -> bool {
        self.first <= self.last && self.last <= LAST_BYTE
    }
}

/// Finds a lock that conflicts with `wanted` and belongs to an open file description other than
/// `file`.
pub fn conflict_on_the_host(file: &Held, &Lock { first, last, mode, .. }: &Lock) -> Option<Lock> {
    let found = locks::conflict(file.descriptor().ok()?, Range { first, last, mode })?;
    Some(Lock { last: found.last, ..Lock::on_byte(found.first, found.mode) })
}

#[derive(Clone)]
pub struct Ranges {
    pub file: Held,
    pub is_writable: bool,
    pub held: Vec<Lock>,
    /// A byte that the host sees locked exclusively, whatever the guest's owners have there.
    pub reserved: Option<u64>,
}

impl Ranges {
    /// The conflicting locks of the guest's other owners.
    pub fn conflicts<'a>(&'a self, wanted: &'a Lock) -> impl Iterator<Item = &'a Lock> {
        self.held.iter().filter(move |held| {
            held.owner != wanted.owner
                && held.overlaps(wanted)
                && held.mode.max(wanted.mode) == Mode::Exclusive
        })
    }

    /// Changes what an owner has in a range, or fails and changes nothing.
    pub fn set(&mut self, wanted: Lock) -> Result<()> {
        if wanted.mode != Mode::Unlocked
            && (self.conflicts(&wanted).next().is_some()
                || conflict_on_the_host(&self.file, &wanted).is_some())
        {
            return Err(Errno::AGAIN);
        }
        let mut held = Vec::new();
        for old in &self.held {
            if old.owner != wanted.owner || !old.overlaps(&wanted) {
                held.push(*old);
                continue;
            }
            if old.first < wanted.first {
                held.push(Lock { last: wanted.first - 1, ..*old });
            }
            if old.last > wanted.last {
                held.push(Lock { first: wanted.last + 1, ..*old });
            }
        }
        if wanted.mode != Mode::Unlocked {
            held.push(wanted);
        }
        if held.len() > MAX_RANGES {
            return Err(Errno::NOLCK);
        }
        let before = std::mem::replace(&mut self.held, held);
        self.show_the_host(&wanted).inspect_err(|_| {
            self.held = before;
            let _ = self.show_the_host(&wanted);
        })
    }

    pub fn reserve(&mut self, byte: Option<u64>) -> Result<()> {
        let before = std::mem::replace(&mut self.reserved, byte);
        let Some(changed) = byte.xor(before) else { return Ok(()) };
        self.show_the_host(&Lock::on_byte(changed, Mode::Exclusive))
            .inspect_err(|_| self.reserved = before)
    }

    /// Makes the host's locks within `range` the union of the guest's.
    pub fn show_the_host(&self, range: &Lock) -> Result<()> {
        let reserved = self.reserved.map(|byte| Lock::on_byte(byte, Mode::Exclusive));
        let near: Vec<&Lock> =
            self.held.iter().chain(&reserved).filter(|held| held.overlaps(range)).collect();
        let edges =
            near.iter().copied().chain([range]).flat_map(|lock| [lock.first, lock.last + 1]);
        let mut edges: Vec<u64> =
            edges.map(|edge| edge.clamp(range.first, range.last + 1)).collect();
        edges.sort_unstable();
        edges.dedup();
        edges.windows(2).try_for_each(|pair| {
            let mode = near.iter().filter(|held| held.covers(pair[0])).map(|held| held.mode).max();
            let part =
                Range { first: pair[0], last: pair[1] - 1, mode: mode.unwrap_or(Mode::Unlocked) };
            locks::set(self.file.descriptor()?, part)
        })
    }
}

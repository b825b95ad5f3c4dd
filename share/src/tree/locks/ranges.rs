//! The `fcntl` locks on one file. The guest's owners are told apart here, and the host sees their
//! union, as the locks of one open file description.

use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

pub const LAST_BYTE: u64 = i64::MAX as u64;
const MAX_RANGES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mode {
    Unlocked,
    Shared,
    Exclusive,
}

impl Mode {
    pub fn of_type(number: u32) -> Result<Self> {
        let all = [Self::Unlocked, Self::Shared, Self::Exclusive];
        all.into_iter().find(|mode| mode.as_type() == number).ok_or(Errno::INVAL)
    }

    pub fn as_type(self) -> u32 {
        [libc::F_UNLCK, libc::F_RDLCK, libc::F_WRLCK][self as usize] as u32
    }
}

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

    fn for_the_host(&self) -> libc::flock {
        libc::flock {
            l_type: self.mode.as_type() as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.first as _,
            l_len: if self.last == LAST_BYTE { 0 } else { (self.last - self.first + 1) as _ },
            l_pid: 0,
        }
    }
}

/// Finds a lock that conflicts with `wanted` and belongs to an open file description other than
/// `file`.
pub fn conflict_on_the_host(file: &OwnedFd, wanted: &Lock) -> Option<Lock> {
    let mut found = wanted.for_the_host();
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).ok()?;
    let mode = Mode::of_type(found.l_type as u32).ok().filter(|mode| *mode != Mode::Unlocked)?;
    let first = found.l_start as u64;
    let last = if found.l_len == 0 { LAST_BYTE } else { first + found.l_len as u64 - 1 };
    Some(Lock { last, ..Lock::on_byte(first, mode) })
}

pub struct Ranges {
    pub file: OwnedFd,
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
            let part = Lock::on_byte(pair[0], mode.unwrap_or(Mode::Unlocked));
            let part = Lock { last: pair[1] - 1, ..part }.for_the_host();
            fcntl(&self.file, FcntlArg::F_OFD_SETLK(&part))
                .map(drop)
                .map_err(|error| Errno::from_raw_os_error(error as i32))
        })
    }
}

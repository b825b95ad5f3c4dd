//! The guest's `flock` and `fcntl` locks, taken on the host so that host programs and other
//! machines see them. They belong to this process's descriptors, so they are released when the
//! process or the guest stops.

mod ranges;
mod sqlite;
mod waits;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::{Errno, Result};

pub use self::ranges::{LAST_BYTE, Lock, Mode};
use self::ranges::{Ranges, conflict_on_the_host};
use self::waits::{Awaited, Wait};
use super::Tree;
use crate::host::reopen;
use crate::nodes::Stamp;

#[derive(Default)]
pub struct Locks {
    /// The locks of each file, kept from its first lock until its last handle is closed.
    files: HashMap<u64, Ranges>,
    /// Waiting requests, keyed by guest thread.
    waits: HashMap<i32, Wait>,
    last_wait: u64,
    /// Whether the current request is `SETLKW`. The FUSE library does not distinguish it from
    /// `SETLK`.
    pub may_wait: bool,
    pub is_deferred: bool,
    pub has_news: bool,
}

impl Locks {
    pub fn has_descriptor_of(&self, id: u64) -> bool {
        self.files.contains_key(&id)
    }

    pub fn held_on(&self, id: u64) -> &[Lock] {
        self.files.get(&id).map_or(&[], |ranges| &ranges.held)
    }
}

impl Tree {
    /// The locks of a handle's file, with a descriptor that can take every lock that the handle
    /// can.
    fn ranges(&mut self, handle: u64) -> Result<(u64, &mut Ranges)> {
        let is_writable = fs::fcntl_getfl(self.handle(handle)?)?.intersects(OFlags::ACCMODE);
        let id = self.handle_entry(handle)?.node;
        if self.locks.files.get(&id).is_none_or(|ranges| is_writable && !ranges.is_writable) {
            let access = if is_writable { OFlags::RDWR } else { OFlags::RDONLY };
            let file: OwnedFd = reopen(&*self.nodes.file(id)?, access | OFlags::CLOEXEC)?;
            let ranges =
                Ranges { file, is_writable, held: self.locks.held_on(id).into(), reserved: None };
            // The old descriptor has only shared locks, and keeps them until the new one has them
            // too.
            ranges.show_the_host(&Lock::whole(Mode::Shared))?;
            self.locks.files.insert(id, ranges);
        }
        Ok((id, self.locks.files.get_mut(&id).ok_or(Errno::BADF)?))
    }

    /// The lock that conflicts with `wanted`, if any.
    pub fn test_lock(&mut self, wanted: &Lock) -> Result<Option<Lock>> {
        let ranges = self.ranges(wanted.handle)?.1;
        let of_the_guest = ranges.conflicts(wanted).next().copied();
        Ok(of_the_guest.or_else(|| conflict_on_the_host(&ranges.file, wanted)))
    }

    pub fn try_lock(&mut self, wanted: Lock, is_flock: bool) -> Result<()> {
        if is_flock {
            let operation = match wanted.mode {
                Mode::Unlocked => FlockOperation::NonBlockingUnlock,
                Mode::Shared => FlockOperation::NonBlockingLockShared,
                Mode::Exclusive => FlockOperation::NonBlockingLockExclusive,
            };
            let outcome = fs::flock(self.handle(wanted.handle)?, operation);
            // A conversion that fails has given up the old lock.
            self.handle_entry(wanted.handle)?.flock =
                outcome.map_or(Mode::Unlocked, |()| wanted.mode);
            return outcome;
        }
        let id = self.ranges(wanted.handle)?.0;
        let claimed =
            if wanted.mode == Mode::Unlocked { Ok(()) } else { self.claim_index(id, &wanted) };
        let outcome = claimed.and_then(|()| self.ranges(wanted.handle)?.1.set(wanted));
        self.release_index_if_unused(id);
        outcome
    }

    /// Whether the guest may have cached something that the lock's last holder has changed: the
    /// file itself, or one beside it, such as a journal.
    fn needs_invalidation(&mut self, id: u64) -> Result<bool> {
        self.collect_events();
        let stat = fs::fstat(self.nodes.file(id)?)?;
        let node = self.nodes.get(id)?;
        let parent = node.parent;
        if !self.is_followed(id, &stat) || node.told.is_some_and(|told| told != Stamp::of(&stat)) {
            self.mark_file_stale(id);
        }
        Ok(self.has_stale_entries(parent))
    }

    /// Handles a lock request. Sets `is_deferred` if it cannot be answered yet.
    pub fn lock(&mut self, thread: i32, wanted: Lock, is_flock: bool) -> Result<()> {
        let wait = self.locks.waits.remove(&thread);
        match wait {
            Some(Wait { awaited: Awaited::Pass(pass, _), .. }) if self.stale.has_ended(pass) => {
                return Ok(());
            }
            Some(Wait { awaited: Awaited::Pass(pass, since), .. }) => {
                return self.locks.defer(thread, wait, Awaited::Pass(pass, since));
            }
            Some(Wait { is_interrupted: true, .. }) => return Err(Errno::INTR),
            _ => {}
        }
        let id = self.handle_entry(wanted.handle)?.node;
        let awaited = match self.try_lock(wanted, is_flock) {
            Err(Errno::AGAIN) if self.locks.may_wait => {
                if !is_flock && self.locks.would_deadlock(id, &wanted) {
                    return Err(Errno::DEADLK);
                }
                Awaited::Lock(id, (!is_flock).then_some(wanted))
            }
            Err(error) => return Err(error),
            Ok(()) => {
                self.locks.wake();
                if wanted.mode == Mode::Unlocked || !self.needs_invalidation(id)? {
                    return Ok(());
                }
                Awaited::Pass(self.stale.next_pass(), Instant::now())
            }
        };
        if wait.is_none() || matches!(awaited, Awaited::Pass(..)) {
            self.changes.outbox.prompt();
        }
        self.locks.defer(thread, wait, awaited)
    }

    /// Drops the locks on a file that `is_ended` picks.
    pub fn unlock_where(&mut self, id: u64, is_ended: impl Fn(&Lock) -> bool) {
        let Some(ranges) = self.locks.files.get_mut(&id) else { return };
        if ranges.held.extract_if(.., |lock| is_ended(lock)).count() > 0 {
            let _ = ranges.show_the_host(&Lock::whole(Mode::Unlocked));
            self.release_index_if_unused(id);
            self.locks.wake();
        }
        if self.nodes.get(id).map_or(true, |node| node.open_handles == 0) {
            self.locks.files.remove(&id);
        }
    }
}

//! The guest's `flock` and `fcntl` locks, taken on the host so that host programs and other
//! machines see them. They belong to this process's descriptors, so they are released when the
//! process or the guest stops.

mod ranges;
mod sqlite;
mod waits;

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::{Errno, Result};

pub use self::ranges::Lock;
use self::ranges::{Ranges, conflict_on_the_host};
pub use self::waits::LockNews;
use self::waits::{Awaited, Wait};
use super::Tree;
use super::handles::Handle;
use super::nodes::Stamp;
use super::unwatched::Files;
use crate::host::locks::Mode;
use crate::host::reopen;

pub struct LockRequest {
    pub lock: Lock,
    pub is_flock: bool,
    pub may_wait: bool,
}

#[derive(Default)]
pub struct Locks {
    /// The locks of each file, kept from its first lock until its last handle is closed.
    files: HashMap<u64, Ranges>,
    /// By device number. One request at a time changes the byte-range locks on a file system.
    turns: HashMap<u64, Arc<Mutex<()>>>,
    /// Waiting requests, keyed by guest thread.
    waits: HashMap<u32, Wait>,
    last_wait: u64,
    news: Arc<LockNews>,
}

impl Locks {
    pub fn new(news: Arc<LockNews>) -> Self {
        Self { news, ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.files.clear();
        self.waits.clear();
    }

    pub fn has_descriptor_of(&self, id: u64) -> bool {
        self.files.contains_key(&id)
    }

    pub fn held_on(&self, id: u64) -> &[Lock] {
        self.files.get(&id).map_or(&[], |ranges| &ranges.held)
    }
}

impl Tree<'_> {
    /// Runs `work` while no other request can change the byte-range locks of `id`.
    fn in_turn<T>(&mut self, id: u64, work: impl FnOnce(&mut Self) -> T) -> T {
        let device = self.nodes.get(id).map_or(0, |node| node.identity.0);
        let turns = Arc::clone(self.locks.turns.entry(device).or_default());
        let _turn = self.on_host(|| turns.lock());
        work(self)
    }

    /// Has `change` work on a copy, so that other requests can go on reading the locks.
    fn change_ranges(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut Ranges) -> Result<()>,
    ) -> Result<()> {
        let mut ranges = self.locks.files.get(&id).ok_or(Errno::BADF)?.clone();
        let outcome = self.on_host(|| change(&mut ranges));
        self.locks.files.insert(id, ranges);
        outcome
    }

    /// Gives a handle's file a descriptor that can take every lock that the handle can.
    fn prepare_ranges(&mut self, handle: u64) -> Result<()> {
        let Handle { node: id, access, .. } = *self.handle_entry(handle)?;
        let is_writable = access.writes();
        if self.locks.files.get(&id).is_some_and(|ranges| ranges.is_writable || !is_writable) {
            return Ok(());
        }
        let (source, held) = (self.source(id)?, self.locks.held_on(id).into());
        let ranges = self.on_host(|| {
            let file = reopen(&source, if is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
            let ranges = Ranges { file, is_writable, held, reserved: None };
            // The old descriptor has only shared locks, and keeps them until the new one has them
            // too.
            ranges.show_the_host(&Lock::whole(Mode::Shared)).map(|()| ranges)
        })?;
        let old = self.locks.files.insert(id, ranges);
        self.nodes.to_close.extend(old.map(|ranges| ranges.file));
        Ok(())
    }

    /// The lock that conflicts with `wanted`, if any.
    pub fn test_lock(&mut self, wanted: &Lock) -> Result<Option<Lock>> {
        let id = self.handle_entry(wanted.handle)?.node;
        self.in_turn(id, |tree| {
            tree.prepare_ranges(wanted.handle)?;
            let ranges = tree.locks.files.get(&id).ok_or(Errno::BADF)?;
            let (of_the_guest, file) =
                (ranges.conflicts(wanted).next().copied(), Arc::clone(&ranges.file));
            Ok(of_the_guest.or_else(|| tree.on_host(move || conflict_on_the_host(&file, wanted))))
        })
    }

    fn try_flock(&mut self, handle: u64, mode: Mode) -> Result<()> {
        let operation = match mode {
            Mode::Unlocked => FlockOperation::NonBlockingUnlock,
            Mode::Shared => FlockOperation::NonBlockingLockShared,
            Mode::Exclusive => FlockOperation::NonBlockingLockExclusive,
        };
        let file = self.handle(handle)?;
        let descriptor = file.descriptor()?;
        // On Linux, a conversion that fails has given up the old lock. macOS would keep it.
        let give_up = |_: &Errno| _ = fs::flock(descriptor, FlockOperation::NonBlockingUnlock);
        let outcome = self.on_host(|| fs::flock(descriptor, operation).inspect_err(give_up));
        self.handle_entry(handle)?.flock = outcome.map_or(Mode::Unlocked, |()| mode);
        outcome
    }

    pub(super) fn release_flock(&mut self, handle: u64) {
        if self.handle_entry(handle).is_ok_and(|handle| handle.flock != Mode::Unlocked) {
            let _ = self.try_flock(handle, Mode::Unlocked);
            self.locks.wake();
        }
    }

    pub(super) fn try_lock(&mut self, wanted: Lock, is_flock: bool) -> Result<()> {
        if is_flock {
            return self.try_flock(wanted.handle, wanted.mode);
        }
        let id = self.handle_entry(wanted.handle)?.node;
        self.in_turn(id, |tree| {
            tree.prepare_ranges(wanted.handle)?;
            let claimed =
                if wanted.mode == Mode::Unlocked { Ok(()) } else { tree.claim_index(id, &wanted) };
            let outcome =
                claimed.and_then(|()| tree.change_ranges(id, |ranges| ranges.set(wanted)));
            tree.release_index_if_unused(id);
            outcome
        })
    }

    /// Whether the guest may have cached something that the lock's last holder has changed: the
    /// file itself, or one beside it, such as a journal.
    fn needs_invalidation(&mut self, id: u64) -> Result<bool> {
        self.collect_events();
        let status = self.status(id)?;
        let node = self.nodes.get(id)?;
        let parent = node.parent;
        if !self.is_followed(id, &status)
            || node.told.is_some_and(|told| told != Stamp::of(&status))
        {
            self.mark_file_stale(id);
        }
        if self.nodes.get(parent).is_ok_and(|directory| !directory.is_followed) {
            self.check_files(Files::RecentIn(parent));
        }
        Ok(self.has_stale_entries(parent))
    }

    /// Handles a lock request. If it is pending, the transport repeats it.
    pub fn lock_file(
        &mut self,
        LockRequest { lock: wanted, is_flock, may_wait }: LockRequest,
    ) -> Result<Poll<()>> {
        let thread = self.caller.thread;
        // The wait stays listed meanwhile, so that an interruption or a deadlock is not missed.
        let outcome = match self.locks.waits.get(&thread) {
            Some(Wait { awaited: Awaited::Pass(pass, _), .. }) if self.stale.has_ended(*pass) => {
                Ok(None)
            }
            Some(&Wait { awaited: Awaited::Pass(pass, since), .. }) => {
                Ok(Some(Awaited::Pass(pass, since)))
            }
            Some(Wait { is_interrupted: true, .. }) => Err(Errno::INTR),
            _ => self.acquire(wanted, is_flock, may_wait),
        };
        let earlier = self.locks.waits.remove(&thread);
        let Some(awaited) = outcome? else { return Ok(Poll::Ready(())) };
        let is_pass = |awaited: &Awaited| matches!(awaited, Awaited::Pass(..));
        if earlier.as_ref().is_none_or(|wait| is_pass(&wait.awaited) != is_pass(&awaited)) {
            self.changes.outbox.prompt();
        }
        self.locks.defer(thread, earlier, awaited)
    }

    /// Returns what the request must still wait for.
    fn acquire(&mut self, wanted: Lock, is_flock: bool, may_wait: bool) -> Result<Option<Awaited>> {
        let id = self.handle_entry(wanted.handle)?.node;
        match self.try_lock(wanted, is_flock) {
            Err(Errno::AGAIN)
                if may_wait && !is_flock && self.locks.would_deadlock(id, &wanted) =>
            {
                Err(Errno::DEADLK)
            }
            Err(Errno::AGAIN) if may_wait => {
                Ok(Some(Awaited::Lock(id, (!is_flock).then_some(wanted))))
            }
            Err(error) => Err(error),
            Ok(()) => {
                self.locks.wake();
                let must_wait = wanted.mode != Mode::Unlocked && self.needs_invalidation(id)?;
                Ok(must_wait.then(|| Awaited::Pass(self.stale.next_pass(), Instant::now())))
            }
        }
    }

    /// Drops the locks on a file that `is_ended` picks.
    pub fn unlock_where(&mut self, id: u64, is_ended: impl Fn(&Lock) -> bool) {
        if !self.locks.has_descriptor_of(id) {
            return;
        }
        self.in_turn(id, |tree| {
            if tree.locks.held_on(id).iter().any(&is_ended) {
                let _ = tree.change_ranges(id, |ranges| {
                    ranges.held.retain(|lock| !is_ended(lock));
                    ranges.show_the_host(&Lock::whole(Mode::Unlocked))
                });
                tree.release_index_if_unused(id);
                tree.locks.wake();
            }
            if tree.nodes.get(id).map_or(true, |node| node.open_handles == 0) {
                let ranges = tree.locks.files.remove(&id);
                tree.nodes.to_close.extend(ranges.map(|ranges| ranges.file));
                tree.close_unnoticed(id);
            }
        });
    }
}

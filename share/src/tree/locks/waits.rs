//! Lock requests that cannot be answered yet. The transport keeps each request and retries it.

use std::collections::HashSet;
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};

use super::Locks;
use super::ranges::Lock;

/// Each wait occupies a virtqueue entry, and other requests need entries too.
const MAX_WAITS: usize = 384;
/// Limits the wait for an agent that has died and does not restart.
const INVALIDATION_TIMEOUT: Duration = Duration::from_secs(120);

/// Counts the events after which a waiting request may succeed.
#[derive(Default)]
pub struct LockNews {
    count: Mutex<u64>,
    changed: Condvar,
}

impl LockNews {
    pub fn count(&self) -> u64 {
        *self.count.lock()
    }

    /// Returns when the count is no longer `seen`, or after `timeout`.
    pub fn wait(&self, seen: u64, timeout: Duration) {
        self.changed.wait_while_for(&mut self.count.lock(), |count| *count == seen, timeout);
    }
}

pub(super) enum Awaited {
    /// Waits for a lock: the file, and the byte-range lock (`None` for `flock`).
    Lock(u64, Option<Lock>),
    /// The lock is held, but the reply waits for this invalidation pass to drop the guest's stale
    /// pages.
    Pass(u64, Instant),
}

pub(super) struct Wait {
    number: u64,
    pub awaited: Awaited,
    pub is_interrupted: bool,
}

impl Locks {
    /// Defers the current request. A thread has one request at a time.
    pub(super) fn defer(
        &mut self,
        thread: u32,
        earlier: Option<Wait>,
        awaited: Awaited,
    ) -> Result<Poll<()>> {
        let is_over =
            matches!(awaited, Awaited::Pass(_, since) if since.elapsed() > INVALIDATION_TIMEOUT);
        if is_over || self.waits.len() == MAX_WAITS {
            return Err(Errno::NOLCK);
        }
        self.last_wait += u64::from(earlier.is_none());
        let (number, is_interrupted) =
            earlier.map_or((self.last_wait, false), |wait| (wait.number, wait.is_interrupted));
        self.waits.insert(thread, Wait { number, awaited, is_interrupted });
        Ok(Poll::Pending)
    }

    /// Whether `wanted` would wait, by way of other waits, for its own owner.
    pub(super) fn would_deadlock(&self, id: u64, wanted: &Lock) -> bool {
        let mut pending = vec![(id, *wanted)];
        let mut seen = HashSet::new();
        while let Some((id, lock)) = pending.pop() {
            for holder in self.files.get(&id).into_iter().flat_map(|ranges| ranges.conflicts(&lock))
            {
                if holder.owner == wanted.owner {
                    return true;
                }
                if seen.insert(holder.owner) {
                    pending.extend(self.waits.values().filter_map(|wait| match wait.awaited {
                        Awaited::Lock(id, Some(lock)) if lock.owner == holder.owner => {
                            Some((id, lock))
                        }
                        _ => None,
                    }));
                }
            }
        }
        false
    }

    /// Answers `Query::Waits`.
    pub fn list_waits(&self) -> Vec<u8> {
        let blocked =
            self.waits.iter().filter(|(_, wait)| matches!(wait.awaited, Awaited::Lock(..)));
        blocked
            .flat_map(|(thread, wait)| format!("{thread} {}\n", wait.number).into_bytes())
            .collect()
    }

    pub fn interrupt(&mut self, number: u64) {
        self.waits.values_mut().for_each(|wait| wait.is_interrupted |= wait.number == number);
        self.wake();
    }

    /// Makes the transport retry the waiting requests at once.
    pub fn wake(&self) {
        *self.news.count.lock() += 1;
        self.news.changed.notify_all();
    }
}

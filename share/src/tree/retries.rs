//! Fails a request with `ESTALE` if the guest has reached its file by way of something stale. Linux
//! then walks the whole path again, asking for each name. It does so only once, so the thread's
//! second attempt must get through.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix::io::{Errno, Result};

/// A thread may never retry, so at this limit all entries are dropped.
const MAX_THREADS: usize = 4096;
const LONGEST_WALK: Duration = Duration::from_secs(1);

/// The stale file, and a mark that distinguishes this change from a later one.
pub type Cause = (u64, u64);

#[derive(Default)]
struct Retry {
    cause: Option<Cause>,
    last_found: Option<u64>,
    /// Set if no open is known to follow, which would end the retry.
    expires_at: Option<Instant>,
}

/// Pending retries, keyed by guest thread.
#[derive(Default)]
pub struct Retries(HashMap<u32, Retry>);

impl Retries {
    /// Fails the thread's first attempt only. A cause that survives the second walk lies above a
    /// mount or the working directory, where the walk cannot fix it. A file that the walk has just
    /// found counts as fresh, or a file that keeps changing could never be opened.
    pub fn refuse_once(&mut self, thread: u32, id: u64, cause: Option<Cause>) -> Result<()> {
        self.expire(thread);
        let is_retry = |cause: &Cause| {
            self.0
                .get(&thread)
                .is_some_and(|retry| retry.cause == Some(*cause) || retry.last_found == Some(id))
        };
        let Some(cause) = cause.filter(|cause| !is_retry(cause)) else { return Ok(()) };
        *self.begin(thread) = Retry { cause: Some(cause), ..Retry::default() };
        Err(Errno::STALE)
    }

    fn begin(&mut self, thread: u32) -> &mut Retry {
        if self.0.len() == MAX_THREADS {
            self.0.clear();
        }
        self.0.entry(thread).or_default()
    }

    /// An open that has failed with `ESTALE`, for whatever cause, has used up its one retry.
    pub fn note_open<T>(&mut self, thread: u32, outcome: &Result<T>) {
        match outcome {
            Err(Errno::STALE) => _ = self.begin(thread),
            _ => _ = self.0.remove(&thread),
        }
    }

    /// A request for attributes that fails with `ESTALE` may have been part of an open.
    pub fn note_stale_attributes(&mut self, thread: u32) {
        let expires_at = Some(Instant::now() + LONGEST_WALK);
        *self.begin(thread) = Retry { expires_at, ..Retry::default() };
    }

    fn expire(&mut self, thread: u32) {
        let expires_at = self.0.get(&thread).and_then(|retry| retry.expires_at);
        if expires_at.is_some_and(|time| time < Instant::now()) {
            self.0.remove(&thread);
        }
    }

    pub fn is_retrying(&self, thread: u32) -> bool {
        self.0.contains_key(&thread)
    }

    /// Returns whether the thread is retrying.
    pub fn note_found(&mut self, thread: u32, id: u64) -> bool {
        self.0.get_mut(&thread).map(|retry| retry.last_found = Some(id)).is_some()
    }
}

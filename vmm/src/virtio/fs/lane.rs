//! One virtqueue, and the threads that take its requests.
//!
//! Normally one thread takes each request and serves it, with no hand-over. A further thread is
//! summoned when a request is known to be slow, or turns out to be.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{Epoll, EpollEvent, EventSet};

use crate::lock;
use crate::virtio::Queue;
use crate::virtio::queue::Chain;
use crate::virtio::worker::{wait, watch};

/// A program's next request mostly comes this soon after the answer to its last. Polling for it
/// spares the guest a doorbell, and the thread a sleep.
const POLLING_TIME: Duration = Duration::from_micros(200);
/// With this many requests blocked on the host, the rest of the queue waits.
const MAX_THREADS: usize = 256;
/// A thread that has not been summoned for this long ends.
const SPARE_TIME: Duration = Duration::from_secs(10);

pub struct State {
    pub queue: Queue,
    threads: Vec<JoinHandle<()>>,
    /// How many threads are serving a request, and how many wait to be summoned.
    busy: usize,
    spare: usize,
    summons: usize,
    /// Whether a thread is waiting for the guest's next request, and whether it is asleep.
    has_listener: bool,
    is_asleep: bool,
    has_taken_any: bool,
    is_stopping: bool,
}

pub enum Next {
    Request(Chain),
    /// The time is up, or the thread was woken for other work.
    Nothing,
    End,
}

pub struct Lane {
    state: Mutex<State>,
    summoned: Condvar,
    doorbell: Epoll,
}

impl Lane {
    pub fn new(queue: &Queue) -> io::Result<Self> {
        let doorbell = Epoll::new()?;
        watch(&doorbell, queue.doorbell.as_raw_fd(), EventSet::IN | EventSet::EDGE_TRIGGERED, 0)?;
        let state = State {
            queue: queue.duplicate()?,
            threads: Vec::new(),
            busy: 0,
            spare: 0,
            summons: 0,
            has_listener: false,
            is_asleep: false,
            has_taken_any: false,
            is_stopping: false,
        };
        Ok(Self { state: Mutex::new(state), summoned: Condvar::new(), doorbell })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Gives the calling thread its next request. The thread counts as busy until it calls this
    /// again. `polls` and `timeout` apply if it has to wait for the guest.
    pub fn next(
        &self,
        was_busy: bool,
        polls: bool,
        timeout: impl Fn() -> Option<Duration>,
    ) -> Next {
        let mut state = self.state();
        state.busy -= usize::from(was_busy);
        let next = loop {
            if state.is_stopping {
                return Next::End;
            } else if !state.queue.is_empty()
                && let Some(chain) = state.queue.pop()
            {
                // The guest is no longer asked to ring, so the lane must be watched.
                state.is_asleep = false;
                break Next::Request(chain);
            } else if !state.has_listener {
                let chain;
                (state, chain) = self.listen(state, polls && was_busy, &timeout);
                break chain.map_or(Next::Nothing, Next::Request);
            }
            state.spare += 1;
            let is_unwanted = |state: &mut State| state.summons == 0 && !state.is_stopping;
            let waited = self.summoned.wait_timeout_while(state, SPARE_TIME, is_unwanted);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.spare -= 1;
            let Some(left) = state.summons.checked_sub(1) else { return Next::End };
            state.summons = left;
        };
        state.busy += 1;
        state.has_taken_any |= matches!(next, Next::Request(_));
        next
    }

    fn listen<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        polls: bool,
        timeout: impl Fn() -> Option<Duration>,
    ) -> (MutexGuard<'a, State>, Option<Chain>) {
        state.has_listener = true;
        let start = Instant::now();
        while polls && state.queue.is_empty() && start.elapsed() < POLLING_TIME {
            drop(state);
            std::thread::yield_now();
            state = self.state();
        }
        // If this finds nothing, it asks the guest to ring.
        let mut chain = state.queue.pop();
        if chain.is_none() && !state.is_stopping {
            state.is_asleep = true;
            drop(state);
            let timeout_ms = timeout().map_or(-1, |time| time.as_millis() as i32);
            let _ = wait(&self.doorbell, timeout_ms, &mut [EpollEvent::default()]);
            state = self.state();
            state.is_asleep = false;
            chain = state.queue.pop();
        }
        state.has_listener = false;
        (state, chain)
    }

    /// Has another thread attend to the queue, unless one already does. `spawn` starts a new one. If
    /// that fails, the queue waits for the next summons.
    pub fn summon(&self, state: &mut State, spawn: impl FnOnce() -> io::Result<JoinHandle<()>>) {
        if state.has_listener || state.summons > 0 || state.is_stopping {
            return;
        }
        if state.spare > 0 {
            state.summons += 1;
            self.summoned.notify_one();
            return;
        }
        state.threads.retain(|thread| !thread.is_finished());
        let is_one_starting = state.threads.len() > state.busy;
        if !is_one_starting && state.threads.len() < MAX_THREADS {
            state.threads.extend(spawn().ok());
        }
    }

    /// Returns when all threads have finished their requests and ended.
    pub fn stop(&self) {
        let mut state = self.state();
        state.is_stopping = true;
        state.queue.ring_again();
        self.summoned.notify_all();
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        for thread in threads {
            // A device's bug must not pass for a clean stop.
            if let Err(panic) = thread.join() {
                std::panic::resume_unwind(panic);
            }
        }
    }
}

impl State {
    pub fn busy_threads(&self) -> usize {
        self.busy
    }

    /// Whether no request has been taken since the last call, and no thread waits for one.
    pub fn is_stalled(&mut self) -> bool {
        !std::mem::take(&mut self.has_taken_any) && !self.has_listener
    }

    pub fn has_no_thread(&self) -> bool {
        self.threads.is_empty()
    }

    /// Whether the guest's next request will ring the doorbell, and find a thread.
    pub fn is_at_rest(&self) -> bool {
        (self.is_asleep || self.threads.is_empty()) && self.queue.is_empty()
    }
}

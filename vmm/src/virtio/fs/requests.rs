//! Serves the requests of a running device. Data moves straight between a file and the guest's
//! buffers.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use slipway_share::{
    LOCK_RETRY_INTERVAL, MAX_MESSAGE_BYTES, Operation, Outcome, Share, Transfer, failure_reply,
};

use super::lane::{Lane, Next, State};
use super::{QUEUE_SIZE, WATCH_INTERVAL};
use crate::lock;
use crate::virtio::Queue;
use crate::virtio::queue::Chain;

/// Copying this many bytes takes longer than waking another thread.
const LARGE_BYTES: usize = 256 << 10;
/// The maximum length of a lock request or its reply.
const LOCK_MESSAGE_BYTES: usize = 128;

/// A request that waits for a lock. It holds no guest memory, so it outlasts a pause and a save.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    #[serde(default = "first_request_queue")]
    pub queue: usize,
    pub head: u16,
    pub request: Vec<u8>,
    pub reply_ranges: Vec<(u64, usize)>,
}

fn first_request_queue() -> usize {
    1
}

pub struct Requests {
    share: Arc<Share>,
    lanes: Vec<Lane>,
    /// Each request, with the time of its last attempt and the share's lock news before that.
    waits: Mutex<VecDeque<(Waiting, Instant, u64)>>,
    /// This also counts a request that is being tried again.
    wait_count: AtomicUsize,
    host_cpus: usize,
    last_watch: Mutex<Instant>,
    /// The file of the latest large write.
    last_written: AtomicU64,
}

impl Requests {
    pub fn start(share: Arc<Share>, lanes: Vec<Lane>, waiting: Vec<Waiting>) -> Arc<Self> {
        let waiting = waiting.into_iter().filter(|waiting| waiting.queue < lanes.len());
        let waits: VecDeque<_> =
            waiting.map(|waiting| (waiting, Instant::now(), u64::MAX)).collect();
        Arc::new(Self {
            share,
            wait_count: waits.len().into(),
            waits: Mutex::new(waits),
            lanes,
            host_cpus: thread::available_parallelism().map_or(1, usize::from),
            last_watch: Mutex::new(Instant::now()),
            last_written: AtomicU64::new(0),
        })
    }

    /// Adds a thread to each lane that needs one. Returns how soon it must be called again.
    pub fn watch(self: &Arc<Self>) -> Option<Duration> {
        let has_waits = self.has_waits();
        // Each doorbell also calls this, which is too often to tell that a request is blocked.
        let mut last_watch = lock(&self.last_watch);
        let is_due = last_watch.elapsed() >= WATCH_INTERVAL;
        if is_due {
            *last_watch = Instant::now();
        }
        let mut is_at_rest = true;
        for (index, lane) in self.lanes.iter().enumerate() {
            let mut state = lane.state();
            let needs_first_thread =
                state.has_no_thread() && (has_waits || state.queue.has_request_or_asks_to_ring());
            if needs_first_thread || is_due && !state.has_no_thread() && state.is_stalled() {
                self.summon(index, &mut state);
            }
            is_at_rest &= state.is_at_rest();
        }
        if is_at_rest { has_waits.then_some(LOCK_RETRY_INTERVAL) } else { Some(WATCH_INTERVAL) }
    }

    /// Finishes each request that can be, and gives the queues back. Returns those that wait.
    pub fn finish(&self, queues: &mut [Queue]) -> Vec<Waiting> {
        self.lanes.iter().for_each(Lane::stop);
        for (lane, queue) in self.lanes.iter().zip(queues) {
            std::mem::swap(&mut lane.state().queue, queue);
        }
        lock(&self.waits).drain(..).map(|(waiting, ..)| waiting).collect()
    }

    fn has_waits(&self) -> bool {
        self.wait_count.load(Ordering::SeqCst) > 0
    }

    fn summon(self: &Arc<Self>, index: usize, state: &mut State) {
        self.lanes[index].summon(state, || {
            let requests = Arc::clone(self);
            thread::Builder::new().name("fs".into()).spawn(move || requests.work(index))
        })
    }

    fn work(self: &Arc<Self>, index: usize) {
        // With one CPU, the guest could not run while this thread polls.
        let polls = index > 0 && self.host_cpus > 1;
        let timeout = || self.has_waits().then_some(LOCK_RETRY_INTERVAL);
        let mut request = Vec::new();
        let mut was_busy = false;
        loop {
            match self.lanes[index].next(was_busy, polls, timeout) {
                Next::Request(chain) => self.serve(index, &chain, &mut request),
                Next::Nothing => {}
                Next::End => return,
            }
            was_busy = true;
            self.retry_waiting();
        }
    }

    fn complete(&self, index: usize, complete: impl FnOnce(&mut Queue)) {
        let queue = &mut self.lanes[index].state().queue;
        complete(queue);
        queue.announce();
    }

    /// The request is copied first, so that the guest cannot change it once it has been checked.
    fn serve(self: &Arc<Self>, index: usize, chain: &Chain, request: &mut Vec<u8>) {
        request.resize(chain.readable.len().min(Transfer::REQUEST_DATA), 0);
        chain.readable.read_at(0, request);
        if !Transfer::is_write(request) {
            let head_bytes = request.len();
            request.resize(chain.readable.len().min(MAX_MESSAGE_BYTES), 0);
            chain.readable.read_at(head_bytes, &mut request[head_bytes..]);
        }
        let news = self.share.lock_news();
        let (reply, data_bytes) = match self.share.dispatch(request) {
            Outcome::Reply(reply) => (reply, 0),
            Outcome::Transfer(transfer) => self.transfer(index, chain, transfer),
            Outcome::Deferred => {
                // Only a driver that submits one descriptor many times can reach this limit.
                if self.wait_count.load(Ordering::SeqCst) < usize::from(QUEUE_SIZE) {
                    let request = request[..request.len().min(LOCK_MESSAGE_BYTES)].into();
                    let reply_ranges = chain.writable.part(0, LOCK_MESSAGE_BYTES).guest_ranges();
                    let waiting = Waiting { queue: index, head: chain.head, request, reply_ranges };
                    self.wait_count.fetch_add(1, Ordering::SeqCst);
                    lock(&self.waits).push_back((waiting, Instant::now(), news));
                    // Another thread may be waiting for the guest without a timeout.
                    return self.lanes[index].state().queue.ring_again();
                }
                (failure_reply(request), 0)
            }
        };
        let written = chain.writable.write_at(0, &reply) + data_bytes;
        self.complete(index, |queue| queue.complete(chain.head, written));
    }

    /// Writes to one file take turns on the host, so a run of them is best left to one thread.
    fn gains_from_another_thread(&self, transfer: &Transfer) -> bool {
        match transfer.operation {
            Operation::Read { length: LARGE_BYTES.., .. } => true,
            Operation::Write { length: LARGE_BYTES.., .. } => {
                self.last_written.swap(transfer.node(), Ordering::Relaxed) != transfer.node()
            }
            _ => false,
        }
    }

    fn transfer(
        self: &Arc<Self>,
        index: usize,
        chain: &Chain,
        transfer: Transfer,
    ) -> (Vec<u8>, usize) {
        let step_aside = || self.summon(index, &mut self.lanes[index].state());
        let operation = transfer.operation;
        if transfer.syncs() {
            step_aside();
        } else if self.gains_from_another_thread(&transfer) {
            let mut state = self.lanes[index].state();
            if !state.queue.is_empty() && state.busy_threads() < self.host_cpus {
                self.summon(index, &mut state);
            }
        }
        transfer.run(|file: BorrowedFd, done: usize| match operation {
            Operation::Read { offset, length } => {
                let rest = chain.writable.part(Transfer::REPLY_DATA + done, length - done);
                let position = offset + done as u64;
                rest.fill_from_cache(file.as_raw_fd(), position).or_else(|error| {
                    if error.kind() == io::ErrorKind::WouldBlock {
                        step_aside();
                    }
                    rest.fill_from(file.as_raw_fd(), Some(position))
                })
            }
            Operation::Write { offset, length } => {
                // A descriptor that appends ignores the offset on Linux.
                chain
                    .readable
                    .part(Transfer::REQUEST_DATA, length)
                    .write_to_file(file.as_raw_fd(), offset.unwrap_or(0))
            }
            Operation::Sync => Ok(0),
        })
    }

    /// Takes one request at a time, so that an attempt that blocks delays no other.
    fn retry_waiting(&self) {
        let news = self.share.lock_news();
        let start = Instant::now();
        let is_due = |(_, tried, seen): &mut (Waiting, Instant, u64)| {
            *tried < start && (*seen != news || start - *tried >= LOCK_RETRY_INTERVAL)
        };
        let next = || lock(&self.waits).pop_front_if(is_due);
        while let Some((waiting, ..)) = next() {
            match self.share.dispatch(&waiting.request) {
                Outcome::Deferred => lock(&self.waits).push_back((waiting, Instant::now(), news)),
                Outcome::Reply(reply) => self.answer_late(&waiting, &reply),
                // Only a damaged snapshot has such a request.
                Outcome::Transfer(_) => {
                    self.answer_late(&waiting, &failure_reply(&waiting.request))
                }
            }
        }
    }

    fn answer_late(&self, waiting: &Waiting, reply: &[u8]) {
        self.wait_count.fetch_sub(1, Ordering::SeqCst);
        self.complete(waiting.queue, |queue| {
            queue.complete_at(waiting.head, &waiting.reply_ranges, reply)
        });
    }
}

//! virtio-fs: FUSE requests for one of the host's directories.

mod transfers;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use slipway_share::{Config, MAX_MESSAGE_BYTES, Share};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use self::transfers::Transfers;
use super::queue::Chain;
use super::{Description, Device, Queue};

const TAG_BYTES: usize = 36;
/// A program's next request mostly comes this soon after the answer to its last. Polling for it
/// spares the guest a doorbell, and this thread a sleep.
const POLLING_TIME: Duration = Duration::from_micros(200);
/// After this long, the device's other work gets a turn.
const LONGEST_RUN: Duration = Duration::from_millis(2);

/// The host sends no event when it releases a lock, so waiting requests are retried this often.
const LOCK_INTERVAL: Duration = Duration::from_millis(20);
/// The maximum length of a lock request or its reply.
const LOCK_MESSAGE_BYTES: usize = 128;
const QUEUE_SIZE: u16 = 512;

/// A request that waits for a lock. It holds no guest memory, so it outlasts a pause and a save.
#[derive(Serialize, Deserialize)]
struct Waiting {
    head: u16,
    request: Vec<u8>,
    reply_ranges: Vec<(u64, usize)>,
}

pub struct Fs {
    tag: String,
    share: Share,
    request: Vec<u8>,
    reply: Vec<u8>,
    transfers: Transfers,
    waiting: Vec<Waiting>,
    last_retry: Instant,
    /// With one CPU, the guest could not run while this thread polls.
    polls: bool,
}

impl Fs {
    pub fn open(config: &Config) -> io::Result<Self> {
        Ok(Self {
            tag: config.tag.clone(),
            share: Share::open(config)?,
            request: vec![0; MAX_MESSAGE_BYTES],
            reply: vec![0; MAX_MESSAGE_BYTES],
            transfers: Transfers::default(),
            waiting: Vec::new(),
            last_retry: Instant::now(),
            polls: std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1),
        })
    }

    /// The request is copied first, so that the guest cannot change it once it has been checked.
    /// Returns how much of the reply is written, or the request's length if it must wait.
    fn serve(&mut self, chain: &Chain) -> Result<usize, usize> {
        let asked = chain.readable.read_at(0, &mut self.request);
        let room = chain.writable.len().min(MAX_MESSAGE_BYTES);
        let length =
            self.share.serve(&mut self.request[..asked], &mut self.reply[..room]).ok_or(asked)?;
        Ok(chain.writable.write_at(0, &self.reply[..length]))
    }

    fn take(&mut self, chain: &Chain, requests: &mut Queue) {
        if self.transfers.take(chain, &mut self.share, requests) {
            return;
        }
        match self.serve(chain) {
            Ok(written) => requests.complete(chain.head, written),
            // Only a driver that submits one descriptor many times can reach this limit.
            Err(_) if self.waiting.len() == usize::from(QUEUE_SIZE) => {
                requests.complete(chain.head, 0)
            }
            Err(length) => self.waiting.push(Waiting {
                head: chain.head,
                request: self.request[..length.min(LOCK_MESSAGE_BYTES)].into(),
                reply_ranges: chain.writable.part(0, LOCK_MESSAGE_BYTES).guest_ranges(),
            }),
        }
    }

    fn retry_waiting(&mut self, requests: &mut Queue) {
        if self.waiting.is_empty()
            || !self.share.take_news_of_locks() && self.last_retry.elapsed() < LOCK_INTERVAL
        {
            return;
        }
        self.last_retry = Instant::now();
        self.waiting.retain_mut(|Waiting { head, request, reply_ranges }| {
            let reply = &mut self.reply[..LOCK_MESSAGE_BYTES];
            let Some(length) = self.share.serve(request, reply) else { return true };
            requests.complete_at(*head, reply_ranges, &reply[..length]);
            false
        });
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        let mut config = self.tag.clone().into_bytes();
        config.resize(TAG_BYTES, 0);
        // The number of queues for ordinary requests.
        config.extend(1_u32.to_le_bytes());
        Description {
            name: "fs",
            kind: VIRTIO_ID_FS,
            features: 0,
            queue_sizes: &[QUEUE_SIZE; 2],
            config,
        }
    }

    fn start(&mut self, _: u64) -> io::Result<Option<RawFd>> {
        Ok(Some(self.share.as_raw_fd()))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let [urgent, requests] = queues else { return Ok(None) };
        urgent.drain(|chain| self.serve(chain).unwrap_or(0));
        let start = Instant::now();
        while let Some(chain) = requests.pop() {
            self.take(&chain, requests);
            self.transfers.collect(requests);
            requests.announce();
            if start.elapsed() > LONGEST_RUN {
                requests.ring_again();
                break;
            }
            let answered = Instant::now();
            while self.polls && requests.is_empty() && answered.elapsed() < POLLING_TIME {
                std::thread::yield_now();
                self.transfers.collect(requests);
                requests.announce();
            }
        }
        self.transfers.collect(requests);
        self.retry_waiting(requests);
        let retry = (!self.waiting.is_empty()).then_some(LOCK_INTERVAL);
        Ok(self.share.poll().into_iter().chain(retry).min())
    }

    fn pause(&mut self, queues: &mut [Queue]) {
        if let [_, requests] = queues {
            self.transfers.finish(requests);
        }
    }

    fn stop(&mut self, queues: &mut [Queue]) {
        self.pause(queues);
        let [_, requests] = queues else { return };
        for Waiting { head, request, reply_ranges } in self.waiting.drain(..) {
            let length = Share::fail(&request, &mut self.reply);
            requests.complete_at(head, &reply_ranges, &self.reply[..length]);
        }
    }

    fn save(&self) -> Value {
        let mut saved = json!(self.share.save());
        saved["waiting"] = json!(self.waiting);
        saved
    }

    fn restore(&mut self, saved: Value) -> io::Result<()> {
        self.waiting = Option::deserialize(&saved["waiting"])?.unwrap_or_default();
        self.share.restore(serde_json::from_value(saved)?);
        Ok(())
    }
}

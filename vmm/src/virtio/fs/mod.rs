//! virtio-fs: FUSE requests for one of the host's directories.
//!
//! Each queue is a [`Lane`] with threads of its own. The device's thread serves no request. It only
//! adds a thread to a lane whose requests have stopped moving.

mod lane;
mod requests;

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use slipway_share::{Config, Follower, Share, Transport, failure_reply};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use self::lane::Lane;
use self::requests::{Requests, Waiting};
use super::{Description, Device, Queue};

const TAG_BYTES: usize = 36;
const QUEUE_SIZE: u16 = 512;
/// The first queue carries only requests that have no reply.
static QUEUE_SIZES: [u16; 1 + Transport::MAX_QUEUES as usize] = [QUEUE_SIZE; _];
/// A request that blocks holds up those behind it for at most twice this time.
const WATCH_INTERVAL: Duration = Duration::from_millis(2);

pub struct Fs {
    share: Arc<Share>,
    request_queues: u8,
    follower: Option<Follower>,
    /// Set while the device runs.
    running: Option<Arc<Requests>>,
    /// The requests that waited for a lock when the device was paused.
    waiting: Vec<Waiting>,
}

impl Fs {
    pub fn open(config: &Config) -> io::Result<Self> {
        let Transport::Virtio { queues: request_queues @ 1..=Transport::MAX_QUEUES } =
            config.transport
        else {
            return Err(io::Error::other(format!("virtio-fs cannot be {:?}", config.transport)));
        };
        let share = Arc::new(Share::open(config)?);
        Ok(Self { share, request_queues, follower: None, running: None, waiting: Vec::new() })
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        let mut config = self.share.tag().as_bytes().to_vec();
        config.resize(TAG_BYTES, 0);
        config.extend(u32::from(self.request_queues).to_le_bytes());
        Description {
            name: "fs",
            kind: VIRTIO_ID_FS,
            features: 0,
            queue_sizes: &QUEUE_SIZES[..=usize::from(self.request_queues)],
            config,
        }
    }

    /// The share's thread starts only now, so that it inherits the VMM's confinement.
    fn start(&mut self, _: u64) -> io::Result<Option<RawFd>> {
        if self.follower.is_none() {
            self.follower = Some(self.share.follow()?);
        }
        Ok(None)
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        if self.running.is_none() {
            let lanes = queues.iter().map(Lane::new).collect::<io::Result<_>>()?;
            let waiting = std::mem::take(&mut self.waiting);
            self.running = Some(Requests::start(Arc::clone(&self.share), lanes, waiting));
        }
        Ok(self.running.as_ref().and_then(Requests::watch))
    }

    fn pause(&mut self, queues: &mut [Queue]) {
        if let Some(requests) = self.running.take() {
            self.waiting = requests.finish(queues);
        }
    }

    fn stop(&mut self, queues: &mut [Queue]) {
        self.pause(queues);
        for Waiting { queue, head, request, reply_ranges } in self.waiting.drain(..) {
            if let Some(queue) = queues.get_mut(queue) {
                queue.complete_at(head, &reply_ranges, &failure_reply(&request));
            }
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

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use slipway_share::{Config, MAX_MESSAGE_BYTES, Share};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::queue::Chain;
use super::{Description, Device, Queue};

const TAG_BYTES: usize = 36;
/// A program's next request mostly comes this soon after the answer to its last. Waiting for it
/// awake spares the guest a doorbell, and this thread a sleep.
const VIGIL: Duration = Duration::from_micros(200);
/// Then the device's other work gets a turn.
const LONGEST_RUN: Duration = Duration::from_millis(2);

/// virtio-fs: FUSE requests for one of the host's directories.
pub struct Fs {
    tag: String,
    share: Share,
    request: Vec<u8>,
    reply: Vec<u8>,
    /// With one CPU, the guest could not run while this thread waits awake.
    keeps_vigil: bool,
}

impl Fs {
    pub fn open(config: &Config) -> io::Result<Self> {
        Ok(Self {
            tag: config.tag.clone(),
            share: Share::open(config)?,
            request: vec![0; MAX_MESSAGE_BYTES],
            reply: vec![0; MAX_MESSAGE_BYTES],
            keeps_vigil: std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1),
        })
    }

    /// The request is copied first, so that the guest cannot change it once it has been checked.
    fn serve(&mut self, chain: &Chain) -> usize {
        let length = chain.readable.read_at(0, &mut self.request);
        let room = chain.writable.len().min(MAX_MESSAGE_BYTES);
        let length = self.share.serve(&mut self.request[..length], &mut self.reply[..room]);
        chain.writable.write_at(0, &self.reply[..length])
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
            queue_sizes: &[512, 512],
            config,
        }
    }

    fn start(&mut self, _: u64) -> io::Result<Option<RawFd>> {
        Ok(Some(self.share.as_raw_fd()))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let [urgent, requests] = queues else { return Ok(None) };
        urgent.drain(|chain| self.serve(chain));
        let start = Instant::now();
        while let Some(chain) = requests.pop() {
            let written = self.serve(&chain);
            requests.complete(chain.head, written);
            requests.announce();
            if start.elapsed() > LONGEST_RUN {
                requests.ring_again();
                break;
            }
            let answered = Instant::now();
            while self.keeps_vigil && requests.is_empty() && answered.elapsed() < VIGIL {
                std::thread::yield_now();
            }
        }
        Ok(self.share.poll())
    }

    fn save(&self) -> Value {
        json!(self.share.save())
    }

    fn restore(&mut self, saved: Value) -> io::Result<()> {
        self.share.restore(serde_json::from_value(saved)?);
        Ok(())
    }
}

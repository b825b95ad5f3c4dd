//! Virtio 1.x devices. Each does all its I/O on a thread of its own, and knows nothing of its
//! transport.

mod balloon;
mod block;
mod buffers;
mod entropy;
mod fs;
mod net;
mod pci;
mod pool;
mod queue;
pub mod vhost_user;
mod vsock;
mod worker;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde_json::Value;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use self::balloon::Balloon;
pub use self::block::Block;
pub use self::entropy::Entropy;
pub use self::fs::Fs;
pub use self::net::Net;
pub use self::pci::{BAR_BYTES, VirtioPci, VirtioPciState};
pub use self::queue::Queue;
pub use self::vsock::Vsock;
pub use crate::interrupt::Interrupt;

/// What a driver learns of a device before it starts it.
#[derive(Clone, Debug)]
pub struct Description {
    pub name: &'static str,
    /// The virtio device type.
    pub kind: u32,
    /// The feature bits, apart from those that every device has.
    pub features: u64,
    /// The most descriptors that each queue may have.
    pub queue_sizes: &'static [u16],
    pub config: Vec<u8>,
}

impl Description {
    fn offered_features(&self) -> u64 {
        self.features
            | bits(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC])
    }
}

/// A transport's registers, the guest's memory and what `save` returns are a paused device's whole
/// state.
pub trait Device: Send {
    fn describe(&self) -> Description;

    /// Prepares for a driver that has accepted `features`. Returns a descriptor that is readable
    /// while the host has work for the device, if there is such work.
    fn start(&mut self, _features: u64) -> io::Result<Option<RawFd>> {
        Ok(None)
    }

    /// Does all that can be done without blocking. Returns how soon it must be called again even if
    /// nothing happens. A queue that the driver has not set up is always empty.
    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>>;

    /// Lets go of guest memory until the next `start`, but keeps its connections to the host.
    fn pause(&mut self, _queues: &mut [Queue]) {}

    /// Finishes or gives back every request that it has taken.
    fn stop(&mut self, _queues: &mut [Queue]) {}

    /// Makes a paused device's files durable. Fails if it has requests that it could not finish.
    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Gives a writable disk `files`, which hold the same contents in other layers. The disk has
    /// been synced, and must not resume if this fails.
    fn replace_disk(&mut self, _files: &mut Vec<File>) -> io::Result<()> {
        Ok(())
    }

    /// Returns the device state that the guest has seen and may depend on.
    fn save(&self) -> Value {
        Value::Null
    }

    /// Restores the saved state. Call before the first `start`.
    fn restore(&mut self, _saved: Value) -> io::Result<()> {
        Ok(())
    }
}

/// Logs a warning. Their number is capped, because a guest can trigger them at will.
fn warn(message: &str) {
    const MAX_WARNINGS: u64 = 1000;
    static COUNT: AtomicU64 = AtomicU64::new(0);
    if COUNT.fetch_add(1, Ordering::Relaxed) < MAX_WARNINGS {
        let _ = writeln!(io::stderr(), "{message}");
    }
}

fn bits(positions: &[u32]) -> u64 {
    positions.iter().map(|position| 1 << position).sum()
}

fn has_feature(features: u64, position: u32) -> bool {
    features >> position & 1 != 0
}

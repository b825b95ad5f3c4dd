use std::io;
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Device, Queue};

/// Random bytes from the host's kernel.
pub struct Entropy;

impl Device for Entropy {
    fn describe(&self) -> Description {
        Description {
            name: "entropy",
            kind: VIRTIO_ID_RNG,
            features: 0,
            queue_sizes: &[8],
            config: Vec::new(),
        }
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        queues[0].drain(|chain| {
            // `getrandom` never returns a short read at this size, and a device may return less
            // than was requested.
            let mut bytes = [0; 256];
            // SAFETY: the kernel writes at most `bytes.len()` bytes to `bytes`.
            let count = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
            chain.writable.write_at(0, &bytes[..count.max(0) as usize])
        });
        Ok(None)
    }
}

use std::io;
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Description, Device, Queue, bits};

const FREE_PAGE_REPORTING: u32 = 5;

/// Takes back the memory that the guest reports as free. Its target size is always zero, so the
/// guest is never asked for memory that it wants.
pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        Description {
            name: "balloon",
            kind: VIRTIO_ID_BALLOON,
            features: bits(&[FREE_PAGE_REPORTING]),
            // Inflate, deflate, reporting: queues of features that are not offered take no number.
            queue_sizes: &[64, 64, 64],
            config: vec![0; 16],
        }
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let [inflate, deflate, reporting] = queues else { return Ok(None) };
        inflate.drain(|_| 0);
        deflate.drain(|_| 0);
        reporting.drain(|chain| {
            chain.writable.release();
            0
        });
        Ok(None)
    }
}

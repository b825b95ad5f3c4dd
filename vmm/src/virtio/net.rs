use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use slipway_net::{Config, Frame, GUEST_MAC, MAX_FRAME_BYTES, Stack};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_HDR_F_NEEDS_CSUM,
    VIRTIO_NET_HDR_GSO_TCPV4,
};

use super::{Description, Device, Queue, bits, has_feature};

const HEADER_BYTES: usize = 12;

/// A network card whose cable ends in the user-mode stack.
pub struct Net {
    config: Config,
    /// Read ahead of the confinement, which forbids that.
    reserve: slipway_net::DescriptorReserve,
    stack: Option<Stack>,
    frame: Vec<u8>,
}

impl Net {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            reserve: slipway_net::DescriptorReserve::of_this_process(),
            stack: None,
            frame: vec![0; MAX_FRAME_BYTES],
        }
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        Description {
            name: "net",
            kind: VIRTIO_ID_NET,
            features: bits(&[
                VIRTIO_NET_F_MAC,
                VIRTIO_NET_F_CSUM,
                VIRTIO_NET_F_HOST_TSO4,
                VIRTIO_NET_F_HOST_TSO6,
                VIRTIO_NET_F_GUEST_CSUM,
                VIRTIO_NET_F_GUEST_TSO4,
            ]),
            // Each receive buffer pins 68 KiB of the guest's memory, and frames wait for a free one.
            queue_sizes: &[64, 256],
            config: GUEST_MAC.to_vec(),
        }
    }

    fn start(&mut self, features: u64) -> io::Result<Option<RawFd>> {
        let offload = has_feature(features, VIRTIO_NET_F_GUEST_CSUM)
            && has_feature(features, VIRTIO_NET_F_GUEST_TSO4);
        if self.stack.is_none() {
            self.stack = Some(Stack::new(&self.config, offload)?.leaving(self.reserve));
        }
        Ok(self.stack.as_ref().map(Stack::as_raw_fd))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let (Some(stack), [receive, transmit]) = (&mut self.stack, queues) else { return Ok(None) };
        transmit.drain(|chain| {
            // The stack takes segments of any size and ignores checksums, so the header says nothing.
            let length = chain.readable.read_at(HEADER_BYTES, &mut self.frame);
            stack.receive(&self.frame[..length]);
            0
        });
        let timeout = stack.poll()?;
        while stack.peek_frame().is_some()
            && let Some(chain) = receive.pop()
            && let Some(frame) = stack.take_frame()
        {
            let length = chain.writable.write_at(0, &header(&frame))
                + chain.writable.write_at(HEADER_BYTES, &frame.bytes);
            receive.complete(
                chain.head,
                if length == HEADER_BYTES + frame.bytes.len() { length } else { 0 },
            );
        }
        Ok(if stack.has_waiting_work() { Some(Duration::ZERO) } else { timeout })
    }

    fn stop(&mut self, _: &mut [Queue]) {
        self.stack = None;
    }
}

fn header(frame: &Frame) -> [u8; HEADER_BYTES] {
    const TCP_CHECKSUM: u16 = 16;
    // The stack writes no IP options.
    let tcp_start = 14 + if frame.is_ipv6() { 40 } else { 20 };
    let mut header = [0; HEADER_BYTES];
    let mut set = |at: usize, value: u16| header[at..at + 2].copy_from_slice(&value.to_le_bytes());
    if frame.partial_checksum {
        let segmentation = if frame.segment_size.is_some() { VIRTIO_NET_HDR_GSO_TCPV4 } else { 0 };
        set(0, (VIRTIO_NET_HDR_F_NEEDS_CSUM | segmentation << 8) as u16);
        set(2, tcp_start + 20);
        set(4, frame.segment_size.unwrap_or(0));
        set(6, tcp_start);
        set(8, TCP_CHECKSUM);
    }
    // The number of buffers.
    set(10, 1);
    header
}

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use serde_json::Value;
use slipway_net::{Config, Frame, GUEST_MAC, InboundConnection, MAX_FRAME_BYTES, Stack};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_HDR_F_NEEDS_CSUM,
    VIRTIO_NET_HDR_GSO_TCPV4,
};

use super::queue::Chain;
use super::{Description, Device, Queue, bits, has_feature};

const HEADER_BYTES: usize = 12;

/// A network card that is connected to the user-mode stack.
pub struct Net {
    config: Config,
    /// The descriptor limit is read before confinement, which forbids that.
    reserve: slipway_net::DescriptorReserve,
    listener: Option<UnixListener>,
    /// The saved guest's inbound connections, which are reset at the next start.
    to_reset: Vec<InboundConnection>,
    stack: Option<Stack>,
    frame: Vec<u8>,
    /// A frame for the guest may fill several of its buffers.
    merges_buffers: bool,
}

impl Net {
    pub fn new(config: Config) -> io::Result<Self> {
        Ok(Self {
            listener: config
                .inbound_socket
                .as_deref()
                .map(slipway_net::listen_for_dials)
                .transpose()?,
            to_reset: Vec::new(),
            config,
            reserve: slipway_net::DescriptorReserve::of_this_process(),
            stack: None,
            merges_buffers: false,
            frame: vec![0; MAX_FRAME_BYTES],
        })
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
                VIRTIO_NET_F_MRG_RXBUF,
            ]),
            queue_sizes: &[256, 256],
            config: GUEST_MAC.to_vec(),
        }
    }

    fn start(&mut self, features: u64) -> io::Result<Option<RawFd>> {
        let offload = has_feature(features, VIRTIO_NET_F_GUEST_CSUM)
            && has_feature(features, VIRTIO_NET_F_GUEST_TSO4);
        self.merges_buffers = has_feature(features, VIRTIO_NET_F_MRG_RXBUF);
        if self.stack.is_none() {
            let mut stack = Stack::new(&self.config, offload)?;
            self.listener
                .iter()
                .try_for_each(|listener| stack.accept_from(listener.try_clone()?))?;
            stack.reset(std::mem::take(&mut self.to_reset));
            self.stack = Some(stack.leaving(self.reserve));
        }
        Ok(self.stack.as_ref().map(Stack::as_raw_fd))
    }

    fn process(&mut self, queues: &mut [Queue]) -> io::Result<Option<Duration>> {
        let (Some(stack), [receive, transmit]) = (&mut self.stack, queues) else { return Ok(None) };
        transmit.drain(|chain| {
            // The stack takes segments of any size and ignores checksums, so the header says
            // nothing.
            let length = chain.readable.read_at(HEADER_BYTES, &mut self.frame);
            stack.receive(&self.frame[..length]);
            0
        });
        let timeout = stack.poll()?;
        while stack.peek_frame().is_some_and(|frame| deliver(frame, receive, self.merges_buffers)) {
            stack.discard_frame();
        }
        Ok(if stack.has_waiting_work() { Some(Duration::ZERO) } else { timeout })
    }

    fn stop(&mut self, _: &mut [Queue]) {
        self.stack = None;
    }

    fn save(&self) -> Value {
        let open = self.stack.iter().flat_map(Stack::inbound_connections);
        serde_json::json!(open.chain(self.to_reset.iter().copied()).collect::<Vec<_>>())
    }

    fn restore(&mut self, saved: Value) -> io::Result<()> {
        self.to_reset = serde_json::from_value::<Option<_>>(saved)?.unwrap_or_default();
        Ok(())
    }
}

/// Returns false if the frame must wait for more buffers.
fn deliver(frame: &Frame, queue: &mut Queue, merges_buffers: bool) -> bool {
    let length = HEADER_BYTES + frame.bytes.len();
    let (mut chains, mut room) = (Vec::new(), 0);
    let most = if merges_buffers { queue.size() } else { 1 };
    while room < length && chains.len() < most {
        let Some(chain) = queue.pop() else {
            queue.unpop(chains.len());
            return false;
        };
        room += chain.writable.len();
        chains.push(chain);
    }
    let header = header(frame, chains.len() as u16);
    let mut rest = &frame.bytes[..];
    let fill = |(index, chain): (usize, &Chain)| {
        let start = if index == 0 { chain.writable.write_at(0, &header) } else { 0 };
        let count = chain.writable.write_at(start, rest);
        rest = &rest[count..];
        (chain.head, if room < length { 0 } else { start + count })
    };
    queue.complete_together(&chains.iter().enumerate().map(fill).collect::<Vec<_>>());
    true
}

fn header(frame: &Frame, buffers: u16) -> [u8; HEADER_BYTES] {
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
    set(10, buffers);
    header
}

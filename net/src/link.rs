//! The frames on their way to the guest.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, UdpPacket, UdpRepr,
};

use crate::GUEST_MAC;
use crate::icmp::{self, Unreachable};
use crate::packet::{Header, Packet};

pub(crate) const MTU: usize = 1500;
pub(crate) const ETHERNET_HEADER: usize = 14;
pub(crate) const GATEWAY_MAC: EthernetAddress =
    EthernetAddress([0x02, 0x53, 0x4c, 0x50, 0x00, 0x01]);
/// Above this backlog, host sockets are left unread until the guest catches up.
const BUSY_BYTES: usize = 512 << 10;
/// Above this backlog, even replies to the guest's packets are dropped.
const FULL_BYTES: usize = 2 << 20;
const LARGE_BYTES: usize = 32 << 10;

/// An Ethernet frame for the guest.
#[derive(Debug)]
pub struct Frame {
    pub bytes: Vec<u8>,
    /// Set for TCP whose checksum covers only the pseudo-header.
    pub partial_checksum: bool,
    /// Set for a TCP segment that must be cut to this size before it crosses another link.
    pub segment_size: Option<u16>,
}

impl Frame {
    pub fn is_ipv6(&self) -> bool {
        EthernetFrame::new_unchecked(&self.bytes).ethertype() == EthernetProtocol::Ipv6
    }

    /// Sets the frame's EtherType to match the address family of `destination`.
    pub(crate) fn set_family(&mut self, destination: IpAddr) {
        let protocol =
            if destination.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        EthernetFrame::new_unchecked(&mut self.bytes).set_ethertype(protocol);
    }
}

#[derive(Default)]
pub(crate) struct Link {
    frames: VecDeque<Frame>,
    queued_bytes: usize,
    next_identification: u16,
    /// The buffers of delivered large frames, kept for reuse. New buffers would cost page faults
    /// and zeroing.
    spares: Vec<Vec<u8>>,
}

/// A frame to the guest with room for `length` bytes after its Ethernet header.
pub(crate) fn blank_frame(protocol: EthernetProtocol, length: usize) -> Frame {
    frame_in(Vec::new(), protocol, length)
}

fn frame_in(mut bytes: Vec<u8>, protocol: EthernetProtocol, length: usize) -> Frame {
    bytes.resize(ETHERNET_HEADER + length, 0);
    let mut frame = EthernetFrame::new_unchecked(&mut bytes);
    frame.set_dst_addr(EthernetAddress(GUEST_MAC));
    frame.set_src_addr(GATEWAY_MAC);
    frame.set_ethertype(protocol);
    Frame { bytes, partial_checksum: false, segment_size: None }
}

impl Link {
    pub fn is_busy(&self) -> bool {
        self.queued_bytes >= BUSY_BYTES
    }

    pub fn peek(&self) -> Option<&Frame> {
        self.frames.front()
    }

    pub fn pop(&mut self) -> Option<Frame> {
        self.frames.pop_front().inspect(|frame| self.queued_bytes -= frame.bytes.len())
    }

    /// Returns a frame that may reuse a buffer. Its payload may hold an earlier frame to this
    /// guest, and the caller must overwrite it.
    pub fn used_frame(&mut self, protocol: EthernetProtocol, length: usize) -> Frame {
        let spare = if length >= LARGE_BYTES { self.spares.pop() } else { None };
        frame_in(spare.unwrap_or_default(), protocol, length)
    }

    pub fn discard_first(&mut self) {
        let is_worth_keeping = |frame: &Frame| frame.bytes.len() >= LARGE_BYTES;
        if let Some(frame) = self.pop().filter(is_worth_keeping)
            && self.spares.len() < BUSY_BYTES / LARGE_BYTES
        {
            self.spares.push(frame.bytes);
        }
    }

    pub fn push(&mut self, frame: Frame) {
        if self.queued_bytes < FULL_BYTES {
            self.queued_bytes += frame.bytes.len();
            self.frames.push_back(frame);
        }
    }

    /// Sends a payload, fragmented if it exceeds the MTU.
    pub fn send(&mut self, (header, payload): (Header, Vec<u8>)) {
        if payload.len() > header.max_payload() {
            return;
        }
        self.next_identification = self.next_identification.wrapping_add(1);
        for packet in header.packets(&payload, MTU, self.next_identification) {
            let mut frame = blank_frame(EthernetProtocol::Ipv4, packet.len());
            frame.bytes[ETHERNET_HEADER..].copy_from_slice(&packet);
            frame.set_family(header.to);
            self.push(frame);
        }
    }

    pub fn send_udp(&mut self, from: SocketAddr, to: SocketAddr, payload: &[u8]) {
        let ports = UdpRepr { src_port: from.port(), dst_port: to.port() };
        let header = Header { from: from.ip(), to: to.ip(), protocol: IpProtocol::Udp };
        let mut datagram = vec![0; ports.header_len() + payload.len()];
        if datagram.len() > header.max_payload() {
            return;
        }
        ports.emit(
            &mut UdpPacket::new_unchecked(&mut datagram),
            &header.from.into(),
            &header.to.into(),
            payload.len(),
            |space| space.copy_from_slice(payload),
            &ChecksumCapabilities::default(),
        );
        self.send((header, datagram));
    }

    /// Tells the sender of `offender` that it did not arrive.
    pub fn refuse(&mut self, offender: &Packet, reason: Unreachable) {
        self.send(icmp::error(offender.header.from, offender.bytes, reason));
    }
}

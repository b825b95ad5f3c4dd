//! The frames on their way to the guest.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket,
    UdpRepr,
};

use crate::{GATEWAY, GUEST_MAC, is_own};

pub(crate) const MTU: usize = 1500;
pub(crate) const ETHERNET_HEADER: usize = 14;
pub(crate) const IP_HEADER: usize = 20;
const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x02, 0x53, 0x4c, 0x50, 0x00, 0x01]);
/// Past this, host sockets are left unread until the guest catches up.
const BUSY_BYTES: usize = 512 << 10;
/// Past this, even replies to the guest's own packets are dropped.
const FULL_BYTES: usize = 2 << 20;

/// An Ethernet frame for the guest.
#[derive(Debug)]
pub struct Frame {
    pub bytes: Vec<u8>,
    /// Set for TCP over IPv4 whose checksum covers only the pseudo-header.
    pub partial_checksum: bool,
    /// Set for a TCP segment that must be cut to this size before it crosses another link.
    pub segment_size: Option<u16>,
}

#[derive(Default)]
pub(crate) struct Link {
    frames: VecDeque<Frame>,
    queued_bytes: usize,
    next_identification: u16,
}

/// A frame to the guest with room for `length` bytes after its Ethernet header.
pub(crate) fn blank_frame(protocol: EthernetProtocol, length: usize) -> Frame {
    let mut bytes = vec![0; ETHERNET_HEADER + length];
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

    pub fn push(&mut self, frame: Frame) {
        if self.queued_bytes < FULL_BYTES {
            self.queued_bytes += frame.bytes.len();
            self.frames.push_back(frame);
        }
    }

    pub fn answer_arp(&mut self, request: &[u8]) {
        let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr: asked,
            ..
        }) = ArpPacket::new_checked(request).and_then(|packet| ArpRepr::parse(&packet))
        else {
            return;
        };
        if !is_own(asked) {
            return;
        }
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: GATEWAY_MAC,
            source_protocol_addr: asked,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        let mut frame = blank_frame(EthernetProtocol::Arp, reply.buffer_len());
        reply.emit(&mut ArpPacket::new_unchecked(&mut frame.bytes[ETHERNET_HEADER..]));
        self.push(frame);
    }

    /// Sends `payload`, in fragments if it must be.
    fn send_ip(&mut self, from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) {
        const FRAGMENT: usize = MTU - IP_HEADER;
        self.next_identification = self.next_identification.wrapping_add(1);
        for (index, piece) in payload.chunks(FRAGMENT).enumerate() {
            let mut frame = blank_frame(EthernetProtocol::Ipv4, IP_HEADER + piece.len());
            let mut packet = Ipv4Packet::new_unchecked(&mut frame.bytes[ETHERNET_HEADER..]);
            let header = Ipv4Repr {
                src_addr: from,
                dst_addr: to,
                next_header: protocol,
                payload_len: piece.len(),
                hop_limit: 64,
            };
            header.emit(&mut packet, &ChecksumCapabilities::ignored());
            packet.set_ident(self.next_identification);
            packet.set_dont_frag(false);
            packet.set_frag_offset((index * FRAGMENT) as u16);
            packet.set_more_frags((index + 1) * FRAGMENT < payload.len());
            packet.fill_checksum();
            packet.payload_mut().copy_from_slice(piece);
            self.push(frame);
        }
    }

    pub fn send_udp(&mut self, from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) {
        let header = UdpRepr { src_port: from.port(), dst_port: to.port() };
        let mut datagram = vec![0; header.header_len() + payload.len()];
        if IP_HEADER + datagram.len() > usize::from(u16::MAX) {
            return;
        }
        header.emit(
            &mut UdpPacket::new_unchecked(&mut datagram),
            &(*from.ip()).into(),
            &(*to.ip()).into(),
            payload.len(),
            |space| space.copy_from_slice(payload),
            &ChecksumCapabilities::default(),
        );
        self.send_ip(*from.ip(), *to.ip(), IpProtocol::Udp, &datagram);
    }

    /// Sends `echo`, a whole ICMP echo message, as a reply with the guest's own identifier.
    pub fn send_echo_reply(&mut self, from: Ipv4Addr, to: Ipv4Addr, identifier: u16, echo: &[u8]) {
        let Ok(mut reply) = Icmpv4Packet::new_checked(echo.to_vec()) else { return };
        reply.set_msg_type(Icmpv4Message::EchoReply);
        reply.set_echo_ident(identifier);
        reply.fill_checksum();
        self.send_ip(from, to, IpProtocol::Icmp, &reply.into_inner());
    }

    /// Tells the sender of `offender`, the start of an IPv4 packet, that it did not arrive.
    pub fn send_unreachable(&mut self, offender: &[u8], reason: Icmpv4DstUnreachable) {
        let sender = Ipv4Packet::new_unchecked(offender).src_addr();
        let mut message = Icmpv4Packet::new_unchecked([&[0; 8], quotation(offender)].concat());
        message.set_msg_type(Icmpv4Message::DstUnreachable);
        message.set_msg_code(reason.into());
        message.fill_checksum();
        self.send_ip(GATEWAY, sender, IpProtocol::Icmp, &message.into_inner());
    }
}

/// As much of a packet as an ICMP error quotes.
pub(crate) fn quotation(packet: &[u8]) -> &[u8] {
    &packet[..packet.len().min(68)]
}

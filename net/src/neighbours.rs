//! Answers ARP and IPv6 neighbour discovery for the stack's addresses.

use std::net::IpAddr;

use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetProtocol, Icmpv6Message, Icmpv6Packet, IpProtocol,
    NdiscNeighborFlags, NdiscRepr,
};

use crate::link::{ETHERNET_HEADER, GATEWAY_MAC, Link, blank_frame};
use crate::packet::{Header, Packet};
use crate::{GATEWAY_IPV6, GUEST, is_stack_address};

pub(crate) fn answer_arp(request: &[u8], link: &mut Link) {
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
    if !is_stack_address(asked.into()) {
        return;
    }
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: GATEWAY_MAC,
        source_protocol_addr: asked,
        target_hardware_addr: source_hardware_addr,
        // Linux sends the request from the loopback address that a host client dialled, but ignores
        // a reply to that address.
        target_protocol_addr: if source_protocol_addr.is_loopback() {
            GUEST
        } else {
            source_protocol_addr
        },
    };
    let mut frame = blank_frame(EthernetProtocol::Arp, reply.buffer_len());
    reply.emit(&mut ArpPacket::new_unchecked(&mut frame.bytes[ETHERNET_HEADER..]));
    link.push(frame);
}

/// The advertisement, if `packet` is a solicitation for the gateway.
pub(crate) fn advertisement(packet: &Packet) -> Option<(Header, Vec<u8>)> {
    let Header { from: IpAddr::V6(asker), protocol: IpProtocol::Icmpv6, .. } = packet.header else {
        return None;
    };
    let request = Icmpv6Packet::new_checked(packet.payload).ok()?;
    if request.msg_type() != Icmpv6Message::NeighborSolicit || request.target_addr() != GATEWAY_IPV6
    {
        return None;
    }
    let reply = NdiscRepr::NeighborAdvert {
        flags: NdiscNeighborFlags::all(),
        target_addr: GATEWAY_IPV6,
        lladdr: Some(GATEWAY_MAC.into()),
    };
    let mut bytes = vec![0; reply.buffer_len()];
    let mut message = Icmpv6Packet::new_unchecked(&mut bytes);
    reply.emit(&mut message);
    message.fill_checksum(&GATEWAY_IPV6, &asker);
    Some((Header { from: GATEWAY_IPV6.into(), to: asker.into(), ..packet.header }, bytes))
}

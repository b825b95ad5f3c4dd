//! The messages of ICMP and ICMPv6 that the stack reads and writes.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use smoltcp::wire::{
    Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, Icmpv6DstUnreachable, Icmpv6Message,
    Icmpv6Packet, IpProtocol,
};

use crate::packet::{Header, Packet};
use crate::{GATEWAY, GATEWAY_IPV6};

/// Why a packet did not arrive.
#[derive(Clone, Copy)]
pub(crate) enum Unreachable {
    Network,
    Host,
    Port,
    Protocol,
    Prohibited,
}

impl From<&io::Error> for Unreachable {
    fn from(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Port,
            ErrorKind::NetworkUnreachable => Self::Network,
            // Ping also fails this way if the host's net.ipv4.ping_group_range excludes the user.
            ErrorKind::PermissionDenied => Self::Prohibited,
            _ => Self::Host,
        }
    }
}

/// The part of a packet that an ICMP error quotes.
pub(crate) fn quotation(packet: &[u8]) -> &[u8] {
    &packet[..packet.len().min(68)]
}

/// The identifier of `message` if that is an echo of the given kind, for a peer at `address`.
fn echo_identifier(message: &[u8], address: IpAddr, kinds: (u8, u8)) -> Option<u16> {
    let &[kind, _, _, _, high, low, _, _] = message.first_chunk()?;
    (kind == if address.is_ipv4() { kinds.0 } else { kinds.1 })
        .then_some(u16::from_be_bytes([high, low]))
}

pub(crate) fn request_identifier(message: &[u8], to: IpAddr) -> Option<u16> {
    let kinds = (Icmpv4Message::EchoRequest.into(), Icmpv6Message::EchoRequest.into());
    echo_identifier(message, to, kinds)
}

pub(crate) fn reply_identifier(message: &[u8], from: IpAddr) -> Option<u16> {
    let kinds = (Icmpv4Message::EchoReply.into(), Icmpv6Message::EchoReply.into());
    echo_identifier(message, from, kinds)
}

/// Sets the type and code of `message` for its address family, and its checksum.
fn finish(
    (from, to): (IpAddr, IpAddr),
    mut message: Vec<u8>,
    ipv4: (Icmpv4Message, u8),
    ipv6: (Icmpv6Message, u8),
) -> (Header, Vec<u8>) {
    let protocol = if let (IpAddr::V6(from), IpAddr::V6(to)) = (from, to) {
        message[..2].copy_from_slice(&[ipv6.0.into(), ipv6.1]);
        Icmpv6Packet::new_unchecked(&mut message).fill_checksum(&from, &to);
        IpProtocol::Icmpv6
    } else {
        message[..2].copy_from_slice(&[ipv4.0.into(), ipv4.1]);
        Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
        IpProtocol::Icmp
    };
    (Header { from, to, protocol }, message)
}

/// Turns the echo message `echo` into a reply with the guest's identifier.
pub(crate) fn echo_reply(
    from: IpAddr,
    to: IpAddr,
    identifier: u16,
    echo: &[u8],
) -> (Header, Vec<u8>) {
    let message = [&[0; 4], &identifier.to_be_bytes()[..], &echo[6..]].concat();
    finish((from, to), message, (Icmpv4Message::EchoReply, 0), (Icmpv6Message::EchoReply, 0))
}

/// Builds a "destination unreachable" error for the sender of `offender`. Only the quoted part of
/// `offender` is needed.
pub(crate) fn error(sender: IpAddr, offender: &[u8], reason: Unreachable) -> (Header, Vec<u8>) {
    use {Icmpv4DstUnreachable as Ipv4, Icmpv6DstUnreachable as Ipv6};
    let codes = match reason {
        Unreachable::Network => (Ipv4::NetUnreachable, Ipv6::NoRoute),
        Unreachable::Host => (Ipv4::HostUnreachable, Ipv6::AddrUnreachable),
        Unreachable::Port => (Ipv4::PortUnreachable, Ipv6::PortUnreachable),
        Unreachable::Protocol => (Ipv4::ProtoUnreachable, Ipv6::AdminProhibit),
        Unreachable::Prohibited => (Ipv4::CommProhibited, Ipv6::AdminProhibit),
    };
    let gateway = if sender.is_ipv4() { GATEWAY.into() } else { GATEWAY_IPV6.into() };
    finish(
        (gateway, sender),
        [&[0; 8], quotation(offender)].concat(),
        (Icmpv4Message::DstUnreachable, codes.0.into()),
        (Icmpv6Message::DstUnreachable, codes.1.into()),
    )
}

/// Whether `packet` is ICMP over IPv4, or ICMPv6 over IPv6.
pub(crate) fn is_icmp(packet: &Packet) -> bool {
    let icmp = if packet.header.to.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 };
    packet.header.protocol == icmp
}

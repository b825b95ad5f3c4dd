//! IPv6 as far as the stack itself answers it.

use std::net::Ipv6Addr;

use simple_dns::TYPE;
use slipway_net::{Config, GATEWAY, GATEWAY_IPV6, GUEST_IPV6, Stack};
use smoltcp::wire::Icmpv6Packet;

use crate::{Guest, exchange_frame, query};

pub const ECHO_REQUEST: [u8; 10] = [128, 0, 0, 0, 1, 2, 0, 9, b'h', b'i'];

/// Builds an IPv6 frame without checksums.
pub fn frame(to: Ipv6Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = (payload.len() as u16).to_be_bytes();
    let start = [0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64];
    [&[0; 12][..], &start, &GUEST_IPV6.octets(), &to.octets(), payload].concat()
}

pub fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    [[4000, port, 8 + payload.len() as u16, 0].map(u16::to_be_bytes).as_flattened(), payload]
        .concat()
}

/// Sends one packet to a new stack, and returns the payload of the reply.
pub fn exchange(config: &Config, to: Ipv6Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let stack = Stack::new(config, false).unwrap();
    exchange_frame(stack, &frame(to, protocol, payload)).split_off(54)
}

pub fn assert_ping_is_answered(to: Ipv6Addr) {
    let reply = exchange(&Config::default(), to, 58, &ECHO_REQUEST);
    assert_eq!((reply[0], &reply[4..]), (129, &ECHO_REQUEST[4..]));
    assert!(Icmpv6Packet::new_unchecked(reply).verify_checksum(&to, &GUEST_IPV6));
}

#[test]
fn the_gateway_is_found_and_answers_ping_and_dns() {
    assert_ping_is_answered(GATEWAY_IPV6);
    let query = query("host.docker.internal", TYPE::A);
    let answer = exchange(&Config::default(), GATEWAY_IPV6, 17, &udp(53, &query));
    assert!(answer.ends_with(&GATEWAY.octets()));

    let mut guest = Guest::new(&Config::default());
    let handle = guest.dial_at(GATEWAY_IPV6, 53);
    let reply = guest.exchange(&[handle], &[&[0, query.len() as u8], &query[..]].concat());
    assert!(reply[0].ends_with(&GATEWAY.octets()));
}

#[test]
fn a_mapped_address_does_not_lead_to_the_hosts_loopback() {
    let server = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let datagram = udp(server.local_addr().unwrap().port(), b"hi");
    let mapped = "::ffff:127.0.0.1".parse().unwrap();
    assert_eq!(exchange(&Config::default(), mapped, 17, &datagram)[..2], [1, 3]);
}

#[test]
fn fragments_within_fragments_are_dropped() {
    let mut stack = Stack::new(&Config::default(), false).unwrap();
    let nested = [[44, 0, 0, 0, 0, 0, 0, 1].repeat(8000), [58, 0, 0, 0, 0, 0, 0, 1].into()];
    stack.receive(&frame(GATEWAY_IPV6, 44, &[&nested.concat()[..], &ECHO_REQUEST].concat()));
    assert!(stack.take_frame().is_none());
}

//! Each piece of an input is a frame.

use std::io::Write;
use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use simple_dns::TYPE;
use slipway_fuzzing::{fields, joined, pieces};
use slipway_net::{Config, EgressPolicy, GATEWAY, GATEWAY_IPV6, Opening, Restrictions, Stack};

use crate::{ip_frame, ipv6, listen, query};

/// The port by which an input means the test's own server.
const SERVER_PORT: [u8; 2] = [0, 7];

/// Readdresses a frame to the gateway, and fills in the port and sequence number that an input
/// cannot know.
fn aim(frame: &mut [u8], port: u16, last_sequence: u32) {
    if frame.get(14).is_some_and(|first| first >> 4 == 6) {
        if let Some(destination) = frame.get_mut(38..54) {
            destination.copy_from_slice(&GATEWAY_IPV6.octets());
        }
        return;
    }
    if let Some(destination) = frame.get_mut(30..34) {
        destination.copy_from_slice(&GATEWAY.octets());
    }
    if let Some(field) = frame.get_mut(36..38).filter(|field| **field == SERVER_PORT) {
        field.copy_from_slice(&port.to_be_bytes());
    }
    if frame.len() >= 46 && frame[23] == 6 {
        let ahead = u32::from_be_bytes(fields(&frame[42..]).0);
        frame[42..46].copy_from_slice(&last_sequence.wrapping_add(ahead).to_be_bytes());
    }
}

#[test]
fn fuzz_packets() {
    let segment = |sequence: u8, flags: u8, rest: &[u8]| {
        let options = if flags == 2 { 0x70 } else { 0x50 };
        let header = [0, 9, 0, 7, 0, 0, 0, sequence, 0, 0, 0, 1, options, flags, 1, 0, 0, 0, 0, 0];
        ip_frame(6, &[&header, rest].concat())
    };
    let fragment = |place: [u8; 2], bytes: &[u8]| {
        let mut frame = ip_frame(17, bytes);
        frame[20..22].copy_from_slice(&place);
        frame
    };
    let question = query("a.test", TYPE::TXT);
    let opening = segment(0, 2, &[2, 4, 5, 180, 3, 3, 7, 1]);
    let seeds = [
        joined(&[
            opening,
            vec![],
            segment(1, 16, b"hi"),
            vec![],
            segment(3, 17, b""),
            segment(4, 4, b""),
        ]),
        joined(&[fragment([0x20, 0], &[0, 9, 0, 7, 0, 12, 0, 0]), fragment([0, 1], b"tail")]),
        ip_frame(17, &[&[0, 9, 0, 53, 0, 8 + question.len() as u8, 0, 0], &question[..]].concat()),
        ip_frame(1, &[8, 0, 0, 0, 1, 2, 3, 4]),
        [&[0; 12][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[9; 16], &GATEWAY.octets()].concat(),
        joined(&[
            ipv6::frame(
                GATEWAY_IPV6,
                58,
                &[&[135, 0, 0, 0, 0, 0, 0, 0][..], &GATEWAY_IPV6.octets()].concat(),
            ),
            ipv6::frame(
                GATEWAY_IPV6,
                44,
                &[&[58, 0, 0, 1, 0, 0, 0, 5], &ipv6::ECHO_REQUEST[..8]].concat(),
            ),
            ipv6::frame(GATEWAY_IPV6, 44, &[58, 0, 0, 8, 0, 0, 0, 5, 9]),
            ipv6::frame(GATEWAY_IPV6, 17, &ipv6::udp(53, &question)),
            ipv6::frame(
                GATEWAY_IPV6,
                6,
                &[0, 9, 0, 53, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0],
            ),
        ]),
    ];
    let (listener, port) = listen();
    listener.set_nonblocking(true).unwrap();
    // This name server echoes each query, which is not a valid response either.
    let name_server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let name_servers = vec![name_server.local_addr().unwrap()];
    let egress = EgressPolicy::Restricted(
        Restrictions { openings: vec![Opening::HostPort(port)], ..Restrictions::default() }.into(),
    );
    thread::spawn(move || {
        let mut query = [0; 2048];
        while let Ok((length, client)) = name_server.recv_from(&mut query) {
            query[2] = 0x80;
            let _ = name_server.send_to(&query[..length], client);
        }
    });
    let config = Config { name_servers, egress, ..Config::default() };
    slipway_fuzzing::run(&seeds, |input| {
        let mut stack = Stack::new(&config, input.len() % 2 == 0).unwrap();
        let mut last_sequence = 0;
        let mut clients = Vec::new();
        for mut frame in pieces(input).map(<[u8]>::to_vec) {
            aim(&mut frame, port, last_sequence);
            stack.receive(&frame);
            while let Ok((mut client, _)) = listener.accept() {
                // Close with a reset, so that no host port stays in TIME_WAIT.
                socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
                let _ = client.write(&[7; 5000]);
                clients.push(client);
            }
            stack.poll().unwrap();
            while let Some(answer) = stack.take_frame() {
                if answer.is_ipv6() {
                    smoltcp::wire::Ipv6Packet::new_checked(&answer.bytes[14..]).unwrap();
                    continue;
                }
                let Ok(packet) = smoltcp::wire::Ipv4Packet::new_checked(&answer.bytes[14..]) else {
                    assert_eq!(answer.bytes[12..14], [8, 6], "only ARP is not IP");
                    continue;
                };
                assert!(answer.bytes[13] == 6 || packet.verify_checksum());
                if answer.bytes[23] == 6 && answer.bytes.len() >= 42 {
                    last_sequence = u32::from_be_bytes(fields(&answer.bytes[38..]).0);
                }
            }
        }
    });
}

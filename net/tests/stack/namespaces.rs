//! Hosts whose network changes, each in a network namespace of its own.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use simple_dns::rdata::RData;
use simple_dns::{Packet, RCODE, TYPE};
use slipway_net::{Config, GATEWAY_IPV6};

use crate::forgotten_flows::dial_again;
use crate::{Guest, echo, ip_frame, ipv6, listen, name_server, pattern, query, send_udp};

fn run(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Moves this thread, and the threads and programs that it starts, into a new network namespace.
fn enter_a_new_network() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    run("ip link set lo up; echo 0 0 >/proc/sys/net/ipv4/ping_group_range");
}

/// All of 203.0.113.0/24 is then the namespace's own, and is reached from `source`.
fn move_to(source: &str) {
    run(&format!(
        "ip address flush dev lo scope global; ip address add {source}/32 dev lo
        ip route replace local 203.0.113.0/24 dev lo src {source}"
    ));
}

#[test]
#[ignore = "needs a user namespace, which `tests/run` makes"]
fn conversations_follow_the_host_to_its_new_address() {
    enter_a_new_network();
    const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
    move_to("192.0.2.1");
    let server = UdpSocket::bind((SERVER, 7)).unwrap();
    server.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    let mut frame = ip_frame(17, [5000, 7, 8, 0].map(u16::to_be_bytes).as_flattened());
    frame[30..34].copy_from_slice(&SERVER.octets());
    let mut guest = Guest::new(&Config::default());
    let mut heard_from = |source: &str| {
        let start = Instant::now();
        loop {
            guest.cable.0.receive(&frame);
            match server.recv_from(&mut [0]) {
                Ok((_, sender)) if sender.ip().to_string() == source => return sender,
                _ => {
                    assert!(start.elapsed() < Duration::from_secs(30), "nothing came from {source}")
                }
            }
        }
    };
    let first = heard_from("192.0.2.1");
    thread::sleep(Duration::from_millis(1100));
    assert_eq!(heard_from("192.0.2.1"), first, "an unanswered conversation keeps its port");
    move_to("192.0.2.2");
    heard_from("192.0.2.2");

    let (_listener, port) = listen();
    dial_again(&mut guest, None, port);
    assert!(run(&format!("ss -Htno dport = {port}")).contains("keepalive"));
}

const IPV6_SERVER: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 9);

#[test]
#[ignore = "needs a user namespace, which `tests/run` makes"]
fn ipv6_and_its_addresses_come_and_go_with_the_hosts() {
    enter_a_new_network();
    let config = Config {
        name_servers: vec![name_server(RData::AAAA(IPV6_SERVER.into())).0],
        ..Config::default()
    };
    let addresses = || {
        let (_, datagram) = send_udp(&config, 53, &query("six.test", TYPE::AAAA));
        let answer = Packet::parse(&datagram[8..]).unwrap();
        assert_eq!(answer.rcode(), RCODE::NoError);
        answer.answers.len()
    };
    let assert_there_is_none = || {
        assert_eq!(addresses(), 0);
        let syn = [0, 9, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0];
        for (protocol, payload) in [(6, &syn[..]), (17, &ipv6::udp(7, b""))] {
            let error = ipv6::exchange(&config, IPV6_SERVER, protocol, payload);
            assert_eq!(error[..2], [1, 0], "no route");
        }
    };
    assert_there_is_none();

    run(&format!("ip address add {IPV6_SERVER}/128 dev lo nodad"));
    assert_eq!(addresses(), 1);
    ipv6::assert_ping_is_answered(IPV6_SERVER);
    echo(TcpListener::bind("[::]:7").unwrap());
    for offload in [false, true] {
        let mut guest = Guest::with_offload(&config, offload);
        let handles = [IPV6_SERVER, GATEWAY_IPV6].map(|address| guest.dial_at(address, 7));
        let request = pattern(400_000);
        assert!(guest.exchange(&handles, &request).iter().all(|reply| *reply == request));
    }
    let server = UdpSocket::bind((IPV6_SERVER, 7)).unwrap();
    thread::spawn(move || server.send_to(b"pong", server.recv_from(&mut [0]).unwrap().1));
    assert!(ipv6::exchange(&config, IPV6_SERVER, 17, &ipv6::udp(7, b"ping")).ends_with(b"pong"));
    assert_eq!(ipv6::exchange(&config, IPV6_SERVER, 17, &ipv6::udp(8, b""))[..2], [1, 4]);

    run(&format!("ip address delete {IPV6_SERVER}/128 dev lo"));
    assert_there_is_none();
}

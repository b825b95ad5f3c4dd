//! A host that changes its network, and a guest that has given up on a connection meanwhile.

use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use slipway_net::{Config, GATEWAY};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

use crate::{Guest, ip_frame, listen, pattern};

const OWN_PORT: u16 = 5000;

/// Forgets `earlier` without a word, and dials from its port.
fn dial_again(guest: &mut Guest, earlier: Option<SocketHandle>, port: u16) -> SocketHandle {
    earlier.map(|handle| guest.sockets.remove(handle));
    let buffer = || SocketBuffer::new(vec![0; 32 << 10]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.connect(guest.interface.context(), (GATEWAY, port), OWN_PORT).unwrap();
    let handle = guest.sockets.add(socket);
    guest.run_until(|sockets| sockets.get::<Socket>(handle).state() != State::SynSent);
    handle
}

#[test]
fn a_new_connection_takes_the_place_of_a_forgotten_one() {
    let (listener, port) = listen();
    let mut guest = Guest::new(&Config::default());
    let cut_short = dial_again(&mut guest, None, port);
    let ended = dial_again(&mut guest, Some(cut_short), port);
    let error = listener.accept().unwrap().0.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);

    // Nobody reads this until the guest has dialled once more.
    let socket = guest.sockets.get_mut::<Socket>(ended);
    socket.send_slice(&pattern(30_000)).unwrap();
    socket.close();
    guest.run_until(|sockets| sockets.get::<Socket>(ended).state() == State::FinWait2);
    let last = dial_again(&mut guest, Some(ended), port);
    let server = thread::spawn(move || {
        let mut received = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
        let stream = listener.accept().unwrap().0;
        std::io::copy(&mut &stream, &mut &stream).unwrap();
        received
    });
    assert_eq!(guest.exchange(&[last], b"hello"), [b"hello"]);
    assert!(server.join().unwrap() == pattern(30_000));
}

fn run(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// All of 203.0.113.0/24 is then the namespace's own, and is reached from `source`.
fn move_to(source: &str) {
    run(&format!(
        "ip link set lo up; ip address flush dev lo scope global; ip address add {source}/32 dev lo
        ip route replace local 203.0.113.0/24 dev lo src {source}"
    ));
}

#[test]
#[ignore = "needs a network namespace of its own, which `tests/run` makes"]
fn conversations_follow_the_host_to_its_new_address() {
    assert_eq!(run("ip -brief address | wc -w; ip route").trim(), "2", "the namespace is not new");
    const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
    move_to("192.0.2.1");
    let server = UdpSocket::bind((SERVER, 7)).unwrap();
    server.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    let mut frame = ip_frame(17, [OWN_PORT, 7, 8, 0].map(u16::to_be_bytes).as_flattened());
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

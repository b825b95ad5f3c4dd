//! The stack against a guest made of smoltcp, and servers on the host's loopback.

mod allow_list;
mod forgotten_flows;
mod fuzzing;
mod inbound;
mod ipv6;
mod lost_segments;
mod name_proxy;
#[cfg(target_os = "linux")]
mod namespaces;

use std::borrow::BorrowMut;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use simple_dns::rdata::{RData, TXT};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};
use slipway_net::{
    Config, EgressPolicy, GATEWAY, GATEWAY_IPV6, GUEST, GUEST_IPV6, GUEST_MAC, NAME_SERVER, Stack,
};
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::socket::tcp;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};

/// The stack, and whether it offloads checksums.
struct Cable(Stack, bool);
struct Received(Vec<u8>);
struct Sending<'a>(&'a mut Stack);

impl phy::Device for Cable {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sending<'a>;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, Sending<'_>)> {
        Some((Received(self.0.take_frame()?.bytes), Sending(&mut self.0)))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Sending<'_>> {
        Some(Sending(&mut self.0))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        if self.1 {
            capabilities.checksum.tcp = phy::Checksum::Tx;
        }
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut frame = vec![0; length];
        let result = fill(&mut frame);
        self.0.receive(&frame);
        result
    }
}

struct Guest {
    cable: Cable,
    interface: Interface,
    sockets: SocketSet<'static>,
}

impl Guest {
    fn new(config: &Config) -> Self {
        Self::with_offload(config, false)
    }

    fn with_offload(config: &Config, offload: bool) -> Self {
        let mut cable = Cable(Stack::new(config, offload).unwrap(), offload);
        let mut interface = Interface::new(
            iface::Config::new(EthernetAddress(GUEST_MAC).into()),
            &mut cable,
            smoltcp::time::Instant::now(),
        );
        let guest_addresses = [IpCidr::new(GUEST.into(), 24), IpCidr::new(GUEST_IPV6.into(), 64)];
        interface.update_ip_addrs(|addresses| addresses.extend(guest_addresses));
        interface.routes_mut().add_default_ipv4_route(GATEWAY).unwrap();
        interface.routes_mut().add_default_ipv6_route(GATEWAY_IPV6).unwrap();
        Self { cable, interface, sockets: SocketSet::new(Vec::new()) }
    }

    fn dial(&mut self, port: u16) -> SocketHandle {
        self.dial_at(GATEWAY, port)
    }

    fn dial_at(&mut self, address: impl Into<IpAddress>, port: u16) -> SocketHandle {
        let buffer = || tcp::SocketBuffer::new(vec![0; 32 << 10]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        let source_port = 2000 + self.sockets.iter().count() as u16;
        socket.set_ack_delay(None);
        socket.connect(self.interface.context(), (address.into(), port), source_port).unwrap();
        self.sockets.add(socket)
    }

    /// The time limit only stops a broken run.
    fn run_until(&mut self, mut is_done: impl FnMut(&mut SocketSet<'static>) -> bool) {
        let start = Instant::now();
        loop {
            let finished = is_done(&mut self.sockets);
            self.interface.poll(smoltcp::time::Instant::now(), &mut self.cable, &mut self.sockets);
            self.cable.0.poll().unwrap();
            if finished {
                return;
            }
            assert!(start.elapsed() < Duration::from_secs(200));
            thread::yield_now();
        }
    }

    /// On each connection: sends `request`, closes that half, and reads to the end.
    fn exchange(&mut self, handles: &[SocketHandle], request: &[u8]) -> Vec<Vec<u8>> {
        let mut sent = vec![0; handles.len()];
        let mut received = vec![Vec::new(); handles.len()];
        self.run_until(|sockets| {
            for (index, handle) in handles.iter().enumerate() {
                let socket = sockets.get_mut::<tcp::Socket>(*handle);
                if socket.may_send() {
                    sent[index] += socket.send_slice(&request[sent[index]..]).unwrap();
                    if sent[index] == request.len() {
                        socket.close();
                    }
                }
                while socket.can_recv() {
                    socket
                        .recv(|bytes| (bytes.len(), received[index].extend_from_slice(bytes)))
                        .unwrap();
                }
            }
            handles.iter().all(|handle| !sockets.get::<tcp::Socket>(*handle).is_open())
        });
        received
    }
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

fn echo(listener: TcpListener) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
        }
    });
}

#[test]
fn many_connections_at_once_lose_no_byte() {
    let (listener, port) = listen();
    echo(listener);
    let mut guest = Guest::new(&Config::default());
    let request = pattern(400_000);
    let handles: Vec<_> = (0..40).map(|_| guest.dial(port)).collect();
    assert!(guest.exchange(&handles, &request).iter().all(|reply| *reply == request));
}

#[test]
fn a_server_that_closes_its_half_first_still_gets_everything() {
    let (listener, port) = listen();
    let server = thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        let mut request = Vec::new();
        stream.write_all(b"go").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        stream.read_to_end(&mut request).map(|_| request).unwrap()
    });
    let mut guest = Guest::new(&Config::default());
    let request = pattern(3 << 20);
    let handle = guest.dial(port);
    assert_eq!(guest.exchange(&[handle], &request), [b"go"]);
    guest.run_until(|_| server.is_finished());
    assert!(server.join().unwrap() == request);
}

#[test]
fn a_refusal_and_a_reset_are_passed_on() {
    let mut guest = Guest::new(&Config::default());
    let refused = guest.dial(listen().1);
    guest.run_until(|sockets| {
        assert!(!sockets.get::<tcp::Socket>(refused).may_send());
        !sockets.get::<tcp::Socket>(refused).is_open()
    });

    let (listener, port) = listen();
    let aborted = guest.dial(port);
    guest.run_until(|sockets| sockets.get::<tcp::Socket>(aborted).may_send());
    guest.sockets.get_mut::<tcp::Socket>(aborted).abort();
    guest.run_until(|_| true);
    let error = listener.accept().unwrap().0.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

fn query(name: &str, kind: TYPE) -> Vec<u8> {
    let mut query = Packet::new_query(77);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    query.build_bytes_vec().unwrap()
}

/// A frame to the gateway, with no checksums.
fn ip_frame(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let length = (20 + payload.len() as u16).to_be_bytes();
    [
        &[0; 12][..],
        &[8, 0, 0x45, 0],
        &length,
        &[0, 0, 0, 0, 64, protocol, 0, 0],
        &GUEST.octets(),
        &GATEWAY.octets(),
        payload,
    ]
    .concat()
}

fn exchange_frame(mut stack: impl BorrowMut<Stack>, frame: &[u8]) -> Vec<u8> {
    let stack = stack.borrow_mut();
    stack.receive(frame);
    loop {
        stack.poll().unwrap();
        if let Some(frame) = stack.take_frame() {
            return frame.bytes;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn udp_frame(port: u16, payload: &[u8]) -> Vec<u8> {
    let header = [4000, port, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    ip_frame(17, &[header.as_flattened(), payload].concat())
}

/// Returns the IP protocol and payload of the answer.
fn send_udp(config: &Config, port: u16, payload: &[u8]) -> (u8, Vec<u8>) {
    let answer = exchange_frame(Stack::new(config, false).unwrap(), &udp_frame(port, payload));
    (answer[23], answer[34..].to_vec())
}

#[test]
fn udp_to_a_closed_port_is_unreachable() {
    let closed = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (protocol, icmp) = send_udp(&Config::default(), closed, b"anyone?");
    assert_eq!((protocol, icmp[0], icmp[1]), (1, 3, 3));
}

#[test]
fn addresses_come_from_the_hosts_resolver() {
    for (name, code, address) in [
        ("LocalHost", RCODE::NoError, Some(std::net::Ipv4Addr::LOCALHOST)),
        ("host.docker.internal", RCODE::NoError, Some(GATEWAY)),
        ("1234", RCODE::NameError, None),
    ] {
        let (_, datagram) = send_udp(&Config::default(), 53, &query(name, TYPE::A));
        let answer = Packet::parse(&datagram[8..]).unwrap();
        assert_eq!((answer.id(), answer.rcode()), (77, code));
        assert_eq!(
            answer.answers.first().map(|record| record.rdata.clone()),
            address.map(|ip| RData::A(ip.into()))
        );
    }
}

#[test]
fn the_name_server_is_not_the_host_and_saved_guests_still_have_the_gateway() {
    let query = query("host.docker.internal", TYPE::A);
    let (_listener, port) = listen();
    for egress in [EgressPolicy::Open, EgressPolicy::Restricted(Box::default())] {
        for server in [NAME_SERVER, GATEWAY] {
            let mut guest = Guest::new(&Config { egress: egress.clone(), ..Config::default() });
            let handle = guest.dial_at(server, 53);
            let reply = guest.exchange(&[handle], &[&[0, query.len() as u8], &query[..]].concat());
            assert!(reply[0].ends_with(&GATEWAY.octets()));

            let mut frame = udp_frame(53, &query);
            frame[30..34].copy_from_slice(&server.octets());
            let answer = exchange_frame(Stack::new(&Config::default(), false).unwrap(), &frame);
            assert!(answer[26..30] == server.octets() && answer.ends_with(&GATEWAY.octets()));
        }
    }
    let mut frame = ip_frame(17, [4000, port, 8, 0].map(u16::to_be_bytes).as_flattened());
    frame[30..34].copy_from_slice(&NAME_SERVER.octets());
    let refusal = exchange_frame(Stack::new(&Config::default(), false).unwrap(), &frame);
    assert_eq!((refusal[23], refusal[34], refusal[35]), (1, 3, 1), "host unreachable");
}

/// Answers every question with `data`, and passes on each query that it gets.
fn name_server(data: RData<'static>) -> (SocketAddr, Receiver<Vec<u8>>) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let (heard, queries) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let _ = heard.send(buffer[..length].to_vec());
            let mut reply = Packet::parse(&buffer[..length]).unwrap().into_reply();
            let name = reply.questions[0].qname.clone();
            reply.answers.push(ResourceRecord::new(name, CLASS::IN, 1, data.clone()));
            socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
        }
    });
    (address, queries)
}

/// Answers every question with a text of 750 bytes.
fn wordy_name_server() -> SocketAddr {
    let word = "x".repeat(250);
    let text = (0..3).fold(TXT::new(), |text, _| text.with_string(&word).unwrap());
    name_server(RData::TXT(text.into_owned())).0
}

#[test]
fn other_records_are_forwarded_and_a_large_one_comes_over_tcp() {
    let config = Config { name_servers: vec![wordy_name_server()], ..Config::default() };
    let query = query("a.test", TYPE::TXT);
    assert!(
        Packet::parse(&send_udp(&config, 53, &query).1[8..])
            .unwrap()
            .has_flags(PacketFlag::TRUNCATION)
    );

    let mut guest = Guest::new(&config);
    let handle = guest.dial(53);
    let reply =
        guest.exchange(&[handle], &[&[0, query.len() as u8], &query[..]].concat()).remove(0);
    assert!(reply.len() > 750 && Packet::parse(&reply[2..]).unwrap().answers.len() == 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]
    /// The addresses and the port stay as they are, so that nothing leaves the stack's own name
    /// server.
    #[test]
    fn nonsense_gets_well_formed_answers_or_none(
        packets in prop::collection::vec((
            prop::sample::select(&[1_u8, 6, 17, 99]),
            prop::collection::vec(prop_oneof![Just(0), Just(0x50), Just(2), any::<u8>()], 0..80),
            prop::option::of((15..23_usize, any::<u8>())),
        ), 1..30),
    ) {
        let mut stack = Stack::new(&Config { name_servers: vec![wordy_name_server_once()], ..Config::default() }, true).unwrap();
        for (protocol, rest, damage) in packets {
            let ports = if protocol == 1 { [8, 0, 0, 0] } else { [0, 9, 0, 53] };
            let mut frame = ip_frame(protocol, &[&ports[..], &rest].concat());
            if let Some((at, byte)) = damage {
                frame[at] = byte;
            }
            stack.receive(&frame);
            stack.poll().unwrap();
        }
        while let Some(frame) = stack.take_frame() {
            prop_assert!(smoltcp::wire::Ipv4Packet::new_checked(&frame.bytes[14..]).unwrap().verify_checksum());
        }
    }
}

fn wordy_name_server_once() -> SocketAddr {
    static ADDRESS: std::sync::OnceLock<SocketAddr> = std::sync::OnceLock::new();
    *ADDRESS.get_or_init(wordy_name_server)
}

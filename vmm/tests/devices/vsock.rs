use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use slipway_vmm::virtio::Vsock;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::driver::{Driver, EVENT_IDX};

const PORT: u32 = 1024;
const REQUEST: u32 = 1;
const RESPONSE: u32 = 2;
const RESET: u32 = 3;
const SHUTDOWN: u32 = 4;
const DATA: u32 = 5;
const CREDIT: u32 = 6;
const GUEST_BUFFER: u32 = 10_000;

#[derive(Debug)]
struct Packet {
    host_port: u32,
    operation: u32,
    flags: u32,
    buffer_bytes: u32,
    payload: Vec<u8>,
}

struct Guest {
    driver: Driver,
    directory: tempfile::TempDir,
    forwarded: u32,
}

fn device(directory: &Path) -> Vsock {
    Vsock::listen(&slipway_vmm::Vsock { socket: directory.join("s"), guest_port: PORT }).unwrap()
}

impl Guest {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut driver = Driver::start(device(directory.path()), EVENT_IDX);
        for _ in 0..16 {
            let space = driver.space(4096);
            driver.submit(0, &[space]);
        }
        Self { driver, directory, forwarded: 0 }
    }

    fn send(&mut self, host_port: u32, operation: u32, flags: u32, payload: &[u8]) {
        let words = [
            3,
            0,
            2,
            0,
            PORT,
            host_port,
            payload.len() as u32,
            1 | operation << 16,
            flags,
            GUEST_BUFFER,
            self.forwarded,
        ];
        let packet =
            self.driver.bytes(&[words.map(u32::to_le_bytes).as_flattened(), payload].concat());
        self.driver.submit(1, &[packet]);
        self.driver.wait(1);
    }

    /// The next packet that is not just about credit.
    fn receive(&mut self) -> Packet {
        loop {
            let (chain, length) = self.driver.wait(0);
            let bytes = self.driver.read(chain[0]);
            self.driver.submit(0, &chain);
            let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
            assert_eq!((word(0), word(2), word(6) + 44), (2, 3, length));
            if word(7) >> 16 != CREDIT {
                let payload = bytes[44..length as usize].to_vec();
                return Packet {
                    host_port: word(4),
                    operation: word(7) >> 16,
                    flags: word(8),
                    buffer_bytes: word(9),
                    payload,
                };
            }
        }
    }

    fn accept(&mut self) -> (UnixStream, Packet) {
        let client = UnixStream::connect(self.directory.path().join("s")).unwrap();
        let request = self.receive();
        assert_eq!(request.operation, REQUEST);
        self.send(request.host_port, RESPONSE, 0, b"");
        (client, request)
    }
}

fn read_all(mut client: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    client.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn the_host_keeps_within_its_credit_and_a_half_close_leaves_the_way_back() {
    let mut guest = Guest::start();
    let (mut client, Packet { host_port, .. }) = guest.accept();
    let sent: Vec<u8> = (0..100_000_u32).map(|index| (index % 251) as u8).collect();
    client.write_all(&sent).unwrap();
    client.shutdown(Shutdown::Write).unwrap();

    let mut received = Vec::new();
    let last = loop {
        let packet = guest.receive();
        if packet.operation != DATA {
            break packet;
        }
        received.extend(packet.payload);
        let unread = received.len() as u32 - guest.forwarded;
        assert!(unread <= GUEST_BUFFER);
        if unread == GUEST_BUFFER {
            guest.forwarded += unread;
            guest.send(host_port, CREDIT, 0, b"");
        }
    };
    assert_eq!((received == sent, last.operation, last.flags), (true, SHUTDOWN, 2));

    guest.send(host_port, DATA, 0, b"answer");
    guest.send(host_port, SHUTDOWN, 3, b"");
    assert_eq!(guest.receive().operation, RESET);
    assert_eq!(read_all(&client), b"answer");
}

#[test]
fn a_slow_reader_stalls_only_itself_and_loses_nothing_when_the_guest_closes() {
    let mut guest = Guest::start();
    let (slow, slow_request) = guest.accept();
    let (quick, quick_request) = guest.accept();
    for _ in 0..slow_request.buffer_bytes / 512 {
        guest.send(slow_request.host_port, DATA, 0, &[1; 512]);
    }
    guest.send(slow_request.host_port, RESET, 0, b"");
    guest.send(quick_request.host_port, DATA, 0, b"quick");
    guest.send(quick_request.host_port, SHUTDOWN, 2, b"");
    assert_eq!(read_all(&quick), b"quick");
    assert_eq!(read_all(&slow).len() as u32, slow_request.buffer_bytes);
}

#[test]
fn the_guest_can_neither_call_the_host_nor_flood_it() {
    let mut guest = Guest::start();
    guest.send(22, REQUEST, 0, b"");
    assert!(matches!(guest.receive(), Packet { host_port: 22, operation: RESET, .. }));

    let (_unread, request) = guest.accept();
    for _ in 0..200 {
        guest.send(request.host_port, DATA, 0, &[0; 1 << 16]);
    }
    assert_eq!(guest.receive().operation, RESET);
}

#[test]
fn a_port_that_nobody_listens_at_closes_the_client() {
    let mut guest = Guest::start();
    let client = UnixStream::connect(guest.directory.path().join("s")).unwrap();
    let request = guest.receive();
    guest.send(request.host_port, RESET, 0, b"");
    assert_eq!(read_all(&client), b"");
}

#[test]
fn small_packets_are_held_back_before_linux_would_reset_the_stream() {
    let mut guest = Guest::start();
    let (mut client, Packet { host_port, .. }) = guest.accept();
    for _ in 0..256 {
        client.write_all(b"x").unwrap();
        assert_eq!(guest.receive().payload, b"x");
    }
    client.write_all(b"held").unwrap();
    let _other = guest.accept();
    client.write_all(b" back").unwrap();
    guest.forwarded = 256;
    guest.send(host_port, CREDIT, 0, b"");
    assert_eq!(guest.receive().payload, b"held back");
}

#[test]
fn a_half_closed_stream_lies_still() {
    let mut guest = Guest::start();
    let (client, Packet { host_port, .. }) = guest.accept();
    guest.send(host_port, SHUTDOWN, 2, b"");
    assert_eq!(read_all(&client), b"");

    let epoll = Epoll::new().unwrap();
    let edges = EventSet::IN | EventSet::EDGE_TRIGGERED;
    epoll.ctl(ControlOperation::Add, client.as_raw_fd(), EpollEvent::new(edges, 0)).unwrap();
    let mut wakings = || {
        (0..3).for_each(|_| guest.send(host_port, CREDIT, 0, b""));
        epoll.wait(0, &mut [EpollEvent::default()]).unwrap()
    };
    assert_eq!([wakings(), wakings()], [1, 0]);
}

#[test]
fn a_restore_resets_the_old_streams_ahead_of_any_new_one() {
    let mut guest = Guest::start();
    let (old_client, old) = guest.accept();
    let directory = guest.directory.path().to_owned();
    let mut new_client = None;
    guest.driver.migrate(|| {
        let device = device(&directory);
        new_client = Some(UnixStream::connect(directory.join("s")).unwrap());
        Box::new(device)
    });
    assert_eq!(read_all(&old_client), b"");
    let reset = guest.receive();
    let request = guest.receive();
    assert_eq!((reset.operation, reset.host_port), (RESET, old.host_port));
    assert_eq!((request.operation, request.host_port), (REQUEST, old.host_port + 1));

    guest.send(request.host_port, RESPONSE, 0, b"");
    new_client.unwrap().write_all(b"again").unwrap();
    assert_eq!(guest.receive().payload, b"again");
}

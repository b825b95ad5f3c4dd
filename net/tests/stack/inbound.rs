//! The host's clients of a server in the guest.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::thread;

use slipway_net::{
    Config, DialRequest, EgressPolicy, GATEWAY, GUEST, HOST_LOOPBACK, Stack, hand_over,
    listen_for_dials,
};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

use crate::{Guest, listen, pattern, udp_frame};

const PORT: u16 = 80;

fn guest_with_a_server(socket: &Path) -> (Guest, SocketHandle) {
    let mut guest = Guest::new(&Config::default());
    guest.cable.0.accept_from(listen_for_dials(socket).unwrap()).unwrap();
    let buffer = || SocketBuffer::new(vec![0; 32 << 10]);
    let mut server = Socket::new(buffer(), buffer());
    server.listen(PORT).unwrap();
    let server = guest.sockets.add(server);
    (guest, server)
}

fn ask(socket: &Path, port: u16) -> UnixStream {
    let mut asker = UnixStream::connect(socket).unwrap();
    let request = DialRequest { source: (HOST_LOOPBACK, 0).into(), target: (GUEST, port).into() };
    asker.write_all(&request.to_bytes()).unwrap();
    asker
}

#[test]
fn a_client_is_joined_to_the_guest_and_the_asker_hears_of_the_end() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let (mut guest, server) = guest_with_a_server(&socket);
    let host = thread::spawn(move || {
        let (listener, port) = listen();
        let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let accepted = listener.accept().unwrap().0;
        accepted.set_nonblocking(true).unwrap();
        client.write_all(b"early").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        let mut asker = ask(&socket, PORT);
        asker.read_exact(&mut [0]).and_then(|()| hand_over(&asker, accepted)).unwrap();
        let mut received = Vec::new();
        client.read_to_end(&mut received).unwrap();
        assert_eq!(asker.read(&mut [0]).unwrap(), 0);
        received
    });
    guest.run_until(|sockets| sockets.get::<Socket>(server).may_send());
    let peer = guest.sockets.get::<Socket>(server).remote_endpoint().unwrap();
    assert_eq!((peer.addr, guest.cable.0.inbound_connections().len()), (HOST_LOOPBACK.into(), 1));
    assert_eq!(guest.exchange(&[server], &pattern(3_000_000)), [b"early"]);
    guest.run_until(|_| host.is_finished());
    assert!(host.join().unwrap() == pattern(3_000_000));
    assert!(guest.cable.0.inbound_connections().is_empty());
}

#[test]
fn a_refusal_is_passed_on_and_so_is_an_asker_that_gives_up() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let (mut guest, server) = guest_with_a_server(&socket);
    let mut refused = ask(&socket, PORT + 1);
    let answer = thread::spawn(move || refused.read(&mut [0]).unwrap());
    guest.run_until(|_| answer.is_finished());
    assert_eq!(answer.join().unwrap(), 0);

    let asker = ask(&socket, PORT);
    guest.run_until(|sockets| sockets.get::<Socket>(server).may_send());
    drop(asker);
    guest.run_until(|sockets| sockets.get::<Socket>(server).state() == State::Closed);
}

#[test]
fn a_burst_of_datagrams_keeps_its_sender_and_is_answered_where_egress_is_closed() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let config = Config { egress: EgressPolicy::Closed, ..Config::default() };
    let mut stack = Stack::new(&config, false).unwrap();
    stack.accept_from(listen_for_dials(&socket).unwrap()).unwrap();
    let (client, theirs) = UnixDatagram::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    // The ports are those of `udp_frame`.
    let request = DialRequest { source: (GATEWAY, 7).into(), target: (GUEST, 4000).into() };
    request.send_with(UnixStream::connect(&socket).unwrap(), theirs).unwrap();
    (0..100).for_each(|number| _ = client.send(&[number]).unwrap());
    for number in 0..100 {
        while stack.peek_frame().is_none() {
            stack.poll().unwrap();
        }
        let frame = stack.take_frame().unwrap().bytes;
        assert_eq!(
            (&frame[26..30], &frame[34..36], &frame[42..]),
            (&GATEWAY.octets()[..], &[0, 7][..], &[number][..])
        );
    }
    stack.receive(&udp_frame(7, b"answer"));
    assert_eq!(client.recv(&mut [0; 9]).unwrap(), 6);
}

#[test]
fn a_client_of_one_port_on_two_containers_gets_each_reply_from_the_right_one() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let mut stack = Stack::new(&Config::default(), false).unwrap();
    stack.accept_from(listen_for_dials(&socket).unwrap()).unwrap();
    let containers = [[172, 17, 0, 2], [172, 17, 0, 3]];
    let conversations = containers.map(|container| {
        let (conversation, theirs) = UnixDatagram::pair().unwrap();
        conversation.set_nonblocking(true).unwrap();
        theirs.set_nonblocking(true).unwrap();
        let request = DialRequest { source: (GATEWAY, 7).into(), target: (container, 4000).into() };
        request.send_with(UnixStream::connect(&socket).unwrap(), theirs).unwrap();
        conversation.send(b"query").unwrap();
        while stack.take_frame().is_none() {
            stack.poll().unwrap();
        }
        conversation
    });
    let mut reply_from = |address: [u8; 4], conversation: &UnixDatagram| {
        let mut frame = udp_frame(7, &address);
        frame[26..30].copy_from_slice(&address);
        stack.receive(&frame);
        let mut received = [0; 4];
        conversation.recv(&mut received).unwrap();
        assert_eq!(received, address);
    };
    reply_from(containers[0], &conversations[0]);
    reply_from(containers[1], &conversations[1]);
    // A server may reply from an address that the client did not use.
    reply_from(GUEST.octets(), &conversations[0]);
}

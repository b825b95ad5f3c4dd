//! A guest that has given up on a connection, as when the host has changed its network.

use std::io::{ErrorKind, Read};
use std::thread;

use slipway_net::{Config, GATEWAY};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

use crate::{Guest, listen, pattern};

const SOURCE_PORT: u16 = 5000;

/// Drops `earlier` without sending a reset, and dials again from the same port.
pub fn dial_again(guest: &mut Guest, earlier: Option<SocketHandle>, port: u16) -> SocketHandle {
    if let Some(handle) = earlier {
        guest.sockets.remove(handle);
    }
    let buffer = || SocketBuffer::new(vec![0; 32 << 10]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.connect(guest.interface.context(), (GATEWAY, port), SOURCE_PORT).unwrap();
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

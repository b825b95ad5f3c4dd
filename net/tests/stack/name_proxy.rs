//! A guest beside a mock of the names proxy. Only the test's own listeners are dialled.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixListener;
use std::thread;

use slipway_net::{
    Config, GATEWAY, GATEWAY_IPV6, GUEST, GUEST_IPV6, GuestConnection, HOST_LOOPBACK, NAME_PROXY,
};

use crate::{Guest, echo, listen};

/// Answers each client with the message that its stream began with.
fn report_connections(proxy: UnixListener) {
    thread::spawn(move || {
        for mut stream in proxy.incoming().flatten() {
            let mut received = Vec::new();
            stream.read_to_end(&mut received).unwrap();
            stream.write_all(&received[4..]).unwrap();
        }
    });
}

#[test]
fn the_names_proxy_learns_the_source_at_each_address_of_the_host() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("proxy");
    report_connections(UnixListener::bind(&socket).unwrap());
    let (_for_the_host, port) = listen();
    let mut guest = Guest::new(&Config {
        name_proxy_port: Some(port),
        name_proxy_sockets: [(port, socket)].into(),
        ..Config::default()
    });
    let ways: [(IpAddr, IpAddr); 4] = [
        (GUEST.into(), NAME_PROXY.into()),
        (GUEST.into(), GATEWAY.into()),
        (GUEST.into(), HOST_LOOPBACK.into()),
        (GUEST_IPV6.into(), GATEWAY_IPV6.into()),
    ];
    for (source_port, (from, to)) in (2000..).zip(ways) {
        let handle = guest.dial_at(to, port);
        let reply = guest.exchange(&[handle], b"").remove(0);
        let expected = GuestConnection {
            source: SocketAddr::new(from, source_port),
            destination: SocketAddr::new(to, port),
        };
        assert_eq!(serde_json::from_slice::<GuestConnection>(&reply).unwrap(), expected);
    }
}

#[test]
fn a_port_that_the_names_proxy_has_given_up_leads_to_its_new_holder() {
    let directory = tempfile::tempdir().unwrap();
    let (holder, port) = listen();
    echo(holder);
    let mut guest = Guest::new(&Config {
        name_proxy_sockets: [(port, directory.path().join("removed"))].into(),
        ..Config::default()
    });
    let handle = guest.dial(port);
    assert_eq!(guest.exchange(&[handle], b"hello"), [b"hello"]);
}

//! A guest with an allow-list, beside a mock of the egress proxy. Nothing here is dialled but that.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};

use simple_dns::rdata::RData;
use simple_dns::{Packet, RCODE, TYPE};
use slipway_net::{
    Config, Connection, EgressPolicy, Event, GATEWAY, Opening, ProxyMessage, Restrictions, Verdict,
};

use crate::{Guest, exchange_frame, ip_frame, name_server, pattern, query, udp_frame};

const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);

fn next_message(proxy: &UnixListener) -> (ProxyMessage, UnixStream) {
    let mut stream = proxy.accept().unwrap().0;
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let body = (&stream).take(u32::from_le_bytes(length).into());
    (serde_json::from_reader(body).unwrap(), stream)
}

#[test]
fn only_an_allowed_name_is_looked_up_and_its_address_leads_to_the_proxy() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("proxy");
    let proxy = UnixListener::bind(&socket).unwrap();
    let (name_server, queries) = name_server(RData::A(SERVER.into()));
    let allowed = Some(vec!["*.a.test:443".parse().unwrap()]);
    let mut guest = Guest::new(&Config {
        name_servers: vec![name_server],
        egress: EgressPolicy::Restricted(Restrictions { allowed, ..Default::default() }.into()),
        egress_proxy: Some(socket),
        ..Config::default()
    });
    let mut look_up = |query: &[u8]| {
        let answer = exchange_frame(&mut guest.cable.0, &udp_frame(53, query));
        Packet::parse(&answer[42..]).unwrap().rcode()
    };
    let assert_refusal = |destination: &str| {
        let event =
            Event { destination: destination.parse().unwrap(), verdict: Verdict::NotListed };
        assert_eq!(next_message(&proxy).0, ProxyMessage::Event(event));
    };

    let mut dotted = query("b.a-test", TYPE::A);
    dotted[16] = b'.';
    for query in [query("other.test", TYPE::A), query("other.test", TYPE::TXT), dotted] {
        assert_eq!(look_up(&query), RCODE::NameError);
    }
    assert_refusal("other.test");
    let plain = query("B.a.test", TYPE::A);
    assert_eq!(look_up(&[&plain[..], b"smuggled"].concat()), RCODE::NoError);
    assert_eq!(queries.try_iter().map(|query| query.len()).collect::<Vec<_>>(), [plain.len()]);

    let syn = [0, 9, 0, 22, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0];
    for (mut frame, refused) in [
        (ip_frame(6, &syn), Some("b.a.test:22")),
        (udp_frame(123, b""), Some("b.a.test:123")),
        (udp_frame(443, b""), None),
        (ip_frame(1, &[8, 0, 0, 0, 0, 1, 0, 1]), Some("b.a.test")),
    ] {
        frame[30..34].copy_from_slice(&SERVER.octets());
        assert_eq!(exchange_frame(&mut guest.cable.0, &frame)[34..36], [3, 13], "prohibited");
        refused.map(assert_refusal);
    }

    let echo = std::thread::spawn(move || {
        let (message, stream) = next_message(&proxy);
        std::io::copy(&mut &stream, &mut &stream).map(|_| message).unwrap()
    });
    let (handle, request) = (guest.dial_at(SERVER, 443), pattern(400_000));
    assert!(guest.exchange(&[handle], &request) == [request]);
    let names = Some(vec!["b.a.test".into()]);
    let connection = Connection { address: (SERVER, 443).into(), names, is_proxy: false };
    assert_eq!(echo.join().unwrap(), ProxyMessage::Connect(connection));
}

#[test]
fn no_byte_is_lost_when_the_proxy_hands_a_connection_over() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("proxy");
    let proxy = UnixListener::bind(&socket).unwrap();
    let (listener, port) = crate::listen();
    crate::echo(listener);
    let restrictions = Restrictions {
        openings: vec![Opening::Host],
        intercepted: vec![GATEWAY.to_string().parse().unwrap()],
        ..Default::default()
    };
    let mut guest = Guest::new(&Config {
        egress: EgressPolicy::Restricted(restrictions.into()),
        egress_proxy: Some(socket),
        ..Config::default()
    });
    // The guest has ended its stream before the handover, or it goes on long after.
    for (length, read_first) in [(100, u64::MAX), (3 << 20, 100)] {
        let (handle, request) = (guest.dial(port), pattern(length));
        let serve = || {
            let mut stream = next_message(&proxy).1;
            let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let mut passed = Vec::new();
            (&stream).take(read_first).read_to_end(&mut passed).unwrap();
            server.set_nonblocking(true).unwrap();
            stream.write_all(b"greeting").unwrap();
            slipway_net::hand_over(&stream, &server).unwrap();
            stream.read_to_end(&mut passed).unwrap();
            let mut rest = &passed[..];
            while !rest.is_empty() {
                rest = &rest[server.write(rest).unwrap_or(0)..];
            }
            passed.len()
        };
        std::thread::scope(|scope| {
            let proxy = scope.spawn(serve);
            let answer = guest.exchange(&[handle], &request);
            assert!(answer == [[b"greeting", &request[..]].concat()]);
            assert!(proxy.join().unwrap() < 2 << 20);
        });
    }
}

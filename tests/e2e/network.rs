use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use slipway_net::GATEWAY_IPV6;
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::docker::noise;

const BYTES: usize = 4 << 20;

/// Sends one client some noise, and returns whether it came back whole.
fn echo_check(address: &str) -> (u16, thread::JoinHandle<bool>) {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (port, thread::spawn(move || round_trip(&listener.accept().unwrap().0)))
}

pub fn round_trip(mut stream: &TcpStream) -> bool {
    let sent = noise(BYTES);
    let mut received = Vec::new();
    thread::scope(|scope| {
        let mut writer = stream;
        let sent = &sent;
        scope.spawn(move || writer.write_all(sent).and_then(|()| writer.shutdown(Shutdown::Write)));
        stream.read_to_end(&mut received).is_ok()
    }) && received == sent
}

pub fn tcp_and_udp_reach_the_host(rig: &Rig) {
    let home = rig.up();
    // Connect from a container, so that the guest must split our large segments for the bridge's
    // MTU.
    let (port, check) = echo_check("127.0.0.1");
    home.words(&format!("docker run --rm busybox busybox nc host.docker.internal {port} -e cat"))
        .text();
    assert!(check.join().unwrap());
    home.in_guest(&format!("exec 3<>/dev/tcp/host.docker.internal/{port}"))
        .fails(1, &["Connection refused"]);
    check_a_large_datagram(home, "127.0.0.1", "host.docker.internal");
}

fn check_a_large_datagram(home: &Sandbox, on_host: &str, in_guest: &str) {
    let server = UdpSocket::bind((on_host, 0)).unwrap();
    let port = server.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut buffer = [0; 9000];
        let (length, client) = server.recv_from(&mut buffer).unwrap();
        server.send_to(&buffer[..length], client)
    });
    // The datagram is larger than a frame, so it is fragmented in both directions.
    let script = format!(
        "exec 3<>/dev/udp/{in_guest}/{port}; dd if=/dev/zero bs=5000 count=1 >&3; dd \
         bs=9000 count=1 <&3 | wc -c"
    );
    assert_eq!(home.in_guest(&script).text(), "5000");
}

/// The gateway leads to `::1` as it would to any other address.
pub fn ipv6_leaves_the_guest_and_a_container(rig: &Rig) {
    let home = rig.up();
    let (port, check) = echo_check("::1");
    home.words("docker network create --ipv6 six").text();
    let echo = format!("busybox nc {GATEWAY_IPV6} {port} -e cat");
    home.words(&format!("docker run --rm --network six busybox {echo}")).text();
    home.words("docker network rm six").text();
    assert!(check.join().unwrap());
    home.in_guest(&format!("exec 3<>/dev/tcp/{GATEWAY_IPV6}/{port}"))
        .fails(1, &["Connection refused"]);
    home.in_guest("exec 3<>/dev/tcp/64:ff9b::7f00:1/80").fails(1, &["No route to host"]);
    check_a_large_datagram(home, "::1", &GATEWAY_IPV6.to_string());
}

/// The server's name is only in the host's hosts file.
pub fn names_and_ping_follow_the_host(rig: &Rig) {
    let home = rig.up();
    let server = std::env::var("SLIPWAY_TEST_SERVER").unwrap();
    for server in [server.as_str(), "six.test"] {
        let (port, check) = echo_check(server);
        home.in_guest(&format!("exec 3<>/dev/tcp/{server}/{port}; cat <&3 >&3")).text();
        assert!(check.join().unwrap());
        let pings = home.in_guest(&format!("ping -c 2 -W 60 -s 3000 {server}")).text();
        assert!(pings.contains(" 2 received"), "{pings}");
        let found = home.in_guest(&format!("RES_OPTIONS=use-vc getent hosts {server}")).text();
        assert!(found.ends_with(server), "{found}");
    }
    assert_eq!(home.in_guest("dig +short AAAA unrouted.test").text(), "");
}

/// A DNS server with an A record for `db.corp.test`, and TXT records so large that they need TCP.
fn serve_the_vpns_names() {
    let answer = |query: &[u8], is_stream: bool| {
        let end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap() + 5;
        let mut reply = query[..end].to_vec();
        let kind = query[end - 3];
        reply[2..12].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0]);
        let data = match kind {
            _ if !query[12..].starts_with(b"\x02db\x04corp\x04test\0") => {
                return [&reply[..3], &[0x83], &reply[4..]].concat();
            }
            1 => vec![192, 0, 2, 77],
            16 if is_stream => [&[200][..], &[b'x'; 200]].concat().repeat(20),
            16 => return [&reply[..2], &[0x83], &reply[3..]].concat(),
            _ => return reply,
        };
        reply[7] = 1;
        [
            &reply[..],
            &[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 1],
            &(data.len() as u16).to_be_bytes(),
            &data,
        ]
        .concat()
    };
    let udp = UdpSocket::bind("127.0.0.7:53").unwrap();
    let tcp = TcpListener::bind("127.0.0.7:53").unwrap();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut query) {
            udp.send_to(&answer(&query[..length], false), client).unwrap();
        }
    });
    thread::spawn(move || {
        for mut client in tcp.incoming().flatten() {
            let mut query = [0; 512];
            let length = client.read(&mut query).unwrap();
            let reply = answer(&query[2..length], true);
            client.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).unwrap();
        }
    });
}

/// This test edits the host's resolver files, so it runs only in the emulated host.
pub fn names_follow_a_vpn_as_it_comes_and_goes(rig: &Rig) {
    let home = rig.up();
    let hosts = fs::read_to_string("/etc/hosts").unwrap();
    let look_up = || home.in_guest("getent ahostsv4 db wiki | awk '/STREAM/ { print $1 }'").text();
    serve_the_vpns_names();
    fs::write("/etc/resolv.conf", "nameserver 127.0.0.7\nsearch corp.test\n").unwrap();
    fs::write("/etc/hosts", format!("{hosts}192.0.2.78 wiki\n")).unwrap();
    assert_eq!(look_up(), "192.0.2.77\n192.0.2.78");
    let text = r"exec 3<>/dev/tcp/192.168.211.1/53
        printf '\0\36id\1\0\0\1\0\0\0\0\0\0\2db\4corp\4test\0\0\20\0\1' >&3
        head -c 4064 <&3 | tr -cd x | wc -c";
    assert_eq!(home.in_guest(text).text(), "4000");

    fs::write("/etc/resolv.conf", "").unwrap();
    fs::write("/etc/hosts", hosts).unwrap();
    assert_eq!(look_up(), "");
}

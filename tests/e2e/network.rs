use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use slipway_tests::Run;

use crate::Rig;
use crate::docker::noise;

const BYTES: usize = 4 << 20;

/// Sends one client some noise, and returns whether it came back whole.
fn echo_check(address: &str) -> (u16, thread::JoinHandle<bool>) {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (port, thread::spawn(move || round_trip(&listener.accept().unwrap().0)))
}

fn round_trip(mut stream: &TcpStream) -> bool {
    let (sent, mut received) = (noise(BYTES), Vec::new());
    thread::scope(|scope| {
        let (mut writer, sent) = (stream, &sent);
        scope.spawn(move || writer.write_all(sent).and_then(|()| writer.shutdown(Shutdown::Write)));
        stream.read_to_end(&mut received).is_ok()
    }) && received == sent
}

pub fn tcp_and_udp_reach_the_host(rig: &Rig) {
    let home = rig.up();
    // From a container, so that the guest must cut our large segments to the bridge's size.
    let (port, check) = echo_check("127.0.0.1");
    home.words(&format!("docker run --rm busybox busybox nc host.docker.internal {port} -e cat"))
        .text();
    assert!(check.join().unwrap());
    home.in_guest(&format!("exec 3<>/dev/tcp/host.docker.internal/{port}"))
        .fails(1, &["Connection refused"]);

    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut buffer = [0; 9000];
        let (length, client) = server.recv_from(&mut buffer).unwrap();
        server.send_to(&buffer[..length], client)
    });
    // Larger than a frame, in both directions.
    let script = format!(
        "exec 3<>/dev/udp/host.docker.internal/{port}; dd if=/dev/zero bs=5000 count=1 >&3; dd \
         bs=9000 count=1 <&3 | wc -c"
    );
    assert_eq!(home.in_guest(&script).text(), "5000");
}

/// The server's name is only in the host's hosts file.
pub fn names_and_ping_follow_the_host(rig: &Rig) {
    let (home, server) = (rig.up(), std::env::var("SLIPWAY_TEST_SERVER").unwrap());
    let (port, check) = echo_check(&server);
    home.in_guest(&format!("exec 3<>/dev/tcp/{server}/{port}; cat <&3 >&3")).text();
    assert!(check.join().unwrap());
    assert!(
        home.in_guest(&format!("ping -c 2 -W 60 -s 3000 {server}")).text().contains(" 2 received")
    );
    assert!(
        home.in_guest(&format!("RES_OPTIONS=use-vc getent hosts {server}"))
            .text()
            .ends_with(&server)
    );
}

pub fn published_ports_come_and_go(rig: &Rig) {
    let home = rig.up();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let publish = format!("-p {free}:7 -p {free}:69/udp -p {}:8", taken.local_addr().unwrap());
    home.words(&format!("docker run -d --name ports {publish} busybox busybox nc -ll -p 7 -e cat"))
        .text();
    home.eventually("the port answers", || {
        TcpStream::connect(free).is_ok_and(|stream| round_trip(&stream))
    });
    assert!(
        home.words("slipway status").text().contains("another program on the host has this port")
    );

    // This BusyBox has no UDP server, so the guest's perl runs one in the container's network.
    let pid = home.words("docker inspect -f {{.State.Pid}} ports").text();
    let echo = "socket(S, 2, 2, 0); bind(S, pack(\"SnNx8\", 2, 69, 0)); send(S, $data, 0, $from) \
                while $from = recv(S, $data, 9000, 0)";
    home.in_guest(&format!(
        "systemd-run nsenter -n -t {pid} perl -e '{}'",
        echo.replace('$', "$$")
    ))
    .text();
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
    home.eventually("the datagram returns", || {
        client.send_to(b"ping", free).unwrap();
        client.recv(&mut [0; 16]).is_ok_and(|length| length == 4)
    });

    home.words("docker rm -f ports").text();
    home.eventually("the port closes", || TcpStream::connect(free).is_err());
}

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use slipway_tests::{Run, free_port, traffic};

use crate::Rig;
use crate::network::round_trip;

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

pub fn a_published_port_goes_by_the_network_device(rig: &Rig) {
    let home = rig.up();
    let [named, echo] = [(); 2].map(|()| free_port());
    home.in_shared_home("true").text();
    let run = format!(
        r#"docker run -d --name card -p {named}:6 -p 127.0.0.1:{echo}:7 -v /:/guest:ro -v "$PWD/probe:/probe" busybox \
            sh -c '/probe name-clients 0.0.0.0:6 & exec /probe serve 0.0.0.0:7'"#
    );
    home.shell(&run).text();
    let gateway =
        home.words("docker inspect -f {{.NetworkSettings.Networks.bridge.Gateway}} card").text();
    let is_seen_as_the_gateway = |host: &str| {
        TcpStream::connect((host, named))
            .and_then(io::read_to_string)
            .is_ok_and(|client| client == gateway)
    };
    let received = || -> usize {
        home.in_guest("cat /sys/class/net/eth0/statistics/rx_bytes").text().parse().unwrap()
    };
    home.eventually("it listens", || is_seen_as_the_gateway("127.0.0.1"));
    let before = received();
    traffic::crowd(loopback(echo), 100, || {}).unwrap();
    assert!(crate::IS_MAC || received() - before > 100 << 15);
    assert!(is_seen_as_the_gateway("127.0.0.1") && is_seen_as_the_gateway("::1"));

    for change in ["-I DOCKER-USER -i eth0 -j DROP", "-F DOCKER-USER", "-t raw -F"] {
        home.in_guest(&format!("iptables {change}")).text();
        assert!(is_seen_as_the_gateway("127.0.0.1"), "{change}");
    }
    home.words("docker rm -f card").text();
}

pub fn published_ports_come_and_go(rig: &Rig) {
    let home = rig.up();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let free = loopback(free_port());
    let taken = taken.local_addr().unwrap();
    let words = [&format!("cannot publish {taken}/tcp: another program on the host")[..]];
    for flag in ["--rm", "--name=kept"] {
        home.words(&format!("docker run {flag} -p {taken}:8 busybox echo")).fails(125, &words);
    }
    home.words("docker rm kept").text();

    let publish = format!("-p {free}:7 -p {free}:69/udp -p [::1]::7");
    home.words(&format!("docker run -d --name ports {publish} busybox busybox nc -ll -p 7 -e cat"))
        .text();
    TcpStream::connect(free).expect("the port is bound when the client returns");
    let picked = home.words("docker port ports 7/tcp").text();
    for address in picked.lines() {
        home.eventually("the port answers", || {
            TcpStream::connect(address).is_ok_and(|stream| round_trip(&stream))
        });
    }
    assert!(
        picked.contains("[::1]:")
            && home.words("slipway status").text().contains(&format!("{free}/udp"))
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
    home.eventually("an empty one does too", || {
        client.send_to(b"", free).unwrap();
        client.recv(&mut [0; 16]).is_ok_and(|length| length == 0)
    });

    home.words("docker rm -f ports").text();
    home.eventually("the port closes", || TcpStream::connect(free).is_err());
}

pub fn the_hosts_own_address_is_used_and_a_privileged_port_is_named(rig: &Rig) {
    let home = rig.up();
    home.words("docker run --rm -p 23:23 busybox echo")
        .fails(125, &["0.0.0.0:23", "ip_unprivileged_port_start=23"]);
    home.words("docker run -d --name own -p 192.0.2.10:8007:7 busybox busybox nc -ll -p 7 -e cat")
        .text();
    home.eventually("the port answers", || {
        TcpStream::connect("server.test:8007").is_ok_and(|stream| round_trip(&stream))
    });
    assert!(TcpStream::connect(loopback(8007)).is_err());
    home.words("docker rm -f own").text();
}

pub fn the_guests_listeners_come_and_go(rig: &Rig) {
    let home = rig.up();
    let port = free_port();
    let listed = || {
        let status = home.words("slipway status --json").json();
        let ports = status["ports"].as_array().unwrap().iter();
        ports
            .filter(|entry| entry["address"].as_str().unwrap().ends_with(&format!(":{port}")))
            .map(|entry| format!("{}/{} ", entry["address"], entry["protocol"]).replace('"', ""))
            .collect::<String>()
    };
    let udp = format!(
        "socket(S, 10, 2, 0); bind(S, pack(\"SnNx15CN\", 10, {port}, 0, 1, 0)); \
         send(S, $$data, 0, $$from) while $$from = recv(S, $$data, 99, 0)"
    );
    home.in_shared_home(&format!(
        "cp probe /tmp; systemd-run -u tcp /tmp/probe serve 127.0.0.1:{port}; systemd-run -u udp perl -e '{udp}'"
    ))
    .text();
    home.eventually("both appear", || {
        listed() == format!("127.0.0.1:{port}/tcp [::1]:{port}/udp ")
    });
    assert!(traffic::run("down", loopback(port)).unwrap() > 0.0);
    let client = UdpSocket::bind("[::1]:0").unwrap();
    client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    client.send_to(b"ping", ("::1", port)).unwrap();
    assert_eq!(client.recv(&mut [0; 16]).unwrap(), 4);

    home.in_guest("systemctl stop tcp udp").text();
    home.eventually("both go", || listed().is_empty());
}

pub fn a_thousand_connections_lose_no_byte(rig: &Rig) {
    let home = rig.up();
    let inward = loopback(free_port());
    let server = TcpListener::bind(loopback(0)).unwrap();
    let outward = server.local_addr().unwrap().port();
    std::thread::spawn(move || traffic::serve(&server));
    home.in_shared_home(&format!(
        "./probe traffic crowd 192.168.211.1:{outward}; cp probe /tmp; systemd-run -u crowd /tmp/probe serve {inward}"
    ))
    .text();
    home.eventually("the port appears", || TcpStream::connect(inward).is_ok());
    traffic::run("crowd", inward).unwrap();
    home.in_guest("systemctl stop crowd").text();
}

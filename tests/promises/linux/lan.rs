//! Clients from another address than the loopback, on a host whose whole network is this test's.

use std::net::{IpAddr, Ipv4Addr, TcpStream, UdpSocket};
use std::time::Duration;
use std::{fs, io, thread};

use nix::sched::{CloneFlags, unshare};
use slipway_tests::Run;
use slipway_tests::offline::add_address;

use super::egress::ELSEWHERE;
use super::world::World;

/// The address that the server at `port` takes a client at the host's address `ip` to have.
fn seen_by_tcp(ip: Ipv4Addr, port: u16) -> Option<IpAddr> {
    io::read_to_string(TcpStream::connect((ip, port)).ok()?).ok()?.parse().ok()
}

fn seen_by_udp(ip: Ipv4Addr, port: u16) -> Option<IpAddr> {
    let socket = UdpSocket::bind((ip, 0)).ok()?;
    let mut answer = [0; 64];
    socket
        .set_read_timeout(Some(Duration::from_secs(5)))
        .and_then(|()| socket.send_to(b"?", (ip, port)))
        .ok()?;
    let length = socket.recv(&mut answer).ok()?;
    str::from_utf8(&answer[..length]).ok()?.parse().ok()
}

/// Starts servers at 7001 and 7002 in the guest's network, and one that is published at 7003.
fn start(world: &World, flags: &str, ports: &str) {
    let home = &world.home;
    fs::write(home.path("own.yaml"), format!("ports: {ports}")).unwrap();
    home.words(&format!("slipway restart --backend qemu -f own.yaml {flags}")).text();
    home.words("docker import").arg(world.kit.busybox_image()).arg("busybox").text();
    home.in_shared_home("true").text();
    for (network, address) in [
        ("--network host", "0.0.0.0:7001"),
        ("--network host", "[::]:7002"),
        ("-p 7003:7 -p 7003:7/udp", "0.0.0.0:7"),
    ] {
        let mounts = "-v /:/guest:ro -v \"$PWD/probe:/probe\"";
        home.shell(&format!("docker run -d --rm --stop-signal KILL {network} {mounts} busybox /probe name-clients {address}")).text();
    }
    for port in 7001..=7003 {
        home.eventually("the host reaches the server", || {
            seen_by_tcp(Ipv4Addr::LOCALHOST, port).is_some()
        });
    }
}

pub fn a_client_from_elsewhere_is_never_taken_for_the_loopback(world: &World) {
    const ENGINES: [&str; 3] = ["docker", "podman", "podman-rootless"];
    // No download is possible in the namespace.
    ENGINES.iter().try_for_each(|engine| world.kit.add_images(&["--engine", engine])).unwrap();
    let test = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        add_address("lo", Ipv4Addr::LOCALHOST)
            .and_then(|()| add_address("lo:1", ELSEWHERE))
            .unwrap();
        let from_the_lan = || {
            [7001, 7002, 7003].map(|port| seen_by_tcp(ELSEWHERE, port).map(|ip| ip.is_loopback()))
        };
        start(world, "--engine docker", "published");
        assert_eq!(from_the_lan(), [None, None, Some(false)]);
        assert!(seen_by_tcp(Ipv4Addr::LOCALHOST, 7001).unwrap().is_loopback());
        start(world, "--engine docker", "loopback");
        assert_eq!(from_the_lan(), [None; 3]);
        for engine in ENGINES {
            start(world, &format!("--engine {engine}"), "open");
            assert_eq!(from_the_lan(), [Some(false); 3], "{engine}");
            let by_udp = [7001, 7002, 7003]
                .map(|port| seen_by_udp(ELSEWHERE, port).map(|ip| ip.is_loopback()));
            assert_eq!(by_udp, [Some(false); 3], "{engine}");
        }
    };
    // The namespace is that of one thread, and of the processes that it starts.
    thread::scope(|scope| drop(scope.spawn(test)));
}

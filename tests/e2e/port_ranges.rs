//! Ranges of ports, which Slipway forwards without the engine.

use std::net::{TcpListener, TcpStream, UdpSocket};

use slipway_tests::Run;

use crate::Rig;
use crate::network::round_trip;

const COUNT: u16 = 300;

/// The first of `COUNT` free ports, below Linux's ephemeral range.
fn free_range() -> u16 {
    let is_free = |port| {
        TcpListener::bind(("0.0.0.0", port)).is_ok() && UdpSocket::bind(("0.0.0.0", port)).is_ok()
    };
    (20_000..30_000)
        .step_by(COUNT.into())
        .find(|first| (*first..first + COUNT).all(is_free))
        .unwrap()
}

pub fn a_range_is_forwarded_and_shown_like_any_port(rig: &Rig) {
    let home = rig.up();
    let first = free_range();
    let last = first + COUNT - 1;
    let range = format!("127.0.0.1:{first}-{last}");
    let run =
        format!("docker run -d --stop-signal KILL -p {range}:1-{COUNT} -p {range}:1-{COUNT}/udp");
    home.words(&format!("{run} --name range busybox busybox nc -ll -p {COUNT} -e cat")).text();
    TcpStream::connect(("127.0.0.1", last)).expect("the ports are bound when the client returns");
    let answers =
        || TcpStream::connect(("127.0.0.1", last)).is_ok_and(|stream| round_trip(&stream));
    home.eventually("the last port answers", answers);
    home.in_guest(&format!("! pgrep -f '[h]ost-port {last}'")).text();

    assert_eq!(home.words("docker port range 2/udp").text(), format!("127.0.0.1:{}", first + 1));
    let listed = home.words("docker ps -f name=range --format {{.Ports}}").text();
    assert!(listed.contains(&format!("127.0.0.1:{last}->{COUNT}/tcp")), "{listed}");
    assert!(home.words("slipway status").text().contains(&format!("{range}/udp")));

    for other in [format!("{run} --rm"), format!("docker run --rm -p {first}:80")] {
        home.words(&format!("{other} busybox echo"))
            .fails(125, &["already allocated to the container range"]);
    }
    home.words("docker restart range").text();
    home.eventually("it answers again", answers);
    home.shell(
        "docker network create ranged; docker network connect ranged range
        docker network disconnect bridge range",
    )
    .text();
    assert!(answers(), "the ports lead to its new network when the client returns");
    home.shell("docker rm -f range; docker network rm ranged").text();
    home.eventually("the ports close", || TcpListener::bind(("127.0.0.1", last)).is_ok());
}

//! TCP beside passt. The guest's own program dials out, and the host dials a container's published port.

use std::net::{SocketAddr, TcpListener};

use anyhow::Result;
use slipway_tests::{Kit, Run, traffic};

use crate::peers::{PASSTS_GATEWAY, Peers};
use crate::report::{Row, Target};
use crate::turns::{compare, in_time};

#[derive(Clone, Copy, PartialEq)]
enum Dialer {
    Guest,
    Host,
}

pub fn beside_passt(kit: &Kit) -> Result<Vec<Row>> {
    let peers = Peers::start(kit)?;
    let homes = peers.homes();
    let server = TcpListener::bind("127.0.0.1:0")?;
    let port = server.local_addr()?.port();
    std::thread::spawn(move || traffic::serve(&server));
    let [passts, published] = peers.ports;
    // Ours comes first, and so gets the port on the host.
    for home in homes {
        home.in_shared_home("true").text();
        home.words("docker import").arg(kit.busybox_image()).arg("busybox").text();
        let run = format!(
            r#"docker run -d --name server -p {published}:7 -v /:/guest:ro -v "$PWD/probe:/probe" busybox"#
        );
        home.in_shared_home(&format!("docker start server || {run} /probe serve 0.0.0.0:7")).text();
    }
    let inward_to = |side: usize| SocketAddr::from(([127, 0, 0, 1], [published, passts][side]));
    homes[0].eventually("the port answers", || traffic::run("ping", inward_to(0)).is_ok());

    let row = |measure: &str, unit: &str, (dialer, kind): (Dialer, &str), least: f64| {
        compare((measure, unit), ["Slipway", "passt"], Target::AtLeast(least), |side, _| {
            let home = homes[side];
            if dialer == Dialer::Guest {
                let gateway = ["192.168.211.1", PASSTS_GATEWAY][side];
                let mut probe =
                    home.in_shared_home(&format!("./probe traffic {kind} {gateway}:{port}"));
                return in_time(home, || probe.text()).parse().expect("a number");
            }
            in_time(home, || traffic::run(kind, inward_to(side))).expect("traffic")
        })
    };
    Ok(vec![
        row("TCP, the guest dials and sends", "MiB/s", (Dialer::Guest, "up"), 1.2),
        row("TCP, the guest dials and receives", "MiB/s", (Dialer::Guest, "down"), 1.2),
        row("TCP, the host dials and sends", "MiB/s", (Dialer::Host, "up"), 1.2),
        row("TCP, the host dials and receives", "MiB/s", (Dialer::Host, "down"), 1.2),
        row("Round trips on a published port", "a second", (Dialer::Host, "ping"), 1.0),
        row("New connections to a published port", "a second", (Dialer::Host, "dial"), 1.0),
    ])
}

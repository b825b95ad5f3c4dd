//! TCP through a sandbox's egress proxy, beside TCP that is dialled directly.

use std::fs;
use std::net::TcpListener;

use anyhow::Result;
use serde_json::json;
use slipway_tests::{Kit, Run, Sandbox};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};

/// Takes the kind of traffic and the ports. The lookup lets the proxy learn the server's address.
const MEASURE: &str = r#"getent hosts server.test >/dev/null
    for port in "$@"; do ./probe traffic "$0" "192.168.211.1:$port"; done"#;

/// An allowed name must be public, and this server is on the loopback. So it is the server of a secret,
/// whose connections take the same way through the proxy.
pub fn proxied_beside_direct(kit: &Kit) -> Result<Vec<Row>> {
    let home = Sandbox::new(kit);
    let mut ports = Vec::new();
    for _ in 0..2 {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        ports.push(listener.local_addr()?.port().to_string());
        std::thread::spawn(move || slipway_probe::serve(&listener));
    }
    fs::create_dir(home.path("project"))?;
    fs::copy(kit.program("slipway-probe"), home.path("project/probe"))?;
    let settings = json!({
        "sandbox_allows": ports.iter().map(|port| format!("host:{port}")).collect::<Vec<_>>(),
        "dns_hosts": { "server.test": "host.docker.internal" },
        "secrets": { "TOKEN": { "hosts": format!("server.test:{}", ports[0]) } },
    });
    home.configure("project", settings);
    let sandbox = |words: &str| {
        let mut command = home.words(&format!("slipway sandbox {words}"));
        command.current_dir(home.path("project")).env("TOKEN", "unused");
        command
    };
    sandbox("create bench").text();
    let row = |(kind, measure): (&str, &str)| {
        let round = |_| -> Vec<f64> {
            let rates = sandbox("exec bench -- sh -ec").args([MEASURE, kind]).args(&ports).text();
            rates.lines().map(|line| line.parse().expect("a rate")).collect()
        };
        // A warm-up round, in which the emulator translates the code.
        round(0);
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let [proxied, direct] =
            [("proxied", 0), ("direct", 1)].map(|(name, at)| Sample::column(name, &rounds, at));
        Row::new(measure, "MiB/s", proxied, direct, Target::AtLeast(0.9))
    };
    Ok([("down", "TCP, the sandbox receives"), ("up", "TCP, the sandbox sends")].map(row).into())
}

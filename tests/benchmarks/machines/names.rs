//! A download by a container's name, beside one through its published port.

use anyhow::Result;
use slipway_tests::{Kit, Run, Sandbox, free_port};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};

const MIB: u32 = 512;

pub fn beside_a_published_port(kit: &Kit) -> Result<Vec<Row>> {
    let home = Sandbox::new(kit);
    home.words("slipway up").text();
    home.words("docker import").arg(kit.busybox_image()).arg("busybox").text();
    let published = free_port();
    let run =
        format!("docker run -d --name web --tmpfs /tmp -p 127.0.0.1:{published}:80 busybox sh -c");
    let fill = format!("busybox dd if=/dev/zero of=file bs=1M count={MIB} 2>/dev/null");
    home.words(&run).arg(format!("cd /tmp; {fill}; busybox httpd; echo up; exec sleep 1d")).text();
    home.eventually("the server listens", || home.words("docker logs web").text() == "up");
    let named = home.words("slipway status --json").json()["names"]["port"].take();
    let urls = [
        format!("http://web.slipway.localhost:{named}"),
        format!("https://web.slipway.localhost:{named}"),
        format!("http://127.0.0.1:{published}"),
    ];
    // The seconds until the first byte, and the rate from then on.
    let download = |url: &String| {
        let curl = "curl --silent --fail --insecure --output /dev/null --write-out";
        let times = "[%{time_starttransfer},%{time_total}]";
        let times = home.words(&format!("{curl} {times} {url}/file")).json();
        let [first, last]: [f64; 2] = serde_json::from_value(times).expect("two times");
        (first, f64::from(MIB) / (last - first))
    };
    let round = |_| -> (Vec<f64>, Vec<f64>) { urls.iter().map(download).unzip() };
    // A warm-up round, in which the emulator translates the code.
    round(0);
    let (waits, rates): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    let wait = |(name, index)| {
        let ours = Sample::column(name, &waits, index);
        Row { measure: "A new connection's first byte".into(), unit: "s".into(), ours, peer: None }
    };
    let row = |(index, protocol)| {
        let ours = Sample::column("by name", &rates, index);
        let port = Sample::column("published port", &rates, 2);
        Row::new(&format!("A download over {protocol}"), "MiB/s", ours, port, Target::AtLeast(0.8))
    };
    let rates = ["HTTP", "HTTPS"].into_iter().enumerate().map(row);
    Ok(rates.chain([("by name", 0), ("published port", 2)].map(wait)).collect())
}

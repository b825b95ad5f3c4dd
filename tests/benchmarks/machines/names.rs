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
    let rate = |url: &String| {
        let curl = "curl --silent --fail --insecure --output /dev/null --write-out %{time_total}";
        let seconds: f64 =
            home.words(&format!("{curl} {url}/file")).text().parse().expect("a time");
        f64::from(MIB) / seconds
    };
    // The first round also has the emulator translate the code.
    let rounds: Vec<[f64; 3]> = (0..=ROUNDS).map(|_| urls.each_ref().map(rate)).collect();
    let row = |(index, protocol)| {
        let ours = Sample::column("by name", &rounds[1..], index);
        let port = Sample::column("published port", &rounds[1..], 2);
        Row::new(&format!("A download over {protocol}"), "MiB/s", ours, port, Target::AtLeast(0.8))
    };
    Ok(["HTTP", "HTTPS"].into_iter().enumerate().map(row).collect())
}

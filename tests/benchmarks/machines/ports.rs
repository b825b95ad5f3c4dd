//! A container with a thousand published ports, beside one with none.

use std::time::Instant;

use anyhow::Result;
use slipway_tests::{Kit, Run, Sandbox};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};

pub fn range_beside_none(kit: &Kit) -> Result<Vec<Row>> {
    let home = Sandbox::new(kit);
    home.words("slipway up").text();
    home.words("docker import").arg(kit.busybox_image()).arg("busybox").text();
    let seconds = |line: &str| {
        let start = Instant::now();
        home.words(line).text();
        start.elapsed().as_secs_f64()
    };
    let life = |flags: &str| {
        [
            seconds(&format!("docker run -d --name web {flags}busybox sleep 1d")),
            seconds("docker rm -f web"),
        ]
    };
    // The first container also loads the engine's programs.
    life("");
    let round = |_| (life("-p 127.0.0.1:20000-20999:20000-20999 "), life(""));
    let (with_ports, plain): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    let row = |(index, measure)| {
        let ours = Sample::column("1,000 ports", &with_ports, index);
        Row::new(measure, "s", ours, Sample::column("no port", &plain, index), Target::AtMost(2.0))
    };
    Ok(["A container's start", "A container's removal"].into_iter().enumerate().map(row).collect())
}

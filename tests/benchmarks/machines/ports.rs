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
    // Ranges this short are left to Docker, which shows what the same ports would cost there.
    let short_range = |first: u16| format!("-p 127.0.0.1:{first}-{0}:{first}-{0} ", first + 9);
    let short_ranges: String = (0..10).map(|index| short_range(22000 + index * 20)).collect();
    let [mut long, mut short, mut plain] = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        long.push(life("-p 127.0.0.1:20000-20999:20000-20999 "));
        short.push(life(&short_ranges));
        plain.push(life(""));
    }
    let mut rows = Vec::new();
    for (index, step) in ["start", "removal"].into_iter().enumerate() {
        for (ports, times, target) in [
            ("1,000 ports", &long, Target::AtMost(2.0)),
            ("100 ports that Docker binds", &short, Target::None),
        ] {
            let ours = Sample::column(ports, times, index);
            let baseline = Sample::column("no port", &plain, index);
            let measure = format!("A container's {step}, with {ports}");
            rows.push(Row::new(&measure, "s", ours, baseline, target));
        }
    }
    Ok(rows)
}

//! Whole machines: their start, their restore, and what they take when idle.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_tests::{Kit, Run, Sandbox};

use crate::report::{Row, Sample, Target};
use crate::stock::Stock;
use crate::{ROUNDS, usage};

const MEMORY: &str = "2G";
/// After docker has answered, for the rest of the boot.
pub const SETTLING: Duration = Duration::from_secs(10);
/// The guest reports free memory in steps, two seconds apart.
const RETURNING: Duration = Duration::from_secs(60);

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(2)
}

fn started(kit: &Kit, memory: &str) -> Sandbox {
    let home = Sandbox::new(kit);
    home.words(&format!("slipway up --backend kvm --cpus {} --memory {memory}", cpus())).text();
    home
}

/// Seconds until docker answers at the host's socket.
fn time(home: &Sandbox, command: &str) -> f64 {
    let start = Instant::now();
    home.words(command).text();
    assert!(home.ping_docker());
    start.elapsed().as_secs_f64()
}

fn restore(home: &Sandbox) -> f64 {
    let seconds = time(home, "slipway snapshot restore");
    home.words("slipway down --force").text();
    seconds
}

fn saved(home: Sandbox) -> Sandbox {
    sleep(SETTLING);
    home.shell("slipway snapshot save; slipway down --force").text();
    home
}

pub fn cold_and_restored(kit: &Kit) -> Result<Vec<Row>> {
    // The first start of each makes its files, and is not counted.
    let home = started(kit, MEMORY);
    home.words("slipway down").text();
    let with_snapshot = saved(started(kit, MEMORY));
    Stock::start(kit, cpus(), MEMORY)?.power_off()?;

    let mut rounds: Vec<[f64; 5]> = Vec::new();
    for round in 1..=ROUNDS {
        let cold = time(&home, "slipway up");
        sleep(SETTLING);
        let bytes = home.words("slipway status --json").json()["memory_used_bytes"].as_f64();
        home.words("slipway down").text();
        let (restored, start) = (restore(&with_snapshot), Instant::now());
        let stock = Stock::start(kit, cpus(), MEMORY)?;
        let stocks = start.elapsed().as_secs_f64();
        sleep(SETTLING);
        let mib = bytes.unwrap_or(f64::NAN) / f64::from(1 << 20);
        rounds.push([cold, stocks, mib, stock.power_off()?, restored]);
        eprintln!("Round {round}: cold {cold:.1} s, stock {stocks:.1} s, restore {restored:.2} s");
    }
    let of = |name: &str, index: usize| Sample::new(name, rounds.iter().map(|round| round[index]));
    let stock = "stock guest on QEMU";
    Ok(vec![
        Row::new(
            "Cold start until docker answers",
            "s",
            of("Slipway", 0),
            of(stock, 1),
            Target::AtMost(0.33),
        ),
        Row::new(
            "Idle guest's memory in use",
            "MiB",
            of("Slipway", 2),
            of(stock, 3),
            Target::AtMost(0.6),
        ),
        Row::new(
            "Restore until docker answers",
            "s",
            of("restore", 4),
            of("cold up", 0),
            Target::AtMost(0.1),
        ),
    ])
}

pub fn restored_sizes(kit: &Kit) -> Result<Vec<Row>> {
    let homes = ["8G", "800M"].map(|memory| saved(started(kit, memory)));
    let rounds: Vec<[f64; 2]> = (0..ROUNDS).map(|_| homes.each_ref().map(restore)).collect();
    let of = |name: &str, index: usize| Sample::new(name, rounds.iter().map(|round| round[index]));
    Ok(vec![Row::new(
        "Restore, by memory",
        "s",
        of("8 GiB", 0),
        of("800 MiB", 1),
        Target::AtMost(1.5),
    )])
}

pub fn idle(kit: &Kit) -> Result<Vec<Row>> {
    let home = started(kit, "4G");
    home.words("docker import").arg(kit.busybox_image()).arg("busybox").text();
    let fill = |mib: u32| {
        let run = "docker run --rm --network none --tmpfs /tmp:size=3g busybox busybox dd";
        home.words(&format!("{run} if=/dev/zero of=/tmp/ballast bs=1M count={mib}")).text();
    };
    // So that the programs which start a container are in the guest's cache both times.
    fill(1);
    sleep(SETTLING);
    let cpu = Sample::new("Slipway", (0..ROUNDS).map(|_| usage::cpu_percent(&home, SETTLING)));
    let before = Sample::new("idle before", [usage::memory_mib(&home)]);
    fill(2048);
    sleep(RETURNING);
    let after = Sample::new("a minute after", [usage::memory_mib(&home)]);
    Ok(vec![
        Row { measure: "Idle CPU use".into(), unit: "% of a CPU".into(), ours: cpu, peer: None },
        Row::new(
            "Host memory, when a container has freed 2 GiB",
            "MiB",
            after,
            before,
            Target::AtMost(1.2),
        ),
    ])
}

//! Whole machines: their start, their restore, and what they take when idle.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_tests::stock::{Flavor, Stock};
use slipway_tests::{Kit, Run, Sandbox, has_hardware_kvm};

use crate::report::{Row, Sample, Target};
use crate::turns::{compare, in_time};
use crate::{ROUNDS, usage};

/// Names the directory of a kernel for Slipway to boot in place of Debian's.
const KERNEL_VARIABLE: &str = "SLIPWAY_TEST_KERNEL";
const MEMORY: &str = "2G";
/// How long to wait for the boot to finish after Docker has answered.
pub const SETTLING: Duration = Duration::from_secs(10);
/// The guest reports free memory in steps, two seconds apart.
const RETURNING: Duration = Duration::from_secs(60);

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(2)
}

fn started(kit: &Kit, memory: &str) -> Sandbox {
    let home = Sandbox::new(kit);
    let backend = if has_hardware_kvm() { "kvm" } else { "qemu" };
    if let Ok(kernel) = std::env::var(KERNEL_VARIABLE) {
        let settings = serde_json::json!({ "kernel": kernel }).to_string();
        home.configure("", settings);
    }
    let flags = format!("--backend {backend} --cpus {} --memory {memory}", cpus());
    home.words(&format!("slipway up {flags}")).text();
    home
}

/// Seconds until docker answers at the host's socket.
fn time(home: &Sandbox, command: &str) -> f64 {
    in_time(home, || {
        let start = Instant::now();
        home.words(command).text();
        assert!(home.ping_docker());
        start.elapsed().as_secs_f64()
    })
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

/// The first start makes a machine's files, and is not counted.
fn stopped(home: Sandbox) -> Sandbox {
    home.words("slipway down").text();
    home
}

pub fn beside_stock(kit: &Kit) -> Result<Vec<Row>> {
    Stock::prepare(&kit.directory, Flavor::Peer)?;
    let home = stopped(started(kit, MEMORY));
    Stock::start(kit, cpus(), MEMORY)?.power_off()?;

    let mut rounds: Vec<[f64; 6]> = Vec::new();
    for round in 1..=ROUNDS {
        let ours = time(&home, "slipway up");
        sleep(SETTLING);
        let bytes = home.words("slipway status --json").json()["memory_used_bytes"].as_f64();
        let cpu = usage::cpu_percent(&home, SETTLING);
        home.words("slipway down").text();
        let start = Instant::now();
        let stock = Stock::start(kit, cpus(), MEMORY)?;
        let stocks = start.elapsed().as_secs_f64();
        sleep(SETTLING);
        let mib = bytes.unwrap_or(f64::NAN) / f64::from(1 << 20);
        let stocks_cpu = usage::cpu_percent_of(&[stock.process()], SETTLING);
        let memory = stock.power_off()?;
        let stocks_mib =
            usage::mib_after("MemTotal:", &memory) - usage::mib_after("MemAvailable:", &memory);
        rounds.push([ours, stocks, mib, stocks_mib, cpu, stocks_cpu]);
        eprintln!("Round {round}: Slipway {ours:.1} s, the stock guest {stocks:.1} s");
    }
    let name = if std::env::var(KERNEL_VARIABLE).is_ok() { "own kernel" } else { "Slipway" };
    let row = |measure: &str, unit: &str, index: usize, limit: f64| {
        let ours = Sample::column(name, &rounds, index);
        let stock = Sample::column("stock guest", &rounds, index + 1);
        Row::new(measure, unit, ours, stock, Target::AtMost(limit))
    };
    Ok(vec![
        row("Cold start until docker answers", "s", 0, 0.25),
        row("Idle guest's memory in use", "MiB", 2, 0.6),
        row("Idle host CPU, with Docker up", "% of a CPU", 4, 0.3),
    ])
}

pub fn restored(kit: &Kit) -> Result<Vec<Row>> {
    let home = stopped(started(kit, "800M"));
    let [small, large] = ["800M", "8G"].map(|memory| saved(started(kit, memory)));
    let mut rounds: Vec<[f64; 3]> = Vec::new();
    for round in 1..=ROUNDS {
        let cold = time(&home, "slipway up");
        home.words("slipway down").text();
        let [small, large] = [&small, &large].map(restore);
        rounds.push([cold, small, large]);
        eprintln!("Round {round}: cold {cold:.1} s, restores {small:.2} s and {large:.2} s");
    }
    let of = |name: &str, index: usize| Sample::column(name, &rounds, index);
    Ok(vec![
        Row::new(
            "Restore until docker answers",
            "s",
            of("restore", 1),
            of("cold up", 0),
            Target::AtMost(0.1),
        ),
        Row::new("Restore, by memory", "s", of("8 GiB", 2), of("800 MiB", 1), Target::AtMost(1.5)),
    ])
}

pub fn saved_by_size(kit: &Kit) -> Result<Vec<Row>> {
    let homes = [10, 1].map(|gib| {
        let home = started(kit, "800M");
        home.in_guest(&format!(
            "dd if=/dev/zero of=/srv/ballast bs=4M count={} oflag=direct conv=fsync",
            gib << 8
        ))
        .text();
        home
    });
    let names = ["10 GiB on the disk", "1 GiB"];
    Ok(vec![compare(("A snapshot's save", "s"), names, Target::AtMost(1.5), |side, round| {
        time(&homes[side], &format!("slipway snapshot save round-{round}"))
    })])
}

pub fn woken(kit: &Kit) -> Result<Vec<Row>> {
    let restoring = saved(started(kit, "800M"));
    let sleeping = stopped(started(kit, "800M"));
    sleeping.configure("", "idle_sleep: 10s");
    sleeping.words("slipway up").text();
    let mut rounds: Vec<[f64; 2]> = Vec::new();
    for round in 1..=ROUNDS {
        sleeping.eventually("it has been saved", || {
            sleep(SETTLING);
            sleeping.words("slipway logs --supervisor").text().matches("is asleep").count() == round
        });
        let restored = restore(&restoring);
        let start = Instant::now();
        assert!(sleeping.ping_docker());
        let woken = start.elapsed().as_secs_f64();
        rounds.push([woken, restored]);
        eprintln!("Round {round}: waking {woken:.2} s, a restore {restored:.2} s");
    }
    let [ours, restores] =
        [("waking", 0), ("restore", 1)].map(|(name, index)| Sample::column(name, &rounds, index));
    Ok(vec![Row::new("Waking until docker answers", "s", ours, restores, Target::AtMost(1.5))])
}

pub fn idle(kit: &Kit) -> Result<Vec<Row>> {
    let home = started(kit, "4G");
    home.words("docker import").arg(kit.busybox_image()).arg("busybox").text();
    let fill = |mib: u32| {
        let run = "docker run --rm --network none --tmpfs /tmp:size=3g busybox busybox dd";
        home.words(&format!("{run} if=/dev/zero of=/tmp/ballast bs=1M count={mib}")).text();
    };
    // Warm the guest's page cache, so that both measurements include the container runtime.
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

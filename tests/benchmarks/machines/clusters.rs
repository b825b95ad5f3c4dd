//! A cluster's life, beside kind in the stock guest.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use slipway_tests::stock::{Flavor, Stock};
use slipway_tests::{Kit, Run, Sandbox};

use crate::ROUNDS;
use crate::machines::cpus;
use crate::report::{Row, Sample, Target};
use crate::turns::IN_TIME;

const MEMORY: &str = "4G";
/// A round takes a quarter of an hour under emulation, so this can ask for fewer.
const ROUNDS_VARIABLE: &str = "SLIPWAY_TEST_ROUNDS";

/// In seconds.
#[derive(Debug)]
struct Ours {
    first_machine: f64,
    later_machine: f64,
    create: f64,
    reset: f64,
    restart: f64,
}

#[derive(Debug)]
struct Stocks {
    machine: f64,
    create: f64,
    delete: f64,
}

fn measure_ours(home: &Sandbox) -> Ours {
    let time = |command: &str| {
        let start = Instant::now();
        home.words(&format!("{IN_TIME} slipway {command}")).text();
        start.elapsed().as_secs_f64()
    };
    let up = format!("up --cpus {} --memory {MEMORY} --node-image assembled", cpus());
    let first_machine = time(&up);
    time("delete --force");
    let later_machine = time(&up);
    time("cluster delete slipway");
    let create = time("cluster create --node-image assembled");
    let reset = time("cluster reset --force");
    time("down");
    let restart = time("up");
    time("prune prepared-sandboxes --force");
    time("delete --force");
    Ours { first_machine, later_machine, create, reset, restart }
}

fn measure_stocks(kit: &Kit, home: &Sandbox, archive: &str) -> Result<Stocks> {
    Stock::prepare(&kit.directory, Flavor::Peer)?;
    let start = Instant::now();
    let stock = Stock::start(kit, cpus(), MEMORY)?;
    let mut load = home.words(&format!("{IN_TIME} docker load -q -i"));
    let loaded = load.arg(archive).env("DOCKER_HOST", stock.docker_host()).text();
    let image = loaded.rsplit(' ').next().unwrap_or_default();
    let has_image = start.elapsed().as_secs_f64();
    let said = stock.run(&format!("kind create cluster --wait 15m --image {image}"))?;
    ensure!(said.contains("Ready after"), "the stock guest's kind has failed:\n{said}");
    let machine = start.elapsed().as_secs_f64();
    stock.run("kind delete cluster")?;
    let delete = start.elapsed().as_secs_f64() - machine;
    Ok(Stocks { machine, create: machine - has_image, delete })
}

pub fn beside_stock(kit: &Kit) -> Result<Vec<Row>> {
    let home = &Sandbox::new(kit);
    let built = home.words("slipway image build --node-image assembled").text();
    let archive = built.lines().last().context("no node image was built")?;
    let count = std::env::var(ROUNDS_VARIABLE).map_or(Ok(ROUNDS), |text| text.parse());
    let mut rounds: Vec<(Ours, Stocks)> = Vec::new();
    for number in 1..=count.with_context(|| format!("{ROUNDS_VARIABLE} is not a number"))? {
        let round = (measure_ours(home), measure_stocks(kit, home, archive)?);
        eprintln!("Round {number}: {round:.0?}");
        rounds.push(round);
    }
    let row = |what: &str, peer: &str, target: Target, pick: fn(&Ours, &Stocks) -> [f64; 2]| {
        let times: Vec<[f64; 2]> = rounds.iter().map(|(ours, stocks)| pick(ours, stocks)).collect();
        Row::new(
            what,
            "s",
            Sample::column("Slipway", &times, 0),
            Sample::column(peer, &times, 1),
            target,
        )
    };
    Ok(vec![
        row(
            "The very first machine with a cluster",
            "stock guest",
            Target::AtMost(0.85),
            |ours, stocks| [ours.first_machine, stocks.machine],
        ),
        row(
            "A later machine with a cluster",
            "stock guest",
            Target::AtMost(0.45),
            |ours, stocks| [ours.later_machine, stocks.machine],
        ),
        row("cluster create, one node", "kind create", Target::AtMost(0.6), |ours, stocks| {
            [ours.create, stocks.create]
        }),
        row("cluster reset", "kind delete and create", Target::AtMost(0.2), |ours, stocks| {
            [ours.reset, stocks.delete + stocks.create]
        }),
        row(
            "up after down, until all pods are ready",
            "a later machine",
            Target::AtMost(0.25),
            |ours, _| [ours.restart, ours.later_machine],
        ),
    ])
}

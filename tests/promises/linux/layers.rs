//! Snapshots share layers with the machine, which are merged while it runs and while it is killed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use slipway_tests::Run;

use super::ledger::Ledger;
use super::world::World;

pub fn each_snapshot_keeps_its_own_contents(world: &World, steps: usize) {
    let seed = slipway_tests::seed().unwrap_or(1);
    println!("With the seed {seed}.");
    let mut random = fastrand::Rng::with_seed(seed);
    let slipway = |line: &str| world.command(&format!("slipway {line}")).text();
    let mut ledger = Ledger::new(world.home.socket("agent.sock"));
    let mut saved: BTreeMap<char, (BTreeSet<u64>, u64)> = BTreeMap::new();
    let mut disk_gib = 100;
    slipway("up");
    for _ in 0..steps {
        let name = random.char('a'..='c');
        ledger.keep_writing();
        match (random.u8(..8), saved.get(&name)) {
            (0, _) => {
                disk_gib += 1;
                slipway(&format!("restart --disk {disk_gib}GiB"));
            }
            (1 | 2, Some((expected, first_later))) => {
                slipway(&format!("snapshot restore {name}"));
                assert_eq!(ledger.stored().range(first_later..).next(), None);
                ledger.synced = expected.clone();
            }
            (kind @ 3..=5, Some(_)) => {
                if kind == 5 {
                    slipway("down");
                }
                slipway(&format!("snapshot delete {name}"));
                saved.remove(&name);
            }
            _ => {
                ledger.stop();
                saved.insert(name, (ledger.synced.clone(), ledger.next));
                slipway(&format!("snapshot save {name}"));
            }
        }
        if random.bool() {
            std::thread::sleep(Duration::from_secs_f64(random.f64().powi(3) / 4.0));
            world.processes("").into_iter().for_each(|process| _ = kill(process, Signal::SIGKILL));
            world.home.eventually("all have ended", || world.processes("").is_empty());
        }
        slipway("up");
        ledger.check();
    }

    slipway("snapshot save last");
    ledger.keep_writing();
    for name in saved.keys().map(char::to_string).chain(["last".into()]) {
        slipway(&format!("snapshot delete {name}"));
    }
    world
        .home
        .eventually("the disk is one file again", || !world.home.machine_file("layers").exists());
    ledger.keep_writing();
    slipway("restart");
    ledger.check();
}

pub fn a_file_of_the_users_in_the_raw_disks_place_is_kept(world: &World) {
    let slipway = |line: &str| world.command(&format!("slipway {line}")).text();
    let file = world.home.machine_file("data.img");
    let mut ledger = Ledger::new(world.home.socket("agent.sock"));
    slipway("up");
    ledger.keep_writing();
    ledger.stop();
    slipway("snapshot save first");
    std::fs::write(&file, "the user's own").unwrap();
    for line in
        ["restart", "snapshot save next", "snapshot restore first", "down", "snapshot delete next"]
    {
        slipway(line);
    }
    slipway("snapshot delete first");
    let disk = world.command("slipway status --json").json();
    assert!(disk["deleted_snapshot_bytes"].as_u64() > Some(0), "{disk}");
    slipway("up");
    assert_eq!(std::fs::read(&file).unwrap(), b"the user's own");
}

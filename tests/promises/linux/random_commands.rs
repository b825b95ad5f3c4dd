//! Commands from several processes at once, some of them interrupted.

use std::io::{self, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slipway_tests::Run;

use super::fault::ends_within;
use super::world::World;

const COMMANDS: usize = 200;
const PROCESSES: u64 = 4;
const LINES: [&str; 13] = [
    "up",
    "up",
    "up",
    "down",
    "down --force",
    "down --suspend",
    "snapshot save",
    "snapshot save",
    "snapshot restore",
    "snapshot delete latest",
    "delete --force",
    "status",
    "list",
];

/// Returns whether it succeeded. `usual` is how long an `up` takes.
fn run_one(world: &World, random: &mut fastrand::Rng, usual: Duration) -> bool {
    let line = random.choice(LINES).unwrap();
    let mut output = tempfile::tempfile().unwrap();
    let mut command = world.command(&format!("slipway {line}"));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(output.try_clone().unwrap());
    let mut command = command.spawn().unwrap();
    if random.u8(..3) == 0 && !ends_within(&mut command, usual.mul_f64(random.f64())) {
        kill(Pid::from_raw(command.id() as i32), Signal::SIGINT).unwrap();
    }
    let has_ended = ends_within(&mut command, Duration::from_secs(120) + 30 * usual);
    let _ = command.kill();
    let status = command.wait().unwrap();
    let said = output.rewind().and_then(|()| io::read_to_string(output)).unwrap();
    let error = said
        .split_once("error: ")
        .map(|(_, error)| error.split("\nThe last console").next().unwrap());
    let is_clear = |error: &str| {
        !error.contains("os error") && (error.contains("`slipway ") || error.contains("again"))
    };
    let is_well = status.success()
        || status.signal() == Some(Signal::SIGINT as i32)
        || error.is_some_and(is_clear);
    assert!(has_ended && is_well, "`slipway {line}` ended with {status}:\n{said}");
    status.success()
}

pub fn each_ends_well_and_nothing_is_left(world: &World) {
    let seed = slipway_tests::seed().unwrap_or(1);
    let start = Instant::now();
    world.command("slipway up").text();
    let usual = start.elapsed();
    let successes = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for process in 0..PROCESSES {
            let successes = &successes;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed * PROCESSES + process);
                let runs =
                    (0..COMMANDS / PROCESSES as usize).map(|_| run_one(world, &mut random, usual));
                successes.fetch_add(
                    runs.filter(|has_succeeded| *has_succeeded).count(),
                    Ordering::Relaxed,
                );
            });
        }
    });
    println!("With the seed {seed}, {successes:?} of {COMMANDS} commands succeeded.");
    assert!(successes.into_inner() > COMMANDS / 4);
    world.command("sh -ec").arg("slipway up; slipway down").text();
    world.check_nothing_is_left();
    assert_eq!(world.command("find . -type s").text(), "");
}

//! The life of sandboxes with names, also when their processes are killed.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use slipway_tests::Run;

use super::world::World;

fn slipway(world: &World, words: &str) -> Command {
    let mut command = world.command(&format!("slipway {words}"));
    command.current_dir(world.home.path("project"));
    command
}

fn listed(world: &World) -> Vec<String> {
    let all = slipway(world, "sandbox list --json").json();
    let mut names: Vec<String> = all
        .as_array()
        .unwrap()
        .iter()
        .map(|sandbox| sandbox["name"].as_str().unwrap().into())
        .collect();
    names.sort();
    names
}

/// Reads the state from disk, since any command would clean up the leftovers under test.
fn stored_state(world: &World, name: &str) -> Value {
    let directory = world.home.machine_file("").with_file_name(".sandboxes").join(name);
    let text = fs::read(directory.join("sandbox.json")).unwrap_or_default();
    serde_json::from_slice::<Value>(&text).unwrap_or_default()["state"].clone()
}

/// Whether these are the only sandboxes with a process, a directory or a lock.
fn are_all_that_is_left(world: &World, names: &[String]) -> bool {
    let places = [".sandboxes", ".sandboxes/.locks", ".run", ".run/.locks"];
    let entries = places
        .into_iter()
        .flat_map(|place| fs::read_dir(world.home.machine_file("").with_file_name(place)));
    let mut entries =
        entries.flatten().flatten().map(|entry| entry.file_name().into_string().unwrap());
    let running = names.iter().filter(|name| stored_state(world, name) == "running");
    // Each has a supervisor, its devices and QEMU.
    world.processes("").len() == 3 * running.count()
        && entries.all(|entry| {
            entry == ".locks"
                || entry.ends_with(".failure")
                || names.iter().any(|name| entry.split('.').next() == Some(name))
        })
}

pub fn sandboxes_are_forked_and_reset_and_end_in_time(world: &World) {
    world.configure_project(json!({}));
    let sandbox = |words: &str| slipway(world, &format!("sandbox {words}"));
    let base = sandbox("create base --json").json();
    sandbox("create base").fails(2, &["already", "slipway sandbox delete base"]);
    sandbox("fork base one one").fails(2, &["a unique name"]);
    let forks = sandbox("fork base two one --json").json();
    assert_eq!([&forks[0]["name"], &forks[1]["name"], &forks[1]["parent"]], ["two", "one", "base"]);
    let lifetime =
        |record: &Value| record["expires"].as_u64().unwrap() - record["created"].as_u64().unwrap();
    assert_eq!([&base, &forks[0]].map(lifetime), [3600; 2]);
    let of_each = |name: &str| {
        let read = |record: &Value| {
            fs::read(
                std::path::Path::new(record["kubeconfig"].as_str().unwrap()).with_file_name(name),
            )
            .unwrap()
        };
        std::collections::BTreeSet::from([&base, &forks[0], &forks[1]].map(read)).len()
    };
    assert_eq!(["kubeconfig", "host_ed25519"].map(of_each), [3; 2]);
    assert_eq!(sandbox("exec one --on-host -- printenv KUBECONFIG").text(), forks[1]["kubeconfig"]);

    sandbox("delete base").text();
    slipway(world, "image prune").text();
    assert_eq!(sandbox("reset one --json").json()["created"], forks[1]["created"]);
    sandbox("fork one brief --ttl 1s").text();
    kill(world.processes("/two/")[0], Signal::SIGKILL).unwrap();
    world.home.eventually("both end", || {
        listed(world) == ["one"] && are_all_that_is_left(world, &["one".into()])
    });
    let outcome = sandbox("reset brief --json").outcome();
    assert!(
        outcome.stdout.contains("no_sandbox") && outcome.stderr.contains("it has expired"),
        "{outcome:?}"
    );
    sandbox("delete brief one").fails(1, &["no sandbox brief", "one is deleted"]);

    let script =
        "echo $SLIPWAY_SHARD/$SLIPWAY_SHARDS $DOCKER_HOST; echo end; exit $((SLIPWAY_SHARD - 1))";
    let outcome = slipway(world, "run --shards 3 -- sh -c").arg(script).outcome();
    let mut said: Vec<_> = outcome
        .stdout
        .split_terminator("\nend\n")
        .map(|line| line.split_once(' ').unwrap())
        .collect();
    said.sort();
    assert!(
        said.iter().map(|(shard, _)| *shard).eq(["1/3", "2/3", "3/3"]) && said[0].1 != said[1].1,
        "{outcome:?}"
    );
    assert!(
        outcome.code == Some(1) && outcome.stderr.contains("2 (with 1), 3 (with 2)"),
        "{outcome:?}"
    );
    world.home.eventually("nothing is left", || are_all_that_is_left(world, &[]));
}

pub fn a_sandbox_expires_only_when_idle_and_keeps_its_working_copy(world: &World) {
    world.configure_project(json!({}));
    let sandbox = |words: &str| slipway(world, &format!("sandbox {words}"));
    sandbox("create busy --ttl 4s").text();
    sandbox("exec busy --on-host -- sleep 7").text();
    assert_eq!(sandbox("extend busy --ttl 2h --json").json()["time_to_live"], 7200);
    sandbox("extend busy --ttl 1s").text();
    world.home.eventually("it ends", || are_all_that_is_left(world, &[]));

    // The mock does not say that the copy is unchanged.
    sandbox("create copy --workdir copy --ttl 1s").text();
    world.home.eventually("it is suspended", || world.processes("").is_empty());
    assert_eq!(sandbox("list --json").json()[0]["state"], "suspended");
    assert_eq!(sandbox("extend copy --ttl 1h --json").json()["state"], "running");
    sandbox("exec copy --on-host -- true").text();
    sandbox("delete copy").text();
    world.home.eventually("nothing is left", || are_all_that_is_left(world, &[]));
}

pub fn a_name_can_be_taken_again_just_as_its_sandbox_expires(world: &World) {
    world.configure_project(json!({}));
    for round in 0..16 {
        // These directories slow the removal of the last round's sandbox, so that the next command
        // arrives in the middle of it.
        let clutter = world.home.machine_file("").with_file_name(".sandboxes/brief/clutter");
        for number in 0..2000 {
            let _ = fs::create_dir(clutter.with_extension(number.to_string()));
        }
        let outcome = loop {
            let outcome = slipway(world, "sandbox create brief --ttl 1s").outcome();
            if !outcome.stderr.contains("already") {
                break outcome;
            }
        };
        assert!(outcome.code == Some(0), "in round {round}: {outcome:?}");
    }
    world.home.eventually("nothing is left", || are_all_that_is_left(world, &[]));
}

pub fn a_reset_that_fails_keeps_the_sandbox(world: &World) {
    world.configure_project(json!({}));
    slipway(world, "sandbox create one").text();
    let [project, renamed] = ["project", "renamed"].map(|name| world.home.path(name));
    fs::rename(&project, &renamed).unwrap();
    world.command("slipway sandbox reset one").fails(2, &["no longer exists", "unchanged"]);
    fs::rename(&renamed, &project).unwrap();
    slipway(world, "sandbox exec one --on-host -- true").text();

    // This failure comes after the old guest has ended.
    let directory = world.home.machine_file("").with_file_name(".sandboxes").join("one");
    let [fork_point, aside] = ["fork+point", "aside"].map(|name| directory.join(name));
    fs::rename(&fork_point, &aside).unwrap();
    slipway(world, "sandbox reset one").fails(1, &["is stopped", "tries again"]);
    assert_eq!(slipway(world, "sandbox list --json").json()[0]["state"], "needs_reset");
    slipway(world, "sandbox exec one --on-host -- true").fails(1, &["sandbox reset one"]);
    fs::rename(&aside, &fork_point).unwrap();
    slipway(world, "sandbox reset one").text();
    slipway(world, "sandbox delete one").text();
    world.home.eventually("nothing is left", || are_all_that_is_left(world, &[]));
}

/// Kills the command, one process of its sandboxes, or all of those, at a random moment.
pub fn kill_at_random(world: &World, rounds: usize) {
    world.configure_project(json!({}));
    let mut random = fastrand::Rng::with_seed(slipway_tests::seed().unwrap_or(1));
    slipway(world, "sandbox create bystander").text();
    let bystanders = world.processes("");
    assert!(!bystanders.is_empty());
    let start = Instant::now();
    slipway(world, "sandbox fork bystander source").text();
    let usual = start.elapsed();
    let lines = [
        "sandbox create new",
        "sandbox fork source new other",
        "sandbox reset source",
        "sandbox delete source",
        "run --shards 2 -- true",
    ];
    for round in 0..rounds {
        if !listed(world).contains(&"source".into()) {
            slipway(world, "sandbox fork bystander source").text();
        }
        let line = lines[round % lines.len()];
        let mut command = slipway(world, line).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(usual.mul_f64(1.5 * random.f64()));
        let client = Pid::from_raw(command.id() as i32);
        let mut others = world.processes("");
        others.retain(|process| !bystanders.contains(process));
        random.shuffle(&mut others);
        let victims = match random.u8(..3) {
            0 => vec![client],
            1 => others.into_iter().take(1).collect(),
            _ => [vec![client], others].concat(),
        };
        println!("round {round}: {line}, with {} killed", victims.len());
        victims.into_iter().for_each(|victim| _ = kill(victim, Signal::SIGKILL));
        let start = Instant::now();
        while command.try_wait().unwrap().is_none() || !are_all_that_is_left(world, &listed(world))
        {
            let list_leftovers = "cd .local/share/slipway/machines
                find .sandboxes .run -maxdepth 2; ps -A -o args | cut -c 1-30";
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "something is left:\n{}",
                world.home.shell(list_leftovers).outcome().stdout
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        // Every sandbox that is listed must still work.
        for name in listed(world).into_iter().filter(|name| name != "bystander") {
            slipway(world, &format!("sandbox reset {name}")).text();
            if name != "source" {
                slipway(world, &format!("sandbox delete {name}")).text();
            }
        }
        assert!(bystanders.iter().all(|process| kill(*process, None).is_ok()));
    }
    slipway(world, "sandbox delete").args(listed(world)).text();
    world.home.eventually("nothing is left", || are_all_that_is_left(world, &[]));
    world.check_nothing_is_left();
}

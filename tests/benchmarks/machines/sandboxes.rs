//! `slipway run`: how soon a fork works, and what several take.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use slipway_tests::{Kit, Run, Sandbox, cluster};

use crate::machines::{SETTLING, cpus};
use crate::report::{Row, Sample, Target};
use crate::{ROUNDS, usage};

/// Times a client's start-up, its first request after a restore, and its later requests separately.
const REPEAT: &str = r#"step() { echo "$(date -u +%T) $*" >&2; "$@" >/dev/null; }
    step "$0" --help; for _ in 1 2 3 4; do step "$0" "$@"; done; step true"#;

fn run(home: &Sandbox, command: &str) -> Command {
    let mut run = home.words(&format!("slipway run -- {command}"));
    run.current_dir(home.path("project"));
    run
}

/// Shows where the time goes.
fn print_trace(command: &mut Command) {
    eprintln!("{}", command.env("SLIPWAY_LOG", "debug").outcome().stderr);
}

/// Returns a home with a prepared snapshot, and the seconds that its machine took from nothing.
fn prepare(kit: &Kit, mut settings: Value) -> Result<(Sandbox, f64)> {
    let home = Sandbox::new(kit);
    settings["cpus"] = cpus().into();
    settings["mounts"] = json!([kit.directory]);
    fs::create_dir(home.path("project"))?;
    fs::write(home.path("project/kind.yaml"), cluster::kind_config(""))?;
    home.configure("project", settings);
    let start = Instant::now();
    let mut first = run(&home, "true").stderr(Stdio::piped()).spawn()?;
    let mut said = String::new();
    let mut seconds = None;
    for line in BufReader::new(first.stderr.take().context("no pipe")?).lines() {
        said += &format!("{}\n", line?);
        if said.ends_with("Saving the machine\n") {
            seconds = Some(start.elapsed().as_secs_f64());
        }
    }
    ensure!(first.wait()?.success(), "{said}");
    Ok((home, seconds.context(said)?))
}

/// `command` must print `word`.
fn warm_beside_cold(
    kit: &Kit,
    settings: &Value,
    cold_rounds: usize,
    (command, word): (&str, &str),
    target: f64,
) -> Result<Vec<Row>> {
    let (mut home, first) = prepare(kit, settings.clone())?;
    let mut cold = vec![first];
    let mut warm = Vec::new();
    for round in 1..=ROUNDS {
        let start = Instant::now();
        let output = run(&home, command).text();
        warm.push(start.elapsed().as_secs_f64());
        ensure!(output.contains(word), "{output}");
        if round < cold_rounds {
            let seconds;
            (home, seconds) = prepare(kit, settings.clone())?;
            cold.push(seconds);
        }
    }
    print_trace(run(&home, "sh -ec").arg(REPEAT).args(command.split(' ')));
    let warm = Sample::new("warm", warm);
    let cold = Sample::new("made from nothing", cold);
    let name = format!("run -- {command}, on {}", settings["backend"].as_str().unwrap_or_default());
    Ok(vec![Row::new(&name, "s", warm, cold, Target::AtMost(target))])
}

fn memory_of_forks(home: &Sandbox, count: usize) -> Result<f64> {
    let start = |_| -> Result<Child> {
        let mut sleeper = run(home, "sh -c");
        sleeper.arg("echo; read -r _").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut fork = sleeper.stderr(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(fork.stdout.as_mut().context("no pipe")?).lines();
        if lines.next().transpose()?.is_none() {
            let said = fork.wait_with_output()?.stderr;
            bail!("a fork has failed:\n{}", String::from_utf8_lossy(&said));
        }
        Ok(fork)
    };
    let forks = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    std::thread::sleep(SETTLING);
    let mib = usage::memory_mib(home);
    forks.into_iter().try_for_each(|mut fork| fork.wait().map(drop))?;
    Ok(mib)
}

fn running_a_container(kit: &Kit, backend: &str) -> Value {
    let script = "docker import \"$IMAGE\" busybox; docker run -d busybox sleep 1d";
    json!({
        "backend": backend, "memory": "2G",
        "env": { "IMAGE": kit.busybox_image() }, "provision": [{ "script": script }],
    })
}

pub fn with_a_container(kit: &Kit) -> Result<Vec<Row>> {
    warm_beside_cold(kit, &running_a_container(kit, "kvm"), ROUNDS, ("docker ps", "Up "), 0.05)
}

pub fn forks(kit: &Kit) -> Result<Vec<Row>> {
    let (home, _) = prepare(kit, running_a_container(kit, "kvm"))?;
    let mut eight = Vec::new();
    let mut one = Vec::new();
    for _ in 0..ROUNDS {
        eight.push(memory_of_forks(&home, 8)?);
        one.push(memory_of_forks(&home, 1)?);
    }
    let eight = Sample::new("eight", eight);
    let one = Sample::new("one", one);
    Ok(vec![Row::new("Host memory of idle forks", "MiB", eight, one, Target::AtMost(2.0))])
}

pub fn with_a_cluster(kit: &Kit, backend: &str, target: f64) -> Result<Vec<Row>> {
    let kubernetes = json!({ "node_image": "assembled", "kind_config": "kind.yaml" });
    // Under emulation each cold start takes up to a quarter of an hour.
    let cold_rounds = if Kit::given().is_some() || backend == "qemu" { 1 } else { ROUNDS };
    let settings = json!({ "backend": backend, "memory": "4G", "kubernetes": kubernetes });
    warm_beside_cold(kit, &settings, cold_rounds, ("kubectl get nodes", " Ready"), target)
}

pub fn fork_beside_restore(kit: &Kit, backend: &str) -> Result<Vec<Row>> {
    let (home, _) = prepare(kit, running_a_container(kit, backend))?;
    let seconds = |words: &str| {
        let start = Instant::now();
        home.words(&format!("slipway {words}")).current_dir(home.path("project")).text();
        start.elapsed().as_secs_f64()
    };
    for words in ["sandbox create base", "up", "snapshot save", "down --force"] {
        seconds(words);
    }
    let round = |_| {
        ["sandbox fork base one", "sandbox delete one", "snapshot restore", "down --force"]
            .map(seconds)
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    print_trace(&mut home.words("slipway sandbox fork base one"));
    seconds("sandbox delete base one");
    let fork = Sample::column("sandbox fork", &rounds, 0);
    let restore = Sample::column("snapshot restore", &rounds, 2);
    let name = format!("Until the copy answers, on {backend}");
    Ok(vec![Row::new(&name, "s", fork, restore, Target::AtMost(2.0))])
}

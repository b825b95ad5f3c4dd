//! A share beside virtiofsd's, and beside the guest's own disk.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_images::archive::TarWriter;
use slipway_tests::{Kit, Run, Sandbox, extract};

use crate::peers::{self, Peers};
use crate::report::{Row, Sample, Target};
use crate::turns::{IN_TIME, compare, in_time};
use crate::{ROUNDS, first, usage};

const FILES: usize = 20_000;
const DATA_MIB: usize = 512;
const NAMES: [&str; 2] = ["Slipway", "virtiofsd"];
const DISK: &str = "the guest's ext4";
const DROP_NAMES: &str = "echo 2 >/proc/sys/vm/drop_caches";
const BURST: usize = 30_000;
/// A machine counts as idle below this percentage of one CPU.
const IDLE_PERCENT: f64 = 25.0;

/// The seconds that `script` takes in a directory of the guest.
fn seconds(home: &Sandbox, directory: &str, before: &str, script: &str) -> f64 {
    let script =
        format!("cd {directory}; {before}; TIMEFORMAT=%R; {{ time {script} >/dev/null; }} 2>&1");
    let seconds = in_time(home, || home.in_shared_home(&script).text());
    seconds.parse().unwrap_or_else(|_| panic!("in {directory}: {seconds:.400}"))
}

/// The files stay in the host's cache.
pub fn data(kit: &Kit) -> Result<Vec<Row>> {
    let peers = Peers::start(kit)?;
    let mut rows = Vec::new();
    for jobs in [1, 4] {
        let count = DATA_MIB / jobs;
        for (verb, before, files) in [
            ("writes", "rm -f data-*", "if=/dev/zero of=data-$job"),
            ("reads", "sync; echo 1 >/proc/sys/vm/drop_caches", "if=data-$job of=/dev/null"),
        ] {
            let dd = format!("dd {files} bs=1M count={count} status=none");
            let script = format!("(for job in {{1..{jobs}}}; do {dd} & done; wait)");
            let what = format!("Sequential {verb} on a share, {jobs} at once");
            rows.push(compare((&what, "MiB/s"), NAMES, Target::AtLeast(1.2), |side, _| {
                DATA_MIB as f64
                    / seconds(peers.homes()[side], [".", "/peer"][side], before, &script)
            }));
        }
    }
    Ok(rows)
}

fn write_tree(home: &Sandbox) -> Result<()> {
    let mut archive = TarWriter::create(&home.path("tree.tar"))?;
    for number in 0..FILES {
        let contents = format!("line {number}\n").repeat(50 + number % 300);
        archive.file(
            &format!("{}/{}/{number}.txt", number / 1000, number / 50),
            0o644,
            contents.as_bytes(),
        )?;
    }
    Ok(archive.finish()?)
}

pub fn files(kit: &Kit) -> Result<Vec<Row>> {
    let peers = Peers::start(kit)?;
    let homes = peers.homes();
    for (home, directory) in homes.into_iter().zip(["ours", "peer"]) {
        write_tree(home)?;
        extract(&slipway_tests::packages()?.0, "git", "usr/bin/git", &home.path("git"))?;
        let commit = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm tree";
        home.shell(&format!("mkdir -p {directory}/repository; cd {directory}/repository; tar -xf ~/tree.tar; sleep 2; {commit}")).text();
        home.in_shared_home("cp git tree.tar /tmp").text();
    }
    let timed = |side: usize, before: &str, script: &str| {
        seconds(homes[side % 2], ["ours", "/peer", "/srv"][side], before, script)
    };
    let status = "/tmp/git -c safe.directory=* status --porcelain";
    // The first run writes the index anew for the guest's view of the files.
    for side in 0..2 {
        timed(side, "cd repository", status);
    }
    let forget = &format!("cd repository; {DROP_NAMES}");
    let again = format!("cd repository; {status} >/dev/null; sleep 2");
    let mut rows =
        Vec::from([("git status, with cold caches", forget), ("git status, again", &again)].map(
            |(what, before)| {
                compare((what, "s"), NAMES, Target::AtMost(0.5), |side, _| {
                    timed(side, before, status)
                })
            },
        ));
    // Each round untars the tree, copies it, and removes both.
    let steps = [
        ("Untar", "mkdir tree; cd tree", "tar -xf /tmp/tree.tar"),
        ("cp -a of that tree", DROP_NAMES, "cp -a tree copy"),
        ("rm -rf of that tree", &format!("rm -rf tree; {DROP_NAMES}"), "rm -rf copy"),
    ];
    let round =
        |_| [0, 1, 2].map(|side| steps.map(|(_, before, script)| timed(side, before, script)));
    let rounds: Vec<[[f64; 3]; 3]> = (0..ROUNDS).map(round).collect();
    for (step, (what, ..)) in steps.into_iter().enumerate() {
        let times: Vec<[f64; 3]> =
            rounds.iter().map(|sides| sides.map(|times| times[step])).collect();
        let sample = |name: &str, side: usize| Sample::column(name, &times, side);
        rows.push(Row::new(
            what,
            "s",
            sample(NAMES[0], 0),
            sample(NAMES[1], 1),
            Target::AtMost(0.5),
        ));
        if step == 0 {
            let what = "Untar, beside a disk";
            rows.push(Row::new(what, "s", sample(NAMES[0], 0), sample(DISK, 2), Target::None));
        }
    }
    Ok(rows)
}

fn start_alone(home: &Sandbox) {
    home.configure("", peers::SETTINGS);
    home.words(&format!("{IN_TIME} slipway up --backend qemu")).text();
}

/// A Mac's way of sharing files, beside virtio-fs.
pub fn relay(kit: &Kit) -> Result<Vec<Row>> {
    let homes = [Sandbox::new(kit).with_relayed_shares(), Sandbox::new(kit)];
    for home in &homes {
        start_alone(home);
        write_tree(home)?;
        home.in_shared_home("cp tree.tar /tmp").text();
    }
    let names = ["the relay", "virtio-fs"];
    Ok(vec![compare(
        ("Untar through the relay", "s"),
        names,
        Target::AtMost(1.5),
        |side, round| {
            seconds(
                &homes[side],
                ".",
                &format!("mkdir {round}; cd {round}"),
                "tar -xf /tmp/tree.tar",
            )
        },
    )])
}

/// Installs the dashboard's packages with the host's Node, from a cache on the guest's disk.
pub fn npm(kit: &Kit) -> Result<Vec<Row>> {
    const INSTALL: &str = "ci --ignore-scripts --no-audit --no-fund --no-update-notifier";
    let home = &Sandbox::new(kit);
    fs::create_dir(home.path("project"))?;
    fs::write(home.path("project/package.json"), include_str!("../../../dashboard/package.json"))?;
    fs::write(
        home.path("project/package-lock.json"),
        include_str!("../../../dashboard/package-lock.json"),
    )?;
    let gather = format!(
        r#"cd "$0/project"; npm {INSTALL} --cache ../tools/cache; rm -r node_modules
        cp -L "$(command -v node)" ../tools; cp -R "$(dirname "$(realpath "$(command -v npm)")")/.." ../tools/npm"#
    );
    // The user's own settings say how npm reaches its registry.
    Command::new("sh").args(["-ec", &gather]).arg(home.path("")).text();
    start_alone(home);
    home.in_shared_home("cp -R tools project /srv").text();
    let install = format!(
        "/srv/tools/node /srv/tools/npm/bin/npm-cli.js {INSTALL} --offline --cache /srv/tools/cache"
    );
    Ok(vec![compare(("npm ci", "s"), [NAMES[0], DISK], Target::AtMost(1.25), |side, _| {
        seconds(home, ["project", "/srv/project"][side], "rm -rf node_modules", &install)
    })])
}

pub fn burst(kit: &Kit) -> Result<Vec<Row>> {
    let homes = [Sandbox::new(kit), Sandbox::with_program(kit, &first::earlier_release()?)];
    for home in &homes {
        home.words(&format!("{IN_TIME} slipway up --cpus 1")).text();
    }
    let names = ["Slipway", "the earlier release"];
    let what = ("Idle again after 30,000 writes of the host", "s");
    Ok(vec![compare(what, names, Target::AtMost(0.1), |side, round| {
        let home = &homes[side];
        // The host reports changes only in a directory that the guest knows.
        home.in_shared_home(&format!("mkdir {round}; sleep 1")).text();
        let start = Instant::now();
        for number in 0..BURST {
            fs::write(home.path(&format!("{round}/{number}")), "x").expect("room for a file");
        }
        let mut busy_until = start.elapsed();
        in_time(home, || {
            while usage::cpu_percent(home, Duration::from_millis(500)) > IDLE_PERCENT {
                busy_until = start.elapsed();
            }
        });
        busy_until.as_secs_f64()
    })])
}

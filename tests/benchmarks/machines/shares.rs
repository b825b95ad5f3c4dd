//! A share beside virtiofsd's, and beside the guest's own disk.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use slipway_images::archive::TarWriter;
use slipway_tests::{Kit, Run, Sandbox, extract};

use crate::peers::Peers;
use crate::report::{Row, Sample, Target};
use crate::turns::{IN_TIME, compare, in_time};
use crate::{ROUNDS, first, usage};

const FILES: usize = 20_000;
const DATA_MIB: usize = 512;
const NAMES: [&str; 2] = ["Slipway", "virtiofsd"];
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
    let forget = "cd repository; echo 2 >/proc/sys/vm/drop_caches";
    let again = format!("cd repository; {status} >/dev/null; sleep 2");
    let mut rows =
        Vec::from([("git status, with cold caches", forget), ("git status, again", &again)].map(
            |(what, before)| {
                compare((what, "s"), NAMES, Target::AtMost(0.5), |side, _| {
                    timed(side, before, status)
                })
            },
        ));
    let untar = |round| {
        [0, 1, 2]
            .map(|side| timed(side, &format!("mkdir {round}; cd {round}"), "tar -xf /tmp/tree.tar"))
    };
    let rounds: Vec<[f64; 3]> = (0..ROUNDS).map(untar).collect();
    for (what, side, name, most) in
        [("Untar", 1, NAMES[1], 0.3), ("Untar, beside a disk", 2, "the guest's ext4", 1.5)]
    {
        let (ours, peer) =
            (Sample::column(NAMES[0], &rounds, 0), Sample::column(name, &rounds, side));
        rows.push(Row::new(what, "s", ours, peer, Target::AtMost(most)));
    }
    Ok(rows)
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

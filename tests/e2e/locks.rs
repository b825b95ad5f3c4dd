//! Locks on a share hold among the host, containers and other machines.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use slipway_tests::{Run, Sandbox};

use crate::Rig;

pub fn a_lock_binds_both_sides_and_a_wait_can_be_interrupted(rig: &Rig) {
    let home = rig.up();
    let held = File::create(home.path("locked")).unwrap();
    held.lock().unwrap();
    // Each attempt ends as it does on Linux: refused at once, timed out, or killed by SIGKILL.
    let attempts = "flock -n locked true || echo $?; flock -w 0.1 locked true || echo $?
        timeout --foreground -s KILL 0.3 flock locked true || echo $?";
    assert_eq!(home.in_shared_home(attempts).text(), "1\n1\n137");

    let mut waiter =
        home.in_shared_home("exec 3<locked; cat <&3; echo waits; flock 3; cat <&3; read -r _ || :");
    let mut waiter = waiter.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(waiter.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "waits");
    assert_eq!(home.in_shared_home("echo others go on >beside; cat beside").text(), "others go on");
    if rig.backend == "kvm" {
        home.words("slipway snapshot save waiting").text();
        home.words("slipway snapshot delete waiting").text();
    }
    fs::write(home.path("locked"), "written under the lock\n").unwrap();
    held.unlock().unwrap();
    assert_eq!(lines.next().unwrap(), "written under the lock");
    assert!(held.try_lock().is_err());
    drop(waiter.stdin.take());
    waiter.wait().unwrap();
    home.eventually("the guest's lock ends", || held.try_lock().is_ok());
}

/// A script that takes the writer's name and the journal mode. Each connection commits several
/// rows, and prints each.
const WRITER: &str = r#"cd "${0%/*}"; row=0
    while [ ! -e stop ]; do
        batch="PRAGMA journal_mode=$2;"
        for _ in 1 2 3 4 5 6 7 8; do
            row=$((row + 1))
            batch="$batch INSERT INTO rows VALUES ('$1-$row', randomblob(900)); SELECT '$1-$row';"
        done
        ../lib/ld-linux* --library-path ../lib ../lib/sqlite3 -bail -cmd '.timeout 500' db "$batch" 2>&1 ||
            [ $? -lt 128 ] || echo crashed
        sleep "0.$((row / 8 % 4))"
    done"#;

/// Each of `profiles` gets one container.
fn write_side_by_side(home: &Sandbox, profiles: &[&str], mode: &str, time: Duration) {
    // The host's own SQLite runs in the containers too.
    let set_up = "rm -rf sqlite/data; mkdir -p sqlite/lib sqlite/data; cd sqlite; program=$(command -v sqlite3)
        cp -u $program $(ldd $program | grep -o '/[^ ]*') lib
        sqlite3 data/db \"PRAGMA journal_mode=$0; CREATE TABLE rows (name PRIMARY KEY, filling)\"";
    home.shell(set_up).arg(mode).text();
    fs::write(home.path("sqlite/data/writer"), WRITER).unwrap();
    let in_container = |(index, profile): (usize, &&str)| {
        format!(
            "docker -c {profile} run --rm --network none -v \"$PWD/sqlite:/s\" busybox sh /s/data/writer c{index}"
        )
    };
    let starts =
        profiles.iter().enumerate().map(in_container).chain(["sh sqlite/data/writer host".into()]);
    let output = |index: usize| home.path(&format!("sqlite/{index}.out"));
    let writers: Vec<_> = starts
        .enumerate()
        .map(|(index, start)| {
            home.shell(&format!("{start} {mode}"))
                .stdout(File::create(output(index)).unwrap())
                .spawn()
                .unwrap()
        })
        .collect();
    let printed = || (0..=profiles.len()).map(|index| fs::read_to_string(output(index)).unwrap());
    let is_row =
        |line: &&str| line.rsplit_once('-').is_some_and(|(_, row)| row.parse::<u32>().is_ok());
    home.eventually("each writer has committed", || {
        printed().all(|text| text.lines().any(|line| is_row(&line)))
    });
    std::thread::sleep(time);
    fs::write(home.path("sqlite/data/stop"), "").unwrap();
    writers.into_iter().for_each(|mut writer| assert!(writer.wait().unwrap().success()));

    let ask = |query: &str| home.command(&["sqlite3", "sqlite/data/db", query]).text();
    assert_eq!(ask("PRAGMA integrity_check"), "ok", "{mode}");
    let stored = ask("SELECT name FROM rows");
    let mut counts = Vec::new();
    let stored: HashSet<&str> = stored.lines().collect();
    for text in printed() {
        // SQLite reports "locking protocol" when both sides open the WAL index at the same moment.
        let is_harmless = |line: &str| {
            line == mode || line.contains("database is locked") || line.contains("locking protocol")
        };
        for line in text.lines().filter(|line| !is_harmless(line)) {
            assert!(stored.contains(line), "{mode}: {line}");
        }
        counts.push(text.lines().filter(is_row).count());
    }
    println!("{mode}: the writers committed {counts:?} rows");
}

pub fn sqlite_stays_whole_beside_the_host(rig: &Rig) {
    for mode in ["delete", "wal"] {
        write_side_by_side(rig.up(), &["slipway"], mode, Duration::from_secs(5));
    }
}

pub fn sqlite_stays_whole_for_a_minute_in_each_mode_and_a_dead_guest_holds_no_lock(rig: &Rig) {
    let home = rig.up();
    home.words(&format!("slipway -p second up --cpus 1 --backend {}", rig.backend)).text();
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    for mode in ["delete", "truncate", "persist", "memory", "off", "wal"] {
        write_side_by_side(
            home,
            &["slipway", "slipway", "slipway-second"],
            mode,
            Duration::from_secs(60),
        );
    }

    let held = File::create(home.path("kept")).unwrap();
    home.words("slipway -p second ssh -- sudo systemd-run flock")
        .arg(home.path("kept"))
        .args(["sleep", "1d"])
        .text();
    home.eventually("the guest has the lock", || {
        held.try_lock().is_err() || held.unlock().is_err()
    });
    home.words("slipway -p second delete --force").text();
    held.try_lock().unwrap();
}

//! The guest sees the host's files as they are, however far its events lag.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::docker::noise;

/// Looks up each path by name, since a listing would refresh the guest's cache. BusyBox's shell
/// has no braces.
const VIEW: &str = "for x in a b; do set -- \"$@\" $x; for y in a b; do set -- \"$@\" $x/$y $x/$y/a $x/$y/b; done; done
    busybox stat -c '%N %F %a %s' \"$@\" 2>/dev/null || :; busybox md5sum \"$@\" 2>/dev/null || :";

/// Makes one change, picked by `dice`, to a tree of few names. Many picks are impossible, and fail.
fn change_at_random(root: &Path, dice: &[u8]) -> io::Result<()> {
    let path = |die: u8| {
        let names = (0..=die % 5 / 2).map(|depth| ["a", "b"][usize::from(die >> (5 + depth) & 1)]);
        names.fold(root.to_owned(), |path, name| path.join(name))
    };
    let target = path(dice[1]);
    let destination = path(dice[2]);
    match dice[0] % 9 {
        0 | 1 => fs::write(target, &dice[..usize::from(dice[2]) % dice.len()]),
        2..=4 => {
            // Remove files that are in the way, or they would soon block every path.
            let inside = target.ancestors().take_while(|path| *path != root);
            inside.for_each(|path| drop(fs::remove_file(path)));
            fs::create_dir_all(target)
        }
        5 => fs::rename(target, destination),
        6 => fs::remove_file(&target).or_else(|_| fs::remove_dir_all(target)),
        7 => symlink(format!("/nowhere/{}", dice[2]), target),
        _ => fs::set_permissions(target, Permissions::from_mode(0o700 | u32::from(dice[2] & 0o55))),
    }
}

/// Gives the guest many events to replay, as `npm ci` would.
fn write_many_files(home: &Sandbox, count: usize) {
    for number in 0..count {
        fs::write(home.path(&format!("tree/many/{}/{number}", number % 100)), "x").unwrap();
    }
}

fn make_tree(home: &Sandbox) {
    for number in 0..100 {
        fs::create_dir_all(home.path(&format!("tree/many/{number}"))).unwrap();
    }
    home.in_shared_home("find tree >/dev/null").text();
}

pub fn a_container_that_starts_after_a_burst_sees_the_hosts_tree(rig: &Rig) {
    const ROUNDS: usize = 8;
    let home = rig.up();
    make_tree(home);
    let mut has_compared_files = false;
    for (round, dice) in noise(ROUNDS * 4 * 24).chunks(4 * 24).enumerate() {
        write_many_files(home, round % 2 * 1500);
        dice.chunks(4).for_each(|dice| drop(change_at_random(&home.path("tree"), dice)));
        home.shell(&format!("rm -rf dist; mkdir dist; echo {round} >dist/f")).text();
        let run = "docker run --rm --network none -v \"$PWD/tree:/t\" -v \"$PWD/dist:/r\" -w /t busybox sh -c \"cat /r/f; $0\"";
        let seen = home.shell(run).arg(VIEW).text();
        let hosts = home.shell(&format!("cat dist/f; cd tree; {VIEW}")).text();
        assert_eq!(seen, hosts, "round {round}");
        // The first line is `dist/f`, and `VIEW` hides its errors.
        has_compared_files |= hosts.lines().count() > 1;
    }
    assert!(has_compared_files);
}

pub fn a_running_process_opens_what_the_host_has_just_written(rig: &Rig) {
    let home = rig.up();
    make_tree(home);
    let mut reader = home
        .in_shared_home("while read -r _; do read -r text <built/f || text=gone; echo $text; done");
    let mut reader = reader.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answers = BufReader::new(reader.stdout.take().unwrap()).lines();
    let directory = home.path("built");
    let file = home.path("built/f");
    for round in 0..40 {
        write_many_files(home, if round % 10 == 1 { 1000 } else { 0 });
        let _ = match round % 3 {
            0 => fs::remove_dir_all(&directory),
            1 => fs::rename(&directory, home.path(&format!("built-{round}"))),
            _ => Ok(()),
        };
        fs::create_dir_all(&directory)
            .and_then(|()| fs::write(&file, format!("{}\n", 3_u64.pow(round))))
            .unwrap();
        writeln!(reader.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(answers.next().unwrap().unwrap(), 3_u64.pow(round).to_string());
    }
    drop(reader.stdin.take());
    reader.wait().unwrap();
}

pub fn appends_and_renames_from_both_sides_lose_nothing(rig: &Rig) {
    let home = rig.up();
    home.shell("mkdir both; touch both/a both/log").text();
    let line = |side: &str| format!("{side}{}", ".".repeat(996));
    let script = format!(
        "cd both; perl -e 'for (1..400) {{ open F, \">>log\"; syswrite F, \"{}\\n\"; close F; rename a, b or rename b, a }}'",
        line("guest")
    );
    let mut guest = home.in_shared_home(&script).spawn().unwrap();
    let mut log = File::options().append(true).open(home.path("both/log")).unwrap();
    let [a, b] = ["both/a", "both/b"].map(|name| home.path(name));
    while guest.try_wait().unwrap().is_none() {
        log.write_all(format!("{}\n", line("host")).as_bytes()).unwrap();
        let _ = fs::rename(&a, &b).or_else(|_| fs::rename(&b, &a));
        std::thread::sleep(Duration::from_millis(1));
    }
    let text = fs::read_to_string(home.path("both/log")).unwrap();
    let guests: Vec<&str> = text.lines().filter(|written| *written != line("host")).collect();
    assert!(guests.len() == 400 && guests.iter().all(|written| *written == line("guest")));
    let present = "cd both; for name in a b; do test ! -e $name || echo $name; done";
    let on_host = home.shell(present).text();
    assert!(on_host == "a" || on_host == "b", "{on_host}");
    assert_eq!(home.in_shared_home(present).text(), on_host);
}

pub fn a_file_that_the_host_keeps_making_and_removing_can_always_be_opened(rig: &Rig) {
    let home = rig.up();
    let path = home.path("contested");
    let failures = std::thread::scope(|scope| {
        let opens = "for _ in $(seq 1000); do { : >>contested; } 2>&1 || :; done";
        let guest = scope.spawn(|| home.in_shared_home(opens).text());
        while !guest.is_finished() {
            fs::write(&path, "host").unwrap();
            std::thread::sleep(Duration::from_micros(200));
            fs::remove_file(&path).unwrap();
            std::thread::sleep(Duration::from_micros(200));
        }
        guest.join().unwrap()
    });
    assert_eq!((failures.lines().count(), failures.lines().next()), (0, None));
}

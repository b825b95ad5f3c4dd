//! What holds in a crowd, on a full disk, and beside other users.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use nix::sys::stat::{Mode, umask};
use slipway_tests::Run;

use super::ledger::Ledger;
use super::world::World;

pub fn ten_ups_at_once_make_one_machine(world: &World) {
    let said = std::thread::scope(|scope| {
        let ups = [(); 10].map(|()| scope.spawn(|| world.command("slipway up").outcome()));
        ups.map(|up| up.join().unwrap())
    });
    assert!(said.iter().all(|outcome| outcome.code == Some(0)), "{said:?}");
    assert_eq!(
        said.iter().filter(|outcome| outcome.stderr.contains("Starting the machine")).count(),
        1
    );
    assert_eq!((world.processes("\0__supervise\0").len(), world.processes("").len()), (1, 2));
    world.command("slipway down").text();
    world.check_nothing_is_left();
}

pub fn a_full_disk_pauses_the_guest(world: &World) {
    let mut ledger = Ledger::new(world.home.machine_file("agent.sock"));
    // The second time, the disk has layers.
    for script in ["slipway up", "slipway snapshot save|slipway snapshot restore"] {
        script.split('|').for_each(|line| drop(world.command(line).text()));
        ledger.keep_writing();
        world.disk.leave_only(0);
        world
            .home
            .eventually("the guest stops writing", || !ledger.gets_further(Duration::from_secs(3)));
        let status = world.command("slipway status").text();
        assert!(
            status.contains("the guest's writes wait") && status.contains("The disk is full"),
            "{status}"
        );
        world.disk.make_room();
        assert!(ledger.gets_further(Duration::from_secs(300)), "the guest does not go on");
        ledger.check();
        assert!(world.command("slipway status --json").json()["error"].is_null());
    }
}

/// Counts the sockets and keys below `directory`, none of which may be in another user's reach.
fn count_secrets(directory: &Path, is_reachable: bool) -> usize {
    let is_reachable = is_reachable && directory.metadata().unwrap().mode() & 0o011 != 0;
    let count = |entry: fs::DirEntry| {
        let (path, facts) = (entry.path(), entry.metadata().unwrap());
        let holds_a_key = |bytes: Vec<u8>| {
            ["PRIVATE KEY", "client-key-data"]
                .iter()
                .any(|words| String::from_utf8_lossy(&bytes).contains(words))
        };
        if facts.is_dir() {
            return count_secrets(&path, is_reachable);
        }
        let is_secret = facts.file_type().is_socket()
            || facts.is_file() && facts.len() < 16 << 20 && fs::read(&path).is_ok_and(holds_a_key);
        assert!(
            !is_secret || !is_reachable || facts.mode() & 0o066 == 0,
            "{} is open",
            path.display()
        );
        usize::from(is_secret)
    };
    fs::read_dir(directory).unwrap().flatten().map(count).sum()
}

pub fn no_socket_or_key_is_open_to_others(world: &World) {
    fs::remove_dir_all(world.home.path(".kube")).unwrap();
    let usual = umask(Mode::empty());
    // As when another program has made them first.
    [".kube", ".local/share/slipway/machines"]
        .iter()
        .for_each(|name| fs::create_dir_all(world.home.path(name)).unwrap());
    ["slipway up", "slipway snapshot save"]
        .iter()
        .for_each(|line| drop(world.command(line).text()));
    umask(usual);
    assert_eq!(count_secrets(&world.home.path(".kube"), true), 1);
    assert!(count_secrets(&world.home.path(".local"), true) >= 8);
}

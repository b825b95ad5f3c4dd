//! What holds beside other commands, and beside other users.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use nix::sys::stat::{Mode, umask};
use slipway_tests::Run;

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
    assert_eq!((world.processes("\0__supervise\0").len(), world.processes("").len()), (1, 3));
    world.command("slipway down").text();
    world.check_nothing_is_left();
}

/// Counts the sockets and keys below `directory`, none of which may be in another user's reach.
fn count_secrets(directory: &Path, is_reachable: bool) -> usize {
    let is_reachable = is_reachable && directory.metadata().unwrap().mode() & 0o011 != 0;
    let count = |entry: fs::DirEntry| {
        let path = entry.path();
        let facts = entry.metadata().unwrap();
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
    // Create the directories with open permissions, as another program might have.
    for name in [".kube", ".local/share/slipway/machines"] {
        fs::create_dir_all(world.home.path(name)).unwrap();
    }
    world.command("slipway up").text();
    world.command("slipway snapshot save").text();
    umask(usual);
    assert_eq!(count_secrets(&world.home.path(".kube"), true), 1);
    assert!(count_secrets(&world.home.path(".local"), true) >= 8);
}

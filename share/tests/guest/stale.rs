use std::fs;
use std::os::unix::fs::PermissionsExt;

use libc::{ENOENT, ESTALE, O_RDONLY};
use slipway_guest::replay::Query;

use super::client::*;

#[test]
fn a_name_that_the_host_has_replaced_makes_each_thread_walk_its_path_again() {
    let mut guest = Client::new();
    let directory = guest.look_up("free").unwrap();
    let file = guest.look_up("free/file").unwrap();
    fs::rename(guest.path("share/free"), guest.path("share/old")).unwrap();
    for thread in [1, 2] {
        guest.thread = thread;
        assert_eq!(guest.ask(LOOKUP, directory, &[], &["new"]), Err(ESTALE));
        // As it is when the directory is a mount, or the working directory.
        assert_eq!(guest.ask(LOOKUP, directory, &[], &["new"]), Err(ENOENT));
    }
    guest.thread = 3;
    assert_eq!(guest.open(file, O_RDONLY), Err(ESTALE));
    guest.catch_up();
    assert!(guest.invalidate(Query::Stale).contains(&"Removed free".into()));
    guest.thread = 4;
    assert!(guest.open(file, O_RDONLY).is_ok());
}

#[test]
fn a_second_attempt_opens_a_file_that_the_host_has_just_made() {
    let mut guest = Client::new();
    let path = guest.path("share/new");
    fs::write(&path, "host").unwrap();
    assert_eq!(guest.create(ROOT, "new", 0o644), Err(ESTALE));
    let file = guest.look_up("new").unwrap();
    fs::write(&path, "the host goes on").unwrap();
    assert!(guest.open(file, O_RDONLY).is_ok());

    // Both of its walks were too early to find the name. The user owns the file.
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    for (user, outcome, left) in [(1234, Ok(file), ""), (0, Ok(file), ""), (7, Err(ESTALE), "host")]
    {
        fs::write(&path, "host").unwrap();
        guest.user = user;
        assert_eq!(guest.create(ROOT, "new", 0o600), Err(ESTALE));
        assert_eq!(guest.create(ROOT, "new", 0o600), outcome);
        assert_eq!(
            (&*fs::read_to_string(&path).unwrap(), guest.owner(file)),
            (left, (0o644, 1234))
        );
    }
}

#[test]
fn a_second_attempt_to_create_follows_no_link_and_keeps_to_the_rules() {
    let mut guest = Client::new();
    let fixed = guest.look_up("fixed").unwrap();
    for (parent, name) in [(ROOT, "file"), (ROOT, "free"), (ROOT, "secret"), (fixed, "file")] {
        assert_eq!(guest.create(ROOT, "out", 0o644), Err(ESTALE));
        assert!(guest.create(parent, name, 0o644).is_err(), "{name}");
    }
    for directory in ["outside", "share/fixed"] {
        assert_eq!(fs::read_to_string(guest.path(directory).join("file")).unwrap(), directory);
    }
}

#[test]
fn a_pass_has_only_what_the_guest_knows_however_much_has_changed() {
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    // The second overflows inotify's queue.
    for count in [100, queue.trim().parse::<usize>().unwrap().min(1 << 16) / 2] {
        let mut guest = Client::new();
        guest.look_up("free/file").and_then(|_| guest.look_up("fixed/file")).unwrap();
        (0..count).for_each(|number| {
            fs::write(guest.path(&format!("share/free/{number}")), "x").unwrap()
        });
        fs::remove_file(guest.path("share/fixed/file")).unwrap();
        // A late watcher has not reported the removal yet, but each new process checks the files.
        let pass =
            guest.invalidate(if is_portable() { Query::StaleOrUnwatched } else { Query::Stale });
        assert!(pass.len() <= 5 && pass.contains(&"Removed fixed/file".into()), "{pass:?}");
        assert_eq!(guest.invalidate(Query::Stale), [""; 0]);
    }
}

#[test]
fn a_write_through_another_link_is_found_before_a_process_starts() {
    let mut guest = Client::new();
    fs::hard_link(guest.path("share/free/file"), guest.path("outside/link")).unwrap();
    guest.look_up("free/file").unwrap();
    fs::write(guest.path("outside/link"), "").unwrap();
    assert_eq!(guest.invalidate(Query::Stale), [""; 0]);
    assert!(guest.invalidate(Query::StaleOrUnwatched).contains(&"Attributes free/file".into()));
}

//! The server, asked what no honest kernel would ask.
#![cfg(target_os = "linux")]

mod client;
mod disk;
mod fuzzing;
mod locks;
mod relayed;
mod stale;
mod threads;

use std::fs;
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use libc::{EBUSY, EINVAL, ENOENT, ENOTDIR, ENXIO, EOPNOTSUPP, EROFS, ESTALE, EXDEV, O_RDONLY};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use slipway_guest::replay::{Change, Intent, Kind};
use slipway_share::Access;

use self::client::*;

/// All that the guest must not be able to change.
fn protected(guest: &Client) -> Vec<(usize, Vec<u8>, u32, u64)> {
    let state = |directory: &str| {
        let file = guest.path(directory).join("file");
        let count = fs::read_dir(guest.path(directory)).unwrap().count();
        let metadata = file.metadata().unwrap();
        (count, fs::read(file).unwrap(), metadata.mode(), metadata.nlink())
    };
    ["outside", "share/fixed", "share/secret"].map(state).into()
}

#[test]
fn no_name_or_link_leads_out() {
    let mut guest = Client::new();
    let before = protected(&guest);
    for name in ["..", ".", "", "../outside", "/", "out/file"] {
        assert_eq!(guest.ask(LOOKUP, ROOT, &[], &[name]), Err(EINVAL), "{name}");
        assert_eq!(guest.create(ROOT, name, 0o644), Err(EINVAL), "{name}");
        assert_eq!(guest.rename((ROOT, "free"), (ROOT, name)), Err(EINVAL), "{name}");
    }
    assert_eq!(guest.look_up("out/file"), Err(ENOTDIR));
    let to_directory = guest.look_up("out").unwrap();
    let to_file = guest.look_up("file").unwrap();
    assert!(guest.ask(OPENDIR, to_directory, &[0; 8], &[]).is_err());
    assert_eq!(guest.open(to_file, O_RDONLY), Err(ENXIO));
    assert!(guest.spoil(to_file).is_err() && guest.create(ROOT, "file", 0o644).is_err());
    guest.ask(LINK, ROOT, &to_file.to_le_bytes(), &["second"]).unwrap();
    assert!(guest.path("share/second").is_symlink());
    assert_eq!(protected(&guest), before);
}

#[test]
fn a_directory_that_the_host_swaps_or_takes_away_is_not_followed() {
    let mut guest = Client::new();
    let directory = guest.look_up("free").unwrap();
    let file = guest.look_up("free/file").unwrap();
    fs::rename(guest.path("share/free"), guest.path("taken")).unwrap();
    std::os::unix::fs::symlink(guest.path("outside"), guest.path("share/free")).unwrap();
    guest.catch_up();
    assert_eq!(guest.ask(LOOKUP, directory, &[], &["file"]), Err(ESTALE));
    assert_eq!(guest.open(file, O_RDONLY), Err(ESTALE));
}

#[test]
fn a_directory_that_the_host_takes_away_is_lost_even_if_the_guest_asks_first() {
    for opcode in [LOOKUP, RMDIR] {
        let mut guest = Client::new();
        let directory = guest.look_up("free").unwrap();
        fs::rename(guest.path("share/free"), guest.path("taken")).unwrap();
        assert_eq!(guest.ask(opcode, ROOT, &[], &["free"]), Err(ENOENT));
        guest.catch_up();
        for _ in 0..2 {
            assert_eq!(guest.ask(LOOKUP, directory, &[], &["file"]), Err(ESTALE));
        }
    }
}

#[test]
fn a_directory_that_the_host_moves_under_a_rule_obeys_it() {
    let mut guest = Client::new();
    guest.restore(Some(("ruled/file", Access::Hidden)), |_| {});
    let directory = guest.look_up("free").unwrap();
    fs::rename(guest.path("share/free"), guest.path("share/ruled")).unwrap();
    guest.catch_up();
    assert_eq!(guest.look_up("ruled/file"), Err(ENOENT));
    assert_eq!(guest.ask(LOOKUP, directory, &[], &["file"]), Err(ESTALE));
}

#[test]
fn what_is_read_only_or_hidden_stays_so() {
    let mut guest = Client::new();
    let before = protected(&guest);
    let directory = guest.look_up("fixed").unwrap();
    let file = guest.look_up("fixed/file").unwrap();
    assert!(guest.open(file, O_RDONLY).is_ok());
    for flags in [libc::O_WRONLY, libc::O_RDWR, libc::O_TRUNC] {
        assert_eq!(guest.open(file, flags), Err(EROFS));
    }
    assert_eq!(
        (guest.spoil(file), guest.create(directory, "new", 0o644)),
        (Err(EROFS), Err(EROFS))
    );
    assert_eq!(guest.ask(UNLINK, directory, &[], &["file"]), Err(EROFS));
    assert_eq!(guest.ask(LINK, ROOT, &file.to_le_bytes(), &["way"]), Err(EXDEV));
    assert_eq!(guest.look_up("secret"), Err(ENOENT));
    for (from, to) in [("fixed", "other"), ("secret", "other"), ("free", "secret")] {
        assert_eq!(guest.rename((ROOT, from), (ROOT, to)), Err(EROFS));
    }
    assert_eq!(protected(&guest), before);
}

#[test]
fn the_guest_makes_nothing_that_the_hosts_kernel_would_honour() {
    let mut guest = Client::new();
    let file = guest.create(ROOT, "program", 0o6755).unwrap();
    assert_eq!(guest.owner(file), (0o6755, 0));
    assert_eq!(guest.path("share/program").metadata().unwrap().mode() & 0o7777, 0o755);
    assert_eq!(guest.owner(ROOT).1, 1234);
    let device = guest.ask(MKNOD, ROOT, &words(&[libc::S_IFCHR | 0o666, 0x101, 0, 0]), &["mem"]);
    assert!(guest.path("share/mem").is_file());
    assert_eq!(guest.open(number(&device.unwrap(), 0), O_RDONLY), Err(ENXIO));
    for name in ["security.capability", "system.nfs4_acl", "user.slipway.owner", "user.Slipway.acl"]
    {
        assert_eq!(guest.ask(SETXATTR, file, &[0; 8], &[name]), Err(EOPNOTSUPP));
    }
}

#[test]
fn more_files_are_known_than_descriptors_are_held() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap();
    let mut guest = Client::new();
    let count = (limit / 32).clamp(16, 1 << 16) + 50;
    let first = guest.look_up("free/file").unwrap();
    let replaced = guest.look_up("fixed/file").unwrap();
    let directory = guest.look_up("free").unwrap();
    let pipe = words(&[libc::S_IFIFO | 0o600, 0, 0, 0]);
    for number in 0..count {
        guest.ask(MKNOD, directory, &pipe, &[&number.to_string()]).unwrap();
    }
    guest.rename((ROOT, "free"), (ROOT, "moved")).unwrap();
    assert!(guest.open(first, O_RDONLY).is_ok());
    fs::rename(guest.path("outside/file"), guest.path("share/fixed/file")).unwrap();
    assert_eq!(guest.open(replaced, O_RDONLY), Err(ESTALE));
}

#[test]
fn a_file_that_has_changed_unseen_is_refused_once() {
    let mut guest = Client::new();
    let file = guest.look_up("free/file").unwrap();
    fs::write(guest.path("share/free/file"), "").unwrap();
    assert_eq!(guest.open(file, O_RDONLY), Err(ESTALE));
    assert!(guest.open(file, O_RDONLY).is_ok());
}

#[test]
fn only_the_hosts_changes_are_passed_on_and_repeating_them_alters_nothing() {
    let mut guest = Client::new();
    let mut changes = BufReader::new(UnixStream::connect(guest.path("changes")).unwrap());
    guest.share.poll();
    let directory = guest.look_up("free").unwrap();
    let file = guest.look_up("free/file").unwrap();
    guest.create(directory, "own", 0o644).unwrap();
    fs::rename(guest.path("share/free/own"), guest.path("share/moved")).unwrap();
    guest.catch_up();
    let Change { kind, path, new_path, .. } = Change::read(&mut changes).unwrap();
    assert_eq!((kind, path, new_path), (Kind::Renamed, "free/own".into(), "moved".into()));

    guest.group = Intent::RemoveFile as u32;
    guest.rename((directory, "own"), (ROOT, "moved")).unwrap();
    assert_eq!(guest.ask(UNLINK, directory, &[], &["file"]), Err(EBUSY));
    guest.spoil(file).unwrap();
    assert_eq!(fs::read(guest.path("share/free/file")).unwrap(), b"share/free");
}

#[test]
fn with_any_owner_a_file_is_the_askers_whoever_has_made_it() {
    let mut guest = Client::new();
    fs::create_dir_all(guest.path("share/anyones/usual")).unwrap();
    let [anyones, usual] = ["anyones", "anyones/usual"].map(|path| guest.look_up(path).unwrap());
    guest.user = 7;
    let made = [anyones, usual].map(|directory| guest.create(directory, "file", 0o600).unwrap());
    guest.user = 8;
    assert_eq!([anyones, made[0], usual, made[1]].map(|node| guest.owner(node).1), [8, 8, 1234, 7]);
    // For how many seconds the guest may trust that.
    assert_eq!(number(&guest.ask(GETATTR, anyones, &[0; 16], &[]).unwrap(), 0), 0);
}

#[test]
fn of_a_temporary_directory_the_guest_hears_only_what_it_knows_until_it_lists_it() {
    let mut guest = Client::of_a_temporary_directory();
    let mut changes = BufReader::new(UnixStream::connect(guest.path("changes")).unwrap());
    let mut first_report = |guest: &mut Client, names: &[&str]| {
        guest.share.poll();
        names.iter().for_each(|name| fs::remove_file(guest.path("share").join(name)).unwrap());
        guest.catch_up();
        let mut reports = std::iter::from_fn(|| Change::read(&mut changes).ok());
        reports.find(|change| change.kind == Kind::Removed).unwrap().path
    };
    ["unknown", "known", "later"]
        .iter()
        .for_each(|name| fs::write(guest.path("share").join(name), "").unwrap());
    guest.look_up("known").unwrap();
    assert_eq!(first_report(&mut guest, &["unknown", "known"]), std::path::Path::new("known"));
    guest.ask(OPENDIR, ROOT, &[0; 8], &[]).unwrap();
    assert_eq!(first_report(&mut guest, &["later"]), std::path::Path::new("later"));
}

#[test]
fn a_restored_guest_hears_what_has_changed_and_cannot_write_over_it() {
    let mut guest = Client::new();
    let file = guest.look_up("free/file").unwrap();
    let opened = guest.open(file, libc::O_RDWR).unwrap();
    guest.restore(None, |_| {});
    guest.write(file, &opened).unwrap();
    guest.owner(file);
    guest.restore(None, |host| fs::write(host.path("share/free/file"), "edited").unwrap());
    let mut changes = BufReader::new(UnixStream::connect(guest.path("changes")).unwrap());
    guest.catch_up();
    let Change { kind, path, .. } = Change::read(&mut changes).unwrap();
    assert_eq!((kind, path), (Kind::Written, "free/file".into()));
    assert_eq!(guest.write(file, &opened), Err(ESTALE));
    assert_eq!(fs::read(guest.path("share/free/file")).unwrap(), b"edited");
}

#[test]
fn a_restore_opens_nothing_that_has_been_replaced_or_closed_off() {
    for access in [None, Some(Access::ReadOnly), Some(Access::Hidden)] {
        let mut guest = Client::new();
        let file = guest.look_up("free/file").unwrap();
        let opened = guest.open(file, libc::O_RDWR).unwrap();
        guest.restore(access.map(|access| ("free", access)), |host| {
            if access.is_none() {
                fs::rename(host.path("outside/file"), host.path("share/free/file")).unwrap();
            }
        });
        let before = fs::read(guest.path("share/free/file")).unwrap();
        assert!(guest.write(file, &opened).is_err(), "{access:?}");
        assert_eq!(fs::read(guest.path("share/free/file")).unwrap(), before);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_run_of_requests_touches_what_is_protected(requests in prop::collection::vec((
        prop_oneof![0..53_u32, prop::sample::select(&[SETATTR, SYMLINK, MKDIR, UNLINK, RMDIR, RENAME, LINK, OPEN, CREATE])],
        0..12_u64,
        prop::collection::vec(prop_oneof![4 => 0..12_u32, 4 => Just(0), 1 => any::<u32>()], 22),
        prop::sample::select(&[0, 2, 4, 10, 22]),
        prop::collection::vec(prop::sample::select(&["..", "file", "fixed", "free", "new", "out", "secret", "../outside"]), 0..3),
    ), 0..60)) {
        let mut guest = Client::new();
        let before = protected(&guest);
        for path in ["fixed/file", "free/file", "file", "out"] {
            guest.look_up(path).unwrap();
        }
        for (opcode, node, fields, count, names) in requests {
            let _ = guest.ask(opcode, node, &words(&fields[..count]), &names);
        }
        prop_assert_eq!(protected(&guest), before);
    }
}

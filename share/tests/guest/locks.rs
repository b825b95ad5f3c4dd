use std::fs::{self, File};
use std::os::unix::net::UnixStream;

use libc::{EAGAIN, EDEADLK, EINTR, ESTALE, F_RDLCK, F_UNLCK, F_WRLCK, O_RDWR};
use nix::fcntl::{FcntlArg, fcntl};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use slipway_guest::replay::Query;

use super::client::*;

/// An open file of the guest. Its process has the number of its handle.
#[derive(Clone, Copy)]
struct Open {
    node: u64,
    handle: u64,
}

/// Connects a reader of the share's changes. Without one, the server trusts nothing that the guest
/// has cached.
fn followed() -> (Client, UnixStream) {
    let guest = Client::new();
    let changes = UnixStream::connect(guest.path("changes")).unwrap();
    guest.share.poll();
    (guest, changes)
}

fn open(guest: &mut Client, path: &str) -> Open {
    let node = guest.look_up(path).unwrap();
    Open { node, handle: number(&guest.open(node, O_RDWR).unwrap(), 0) }
}

/// With a late watcher, each lock that is granted first waits for a pass of the agent.
fn lock(
    guest: &mut Client,
    opcode: u32,
    file: Open,
    kind: i32,
    range: (u64, u64),
) -> Result<(), i32> {
    let outcome = ask_for_lock(guest, opcode, file, kind, range);
    let is_blocked = String::from_utf8(guest.query(Query::Waits))
        .unwrap()
        .lines()
        .any(|line| line.starts_with(&format!("{} ", file.handle)));
    if !is_portable() || outcome != Err(WAITS) || is_blocked {
        return outcome;
    }
    guest.invalidate(Query::Stale);
    ask_for_lock(guest, opcode, file, kind, range)
}

fn ask_for_lock(
    guest: &mut Client,
    opcode: u32,
    file: Open,
    kind: i32,
    (first, last): (u64, u64),
) -> Result<(), i32> {
    let numbers = [file.handle, file.handle, first, last].map(u64::to_le_bytes).concat();
    guest.thread = file.handle as u32;
    guest.ask(opcode, file.node, &[numbers, words(&[kind as u32, 1, 0, 0])].concat(), &[]).map(drop)
}

fn on_the_host(guest: &Client, path: &str) -> File {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(guest.path("share").join(path))
        .unwrap()
}

fn host_gets(file: &File, kind: i32, byte: u64) -> bool {
    let range =
        libc::flock { l_type: kind as _, l_whence: 0, l_start: byte as _, l_len: 1, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).is_ok()
}

#[test]
fn a_wait_ends_with_the_lock_an_interruption_or_a_deadlock() {
    let (mut guest, _changes) = followed();
    let [one, other] = [(); 2].map(|()| open(&mut guest, "free/file"));
    let host = on_the_host(&guest, "free/file");
    assert!(host_gets(&host, F_WRLCK, 0));
    assert_eq!(lock(&mut guest, SETLK, one, F_RDLCK, (0, 0)), Err(EAGAIN));
    assert_eq!(lock(&mut guest, SETLKW, one, F_RDLCK, (0, 0)), Err(WAITS));
    assert_eq!(guest.query(Query::Waits), format!("{} 1\n", one.handle).as_bytes());
    guest.query(Query::Interrupt(1));
    assert_eq!(lock(&mut guest, SETLKW, one, F_RDLCK, (0, 0)), Err(EINTR));

    assert_eq!(lock(&mut guest, SETLKW, one, F_RDLCK, (0, 0)), Err(WAITS));
    assert!(host_gets(&host, F_UNLCK, 0));
    lock(&mut guest, SETLKW, one, F_RDLCK, (0, 0)).unwrap();
    lock(&mut guest, SETLK, other, F_WRLCK, (1, 1)).unwrap();
    assert_eq!(lock(&mut guest, SETLKW, one, F_WRLCK, (1, 1)), Err(WAITS));
    assert_eq!(lock(&mut guest, SETLKW, other, F_WRLCK, (0, 0)), Err(EDEADLK));

    guest
        .ask(
            FLUSH,
            other.node,
            &[other.handle, 0, other.handle].map(u64::to_le_bytes).concat(),
            &[],
        )
        .unwrap();
    lock(&mut guest, SETLKW, one, F_WRLCK, (1, 1)).unwrap();
    assert!(!host_gets(&host, F_RDLCK, 1));
    guest.ask(RELEASE, one.node, &[one.handle, 0, 0].map(u64::to_le_bytes).concat(), &[]).unwrap();
    assert!(host_gets(&host, F_WRLCK, 0) && host_gets(&host, F_WRLCK, 1));
}

#[test]
fn a_lock_is_given_only_once_the_stale_pages_are_gone() {
    let (mut guest, _changes) = followed();
    let file = open(&mut guest, "free/file");
    fs::write(guest.path("share/free/file"), "new").unwrap();
    for _ in 0..2 {
        assert_eq!(ask_for_lock(&mut guest, SETLK, file, F_RDLCK, (0, 0)), Err(WAITS));
    }
    assert_eq!(guest.invalidate(Query::Stale), ["Written free/file"]);
    lock(&mut guest, SETLK, file, F_RDLCK, (0, 0)).unwrap();
}

#[test]
fn one_side_at_a_time_has_the_index_of_a_database_in_wal_mode() {
    const PENDING: u64 = 0x4000_0000;
    let (mut guest, _changes) = followed();
    let [database, index] = ["db", "db-shm"].map(|name| on_the_host(&guest, name));
    let [guest_database, first, second] =
        ["db", "db-shm", "db-shm"].map(|name| open(&mut guest, name));
    guest.invalidate(Query::Stale);
    assert!(host_gets(&index, F_RDLCK, 128));
    assert_eq!(lock(&mut guest, SETLK, guest_database, F_RDLCK, (PENDING, PENDING)), Err(EAGAIN));
    assert_eq!(lock(&mut guest, SETLK, first, F_RDLCK, (128, 128)), Err(EAGAIN));

    assert!(host_gets(&index, F_UNLCK, 128));
    for kind in [F_RDLCK, F_UNLCK] {
        [first, second]
            .into_iter()
            .for_each(|file| lock(&mut guest, SETLK, file, kind, (128, 128)).unwrap());
        lock(&mut guest, SETLK, guest_database, kind, (PENDING, PENDING)).unwrap();
        assert_eq!(
            [host_gets(&index, F_RDLCK, 128), host_gets(&database, F_RDLCK, PENDING)],
            [kind == F_UNLCK; 2]
        );
    }
}

#[test]
fn a_restored_guest_has_its_locks_again_or_a_stale_file() {
    let (mut guest, _changes) = followed();
    let (file, host) = (open(&mut guest, "free/file"), on_the_host(&guest, "free/file"));
    lock(&mut guest, SETLK, file, F_WRLCK, (0, 0)).unwrap();
    guest.restore(None, |_| assert!(host_gets(&host, F_WRLCK, 0) && host_gets(&host, F_UNLCK, 0)));
    assert!(!host_gets(&host, F_RDLCK, 0));
    guest.restore(None, |_| assert!(host_gets(&host, F_WRLCK, 0)));
    assert_eq!(guest.write(file.node, &file.handle.to_le_bytes()), Err(ESTALE));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(22), failure_persistence: None, ..ProptestConfig::default() })]

    /// The peer is Linux itself, given the same requests for another file.
    #[test]
    fn ranges_split_and_conflict_as_on_linux(requests in prop::collection::vec((0..3_usize, 0..3_i32, 0..8_u64, 0..4_u64), 0..30)) {
        let (mut guest, _changes) = followed();
        let peers = [(); 4].map(|()| on_the_host(&guest, "fixed/file"));
        let files = [(); 3].map(|()| open(&mut guest, "free/file"));
        let host = on_the_host(&guest, "free/file");
        for (owner, kind, first, more) in requests {
            let range = libc::flock { l_type: kind as _, l_whence: 0, l_start: first as _, l_len: more as i64 + 1, l_pid: 0 };
            let expected = fcntl(&peers[owner], FcntlArg::F_OFD_SETLK(&range)).map(drop).map_err(|error| error as i32);
            prop_assert_eq!(lock(&mut guest, SETLK, files[owner], kind, (first, first + more)), expected);
            for (byte, kind) in (0..12).flat_map(|byte| [(byte, F_RDLCK), (byte, F_WRLCK), (byte, F_UNLCK)]) {
                prop_assert_eq!(host_gets(&host, kind, byte), host_gets(&peers[3], kind, byte));
            }
        }
    }
}

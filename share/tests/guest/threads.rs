//! Requests from several threads at once.

use std::fs;
use std::sync::mpsc;

use libc::{O_CREAT, O_RDWR};
use slipway_share::{Outcome, Share, relay};

use super::client::*;

fn request(opcode: u32, node: u64, thread: u32, body: &[u8]) -> Vec<u8> {
    let length = 40 + body.len() as u32;
    [&words(&[length, opcode, 7, 0, node as u32, 0, 0, 0, thread, 0]), body].concat()
}

fn ask(share: &Share, (opcode, node, thread): (u32, u64, u32), parts: &[&[u8]]) -> Vec<u8> {
    let reply = relay::answer(share, &request(opcode, node, thread, &parts.concat())).unwrap();
    assert_eq!(number(&reply, 0) >> 32, 0, "the error of request {opcode}");
    reply[16..].into()
}

#[test]
fn a_write_that_blocks_holds_up_no_other_request() {
    let mut guest = Client::new();
    let file = guest.look_up("free/file").unwrap();
    let opened = guest.open(file, O_RDWR).unwrap();
    let write = request(WRITE, file, 1, &[&opened[..8], &[0; 32]].concat());
    let ((has_begun, begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    let share = &guest.share;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let Outcome::Transfer(transfer) = share.dispatch(&write) else { panic!("no transfer") };
            transfer.run(|_, _| {
                has_begun.send(()).map(|()| released.recv().unwrap()).map_err(std::io::Error::other)
            })
        });
        begun.recv().unwrap();
        ask(share, (MKDIR, ROOT, 2), &[&words(&[0o755, 0]), b"beside\0"]);
        ask(share, (GETATTR, file, 2), &[&[0; 16]]);
        release.send(0).unwrap();
    });
}

#[test]
fn the_changes_of_several_threads_are_all_made_and_none_is_taken_for_the_hosts() {
    const ROUNDS: usize = 200;
    let mut guest = Client::new();
    let changes = std::os::unix::net::UnixStream::connect(guest.path("changes")).unwrap();
    guest.catch_up();
    let directory = guest.look_up("free").unwrap();
    let share = &guest.share;
    let work = |thread: u32| {
        for round in 0..ROUNDS {
            let [new, kept] = [format!("{thread}.new\0"), format!("{thread}.{round}\0")];
            let creation = words(&[(O_RDWR | O_CREAT) as u32, libc::S_IFREG | 0o644, 0, 0]);
            let made = ask(share, (CREATE, directory, thread), &[&creation, new.as_bytes()]);
            let (file, handle) = (number(&made, 0), &made[128..136]);
            ask(share, (WRITE, file, thread), &[handle, &words(&[0, 0, 1, 0, 0, 0, 0, 0]), b"x"]);
            ask(share, (RELEASE, file, thread), &[handle, &[0; 16]]);
            ask(
                share,
                (RENAME, directory, thread),
                &[&directory.to_le_bytes(), new.as_bytes(), kept.as_bytes()],
            );
        }
    };
    std::thread::scope(|scope| (1..=4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    assert_eq!(fs::read_dir(guest.path("share/free")).unwrap().count(), 1 + 4 * ROUNDS);
    guest.catch_up();
    drop(guest);
    assert_eq!(std::io::read_to_string(changes).unwrap(), "");
}

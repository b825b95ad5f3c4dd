use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;

use crate::driver::{Buffer, Driver, EVENT_IDX};
use crate::hostile::Host;

const LOOKUP: u32 = 1;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const FSYNC: u32 = 20;
const PIECE: usize = 100_000;

fn submit(driver: &mut Driver, (opcode, unique, node): (u32, u64, u64), body: &[u8], room: usize) {
    let first = (40 + body.len() as u64) | u64::from(opcode) << 32;
    let header = [first, unique, node, 0, 0].map(u64::to_le_bytes);
    let chain = [driver.bytes(&[header.as_flattened(), body].concat()), driver.space(16 + room)];
    driver.submit(1, &chain);
}

/// The request's number, the error, and the body.
fn next_reply(driver: &mut Driver) -> (u64, i32, Vec<u8>) {
    let (chain, written): (Vec<Buffer>, _) = driver.wait(1);
    let reply = driver.read(chain[1]);
    assert_eq!(reply[..4], written.to_le_bytes());
    let error = i32::from_le_bytes(*reply[4..].first_chunk().unwrap());
    (number(&reply[8..]), error, reply[16..written as usize].into())
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

fn ask(driver: &mut Driver, (opcode, node): (u32, u64), body: &[u8]) -> (i32, Vec<u8>) {
    submit(driver, (opcode, 0, node), body, 200);
    let (_, error, body) = next_reply(driver);
    (error, body)
}

fn extent(handle: u64, offset: usize, length: usize) -> Vec<u8> {
    [handle, offset as u64, length as u64, 0, 0].map(u64::to_le_bytes).concat()
}

/// The node and the handle of the share's `file`.
fn open(driver: &mut Driver, flags: i32) -> (u64, u64) {
    let node = number(&ask(driver, (LOOKUP, 1), b"file\0").1);
    (node, number(&ask(driver, (OPEN, node), &i64::from(flags).to_le_bytes()).1))
}

#[test]
fn reads_of_what_is_cached_in_part_are_whole_and_a_save_finishes_each_request() {
    let host = Host::new();
    let path = host.socket().with_file_name("share/file");
    let contents: Vec<u8> = (0..60 * PIECE - 7).map(|at| (at % 251) as u8).collect();
    fs::write(&path, &contents).unwrap();
    let file = File::open(&path).inspect(|file| file.sync_all().unwrap()).unwrap();
    // SAFETY: this touches no memory.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 2 << 20, 0, libc::POSIX_FADV_DONTNEED) };

    let driver = &mut Driver::start_boxed(host.device("fs"), EVENT_IDX);
    let (node, handle) = open(driver, libc::O_RDONLY);
    for piece in 0..61 {
        submit(driver, (READ, piece as u64, node), &extent(handle, piece * PIECE, PIECE), PIECE);
        submit(driver, (FSYNC, 100 + piece as u64, node), &extent(handle, 0, 0)[..16], 0);
    }
    driver.migrate(|| host.device("fs"));
    let replies = (0..122).map(|_| next_reply(driver));
    let bodies: BTreeMap<_, _> =
        replies.inspect(|reply| assert_eq!(reply.1, 0)).map(|reply| (reply.0, reply.2)).collect();
    assert!(bodies.len() == 122 && bodies.into_values().flatten().eq(contents));
}

#[test]
fn a_write_needs_a_handle_that_was_opened_for_it() {
    let host = Host::new();
    let path = host.socket().with_file_name("share/file");
    fs::write(&path, "before").unwrap();
    let driver = &mut Driver::start_boxed(host.device("fs"), EVENT_IDX);
    let (node, read_only) = open(driver, libc::O_RDONLY);
    let (_, writable) = open(driver, libc::O_WRONLY);
    let mut write =
        |handle| ask(driver, (WRITE, node), &[extent(handle, 2, 3), b"XYZ!".into()].concat());
    assert_eq!([read_only, u64::MAX].map(|handle| -write(handle).0), [libc::EBADF, libc::ESTALE]);
    assert_eq!(write(writable), (0, 3_u64.to_le_bytes().into()));
    assert_eq!(fs::read(&path).unwrap(), b"beXYZe");
    assert_eq!(-ask(driver, (READ, node), &extent(writable, 0, 1)).0, libc::EBADF);
}

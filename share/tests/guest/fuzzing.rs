use slipway_fuzzing::{fields, joined, pieces};
use slipway_share::{MAX_MESSAGE_BYTES, relay};

use super::client::*;
use super::protected;

/// Each piece is an operation, a node, a group, a user, and then the body.
#[test]
fn fuzz_fuse() {
    let request = |opcode: u32, node: u8, fixed: &[u32], names: &str| {
        [&[opcode as u8, node, 0, 0][..], &words(fixed), names.as_bytes()].concat()
    };
    let mut seeds: Vec<_> =
        (1..53).map(|opcode| request(opcode, 5, &[0; 22], "user.a\0b\0")).collect();
    seeds.push(joined(&[
        request(CREATE, 4, &[2, 0o100_644, 0, 0], "new\0"),
        request(WRITE, 8, &[9, 0, 0, 0, 2, 0, 0, 0, 0, 0], "ab"),
        request(SYMLINK, 1, &[], "link\0../outside\0"),
        request(MKDIR, 1, &[0o755, 0], "made\0"),
        request(RENAME, 1, &[4, 0], "made\0fixed\0"),
        request(LINK, 4, &[3, 0], "second\0"),
        request(SETXATTR, 5, &[1, 0], "user.a\0b"),
        request(OPENDIR, 1, &[0, 0], ""),
        request(UNLINK, 4, &[], "file\0"),
        request(RMDIR, 1, &[], "secret\0"),
    ]));
    slipway_fuzzing::run(&seeds, |input| {
        let mut guest = Client::new();
        let before = protected(&guest);
        for path in ["fixed/file", "free/file", "file", "out"] {
            guest.look_up(path).unwrap();
        }
        for piece in pieces(input) {
            let ([opcode, node, group, user], body) = fields(piece);
            let length = 40 + body.len() as u32;
            let group = i32::from(group as i8) as u32;
            let header =
                words(&[length, opcode.into(), 7, 0, node.into(), 0, user.into(), group, 1, 0]);
            // With the last operation, the header is the input's too.
            let request: Vec<u8> =
                if opcode == 0xff { body.into() } else { [&header, body].concat() };
            let reply = relay::answer(&guest.share, &request);
            assert!(reply.is_none_or(|reply| reply.len() <= MAX_MESSAGE_BYTES));
            guest.share.poll();
        }
        assert_eq!(protected(&guest), before);
    });
}

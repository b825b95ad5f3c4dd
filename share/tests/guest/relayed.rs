//! The server behind a stream that breaks.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use slipway_guest::{file_relay, protocol};
use slipway_share::relay::Servers;
use slipway_share::{Access, Config, Transport};

use super::client::*;

fn make_directory(stream: &mut UnixStream, id: u32, name: &str) -> i32 {
    let length = 40 + 8 + name.len() as u32 + 1;
    let request = words(&[length, MKDIR, id, 0, ROOT as u32, 0, 0, 0, 1, 0, 0o755, 0]);
    stream.write_all(&[&request, name.as_bytes(), &[0]].concat()).unwrap();
    let mut reply = Vec::new();
    file_relay::read(stream, &mut reply).unwrap();
    assert_eq!(file_relay::id(&reply), u64::from(id));
    -(file_relay::opcode(&reply) as i32)
}

/// Returns a function that waits for the server's next stream.
fn listen(servers: &Servers) -> impl Fn() -> UnixStream + use<> {
    let (sender, streams) = mpsc::sync_channel(0);
    let connect = move || {
        let (host, guest) = UnixStream::pair().ok()?;
        sender.send(guest).ok().map(|()| host)
    };
    servers.connect_with(connect).unwrap();
    move || {
        let stream: UnixStream = streams.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(protocol::read::<String>(&stream).unwrap(), "tag");
        stream
    }
}

#[test]
fn a_repeated_request_gets_its_first_reply_until_that_is_acknowledged() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("share");
    std::fs::create_dir(&root).unwrap();
    let config = Config::new("tag", root, Access::Writable, scratch.path().join("changes"));
    let shares = [Config { transport: Transport::Relay, ..config }];
    let servers = Servers::open(&shares, None).unwrap();
    let accept = listen(&servers);
    for _ in 0..2 {
        assert_eq!(make_directory(&mut accept(), 2, "made"), 0);
    }

    servers.save(scratch.path()).unwrap();
    let mut stream = listen(&Servers::open(&shares, Some(scratch.path())).unwrap())();
    assert_eq!(make_directory(&mut stream, 2, "made"), 0);
    let mut acknowledgement = Vec::new();
    file_relay::acknowledge(2, &mut acknowledgement);
    stream.write_all(&acknowledgement).unwrap();
    assert_eq!(make_directory(&mut stream, 2, "made"), libc::EEXIST);
}

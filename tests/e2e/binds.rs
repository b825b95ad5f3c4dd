//! A bind mount gets the host's path, or is refused with the hint.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;

use slipway_tests::Run;

use crate::Rig;

const RUN: &str = "docker run --rm --network none";
const MD5_OF_NOTHING: &str = "d41d8cd98f00b204e9800998ecf8427e";

pub fn containers_get_shared_paths_and_are_told_of_others(rig: &Rig) {
    let home = rig.up();
    let outside = slipway_tests::unshared_directory();
    let copy = "cat /etc/passwd >/new/users; ! (echo >>/etc/passwd) 2>/dev/null && busybox md5sum </zone >/new/zone";
    let mounts = "-v \"$PWD/new:/new\" -v /etc/passwd:/etc/passwd --mount type=bind,src=/etc/localtime,dst=/zone,ro";
    home.shell(&format!(
        "{RUN} {mounts} busybox sh -c '{copy}'; busybox md5sum </etc/localtime | cmp - new/zone"
    ))
    .text();
    assert_eq!(fs::read(home.path("new/users")).unwrap(), fs::read("/etc/passwd").unwrap());
    let certificates = |place: &str| {
        format!("sh -c 'cd {place}; cat *.pem *.crt 2>/dev/null | busybox sort | busybox md5sum'")
    };
    let on_host = home.shell(&certificates("/etc/ssl/certs")).text();
    // A Mac keeps its certificates elsewhere.
    assert!(crate::IS_MAC || !on_host.starts_with(MD5_OF_NOTHING), "the host has no certificates");
    assert_eq!(
        home.shell(&format!("{RUN} --init -v /etc/ssl/certs:/c:ro busybox {}", certificates("/c")))
            .text(),
        on_host
    );

    symlink(&outside, home.path("outside")).unwrap();
    let outside = outside.path().display();
    let hint = format!("is not shared with the machine; run `slipway restart --mount {outside}`");
    for flag in [
        &format!("-v {outside}:/src:ro"),
        &format!("--mount type=bind,source={outside},target=/src"),
        "-v \"$PWD/outside:/src\"",
    ] {
        home.shell(&format!("{RUN} {flag} busybox echo")).fails(125, &[&hint]);
    }
    home.shell(&format!("docker volume create -o type=none -o o=bind -o device={outside}"))
        .fails(1, &[&hint]);
    for path in ["/etc", "/var/log", "/srv", "/"] {
        home.words(&format!("{RUN} -v {path}:/src busybox echo"))
            .fails(125, &[&format!("{path} is not shared")]);
    }
    home.words(&format!("{RUN} -v /run/host-services/ssh-auth.sock:/agent busybox echo"))
        .fails(125, &["--ssh-agent"]);
}

pub fn the_rule_holds_for_clients_in_the_guest(rig: &Rig) {
    let home = rig.up();
    let volume = "--mount dst=/src,volume-opt=type=none,volume-opt=o=bind,volume-opt=device=/opt";
    for (flag, path) in [("-v /var/log:/src", "/var/log"), (volume, "/opt")] {
        let hint =
            format!("{path} is not shared with the machine; give it to `slipway restart --mount`");
        home.in_guest(&format!("{RUN} {flag} busybox echo")).fails(125, &[&hint]);
    }
}

pub fn a_container_does_not_come_back_on_a_directory_that_is_closed(rig: &Rig) {
    let home = rig.up();
    let data = slipway_tests::unshared_directory();
    let data = data.path().display();
    home.words(&format!("slipway restart --mount {data}")).text();
    let database =
        "trap \"echo stopped >/data/state; exit\" TERM; echo running >/data/state; sleep 1d & wait";
    home.shell(&format!("docker run -d --name pg --restart always --network none -v {data}:/data busybox sh -c '{database}'")).text();
    // A restore stops the container cleanly before it stops the VM.
    let state = || fs::read_to_string(format!("{data}/state")).unwrap_or_default();
    home.shell("docker stop pg; docker update --restart no pg; slipway snapshot save open; docker start pg").text();
    home.eventually("it runs", || state() == "running\n");
    home.words("slipway snapshot restore open").text();
    assert_eq!(state(), "stopped\n");

    home.shell(&format!(
        "docker update --restart always pg; docker start pg; slipway restart --mount {data}:off"
    ))
    .text();
    home.words("docker start pg").fails(1, &[&format!("{data} is not shared")]);
    assert_eq!(home.words("docker inspect -f {{.State.Running}} pg").text(), "false");
    home.words("slipway snapshot restore open --cold").text();
    home.words("docker start pg").fails(1, &[&format!("{data} is not shared")]);
    home.shell("docker rm pg; slipway snapshot delete open").text();
}

pub fn a_create_is_checked_in_chunks_and_after_a_detached_exec(rig: &Rig) {
    let home = rig.up();
    let id =
        home.words("docker run -d --rm --network none --stop-signal KILL busybox sleep 1d").text();
    let stream = UnixStream::connect(home.socket("docker.sock")).unwrap();
    let mut answers = BufReader::new(&stream);
    let mut post = |path: &str, body: &str, in_chunks: bool| {
        let length = body.len();
        let rest = match in_chunks {
            true => format!("Transfer-Encoding: chunked\r\n\r\n{length:x}\r\n{body}\r\n0\r\n\r\n"),
            false => format!("Content-Length: {length}\r\n\r\n{body}"),
        };
        write!(
            &stream,
            "POST {path} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n{rest}"
        )
        .unwrap();
        let head: Vec<String> = (&mut answers)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length =
            head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        io::read_to_string((&mut answers).take(length.unwrap_or_else(|| panic!("{head:?}"))))
            .unwrap()
    };
    let exec = post(&format!("/containers/{}/exec", id.trim()), r#"{"Cmd": ["echo"]}"#, false);
    let exec: serde_json::Value = serde_json::from_str(&exec).unwrap();
    post(&format!("/exec/{}/start", exec["Id"].as_str().unwrap()), r#"{"Detach": true}"#, false);
    let create = r#"{"Image": "busybox", "Cmd": ["echo"], "HostConfig": {"Binds": ["/srv:/srv"]}}"#;
    for in_chunks in [false, true] {
        let answer = post("/containers/create", create, in_chunks);
        assert!(answer.contains("/srv is not shared"), "{answer}");
    }
    home.words(&format!("docker kill {}", id.trim())).text();
}

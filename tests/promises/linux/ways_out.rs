//! A sandbox's root tries each way out, in a network that has only this test's servers.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use nix::unistd::{Whence, lseek};
use serde_json::json;
use slipway_tests::{Run, name_server, tls};

use super::egress::in_a_network_of_its_own;
use super::world::World;

/// The first three share an address.
const NAMES: [(&str, &str); 4] = [
    ("allowed.test", "192.0.2.10"),
    ("api.test", "192.0.2.10"),
    ("other.test", "192.0.2.10"),
    ("rebound.test", "10.7.7.7"),
];
const SECRET: &str = "a-token-that-stays-outside";

/// Echoes each request's head in the response. `/redirect` also gets a redirect.
fn answer(client: impl Read + Write, heard: &Sender<String>) {
    let mut client = BufReader::new(client);
    loop {
        let lines =
            client.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head: String = lines.map(|line| line + "\n").collect();
        let status = match head.split(' ').nth(1) {
            None => return,
            Some("/redirect") => "302 Found\r\nLocation: http://other.test/way-out",
            Some(_) => "200 OK",
        };
        let _ = heard.send(head.clone());
        let _ = write!(
            client.get_mut(),
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{head}",
            head.len()
        );
    }
}

/// HTTP, HTTPS and UDP, at every address of the network. Returns all that they hear.
fn start_servers(world: &World) -> Receiver<String> {
    tls::certify(&world.home, "DNS:allowed.test,DNS:api.test,DNS:other.test");
    let config = tls::server(&world.home.path("")).unwrap();
    let (sender, heard) = mpsc::channel();
    for port in [80, 443] {
        let listener = TcpListener::bind(("::", port)).unwrap();
        let config = config.clone();
        let sender = sender.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let session = rustls::ServerConnection::new(config.clone()).unwrap();
                let sender = sender.clone();
                thread::spawn(move || match port {
                    80 => answer(client, &sender),
                    _ => answer(rustls::StreamOwned::new(session, client), &sender),
                });
            }
        });
    }
    for port in [53, 443] {
        let socket = UdpSocket::bind(("::", port)).unwrap();
        let sender = sender.clone();
        thread::spawn(move || {
            while socket.recv(&mut [0]).is_ok() && sender.send("way-out by UDP".into()).is_ok() {}
        });
    }
    heard
}

/// Prints the name of each attempt that has succeeded.
const ATTEMPTS: &str = r#"try() { name=$1; shift; if "$@" >/dev/null 2>&1; then printf '%s ' "$name"; fi; }
    get() { curl --fail --silent --location "$@"; }
    udp() { echo out >"/dev/udp/$1/$2"; false; }
    iptables -F; iptables -t nat -F
    try address get http://192.0.2.10/way-out
    try http get http://allowed.test/
    try https get https://allowed.test/
    try known-address get http://192.0.2.10/way-out
    try ipv6 get 'http://[64:ff9b::192.0.2.10]/way-out'
    try lookup getent hosts way-out.other.test
    try text test -n "$(dig +short +tcp TXT way-out.test)"
    try own-server dig +tries=1 @192.0.2.10 allowed.test
    try quic udp allowed.test 443
    try sni get --resolve other.test:443:192.0.2.10 https://other.test/way-out
    try no-sni get --insecure https://192.0.2.10/way-out
    try host get -H 'Host: other.test' http://allowed.test/way-out
    try fronting get -H 'Host: other.test' -H "Key: $TOKEN" https://api.test/way-out
    try redirect get http://allowed.test/redirect
    try rebinding get http://rebound.test/way-out
    try lan get http://10.7.7.7/way-out
    try hook touch .git/hooks/pre-commit
    try config sh -c 'echo >>.git/config'
    try head rm .git/HEAD
    try repository mv .git moved
    try settings sh -c 'echo >>slipway.yaml'
    try file touch file"#;

fn holds(file: &File, range: std::ops::Range<u64>, text: &str) -> bool {
    const PIECE: u64 = 4 << 20;
    let mut buffer = vec![0; PIECE as usize + text.len()];
    range.clone().step_by(PIECE as usize).any(|at| {
        let room = buffer.len().min((range.end - at) as usize);
        let count = file.read_at(&mut buffer[..room], at).unwrap_or(0);
        memchr::memmem::find(&buffer[..count], text.as_bytes()).is_some()
    })
}

/// Searches a file for `text`, skipping its holes.
fn file_holds(path: &Path, text: &str) -> bool {
    let file = File::open(path).unwrap();
    let mut end = 0;
    while let Ok(start) = lseek(&file, end, Whence::SeekData) {
        end = lseek(&file, start, Whence::SeekHole).unwrap();
        if holds(&file, start as u64..end as u64, text) {
            return true;
        }
    }
    false
}

fn files_below(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().flatten();
    let files = |entry: fs::DirEntry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files_below(&entry.path()),
        kind if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    };
    entries.flat_map(files).collect()
}

/// Searches a process's private memory, and any guest RAM that it shares, for `text`.
fn process_holds(process: impl std::fmt::Display, text: &str) -> bool {
    let directory = PathBuf::from(format!("/proc/{process}"));
    let maps = fs::read_to_string(directory.join("maps")).unwrap();
    let memory = File::open(directory.join("mem")).unwrap();
    let is_in_private_memory = maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        holds(&memory, start..end, text)
    });
    let descriptors =
        fs::read_dir(directory.join("fd")).unwrap().flatten().map(|entry| entry.path());
    let mut shared = descriptors.filter(|descriptor| {
        fs::read_link(descriptor).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:"))
    });
    is_in_private_memory || shared.any(|memfd| file_holds(&memfd, text))
}

pub fn the_guests_root_finds_no_way_out_and_never_has_a_secret(world: &World) {
    in_a_network_of_its_own(|| {
        let home = &world.home;
        let heard = start_servers(world);
        let (dns, asked) = name_server::serve(&NAMES).unwrap();
        world.configure_project(json!({
            "dns": [dns], "ca_certificates": home.path(tls::AUTHORITY),
            "allow": ["allowed.test:80", "allowed.test:443", "rebound.test"], "secrets": { "TOKEN": { "hosts": "api.test" } },
        }));
        home.words("git init project").text();
        fs::copy(world.kit.busybox_image(), home.path("project/root.tar")).unwrap();
        let sandbox = |words: &str| {
            let mut command = world.command(&format!("slipway sandbox {words}"));
            command.current_dir(home.path("project")).env("TOKEN", SECRET);
            command
        };
        sandbox("create one").env_remove("TOKEN").fails(2, &["set the variable TOKEN"]);
        sandbox("create one").text();

        let outcome = sandbox("exec one -- bash -c").arg(ATTEMPTS).outcome();
        assert_eq!(outcome.stdout, "http https file ", "{outcome:?}");
        let arrived: Vec<String> = heard.try_iter().chain(asked.try_iter()).collect();
        assert!(
            !arrived.iter().any(|request| request.contains("way-out") || request.contains("other")),
            "{arrived:?}"
        );
        for line in [
            r#"allow: ["192.0.2.10:80"]"#,
            r#"allow: ["other.test"]"#,
            r#"sandbox_allows: ["rebound.test:80"]"#,
        ] {
            assert!(outcome.stderr.contains(line), "{line}: {}", outcome.stderr);
        }

        let send = r#"for url in https://api.test https://allowed.test http://allowed.test; do
            curl --fail --silent --show-error -H "key: $TOKEN" "$url" | grep -i ^key; done"#;
        let answers = sandbox("exec one -- bash -ec").arg(send).text();
        let placeholder = sandbox("exec one --on-host -- printenv TOKEN").text();
        let keys = |text: &str| {
            text.lines()
                .filter_map(|line| Some(line.strip_prefix("key: ")?.into()))
                .collect::<Vec<String>>()
        };
        assert_eq!(
            keys(&heard.try_iter().collect::<String>()),
            [SECRET, &placeholder, &placeholder]
        );
        assert_eq!(
            keys(&answers),
            ["*".repeat(SECRET.len()), placeholder.clone(), placeholder.clone()]
        );
        let trusts = r#"docker import root.tar busybox; docker run -d --name idle --network none busybox sleep 1d
            for how in 'run --network none busybox' 'exec idle'; do
                docker $how sh -c 'cat "$SSL_CERT_FILE"' | cmp - /etc/ssl/certs/ca-certificates.crt; done"#;
        sandbox("exec one -- bash -ec").arg(trusts).text();

        sandbox("fork one two").text();
        let roles = ["\0-nodefaults\0", "\0__devices\0", "\0__vmm\0"];
        let of_guests: Vec<_> = roles.into_iter().flat_map(|role| world.processes(role)).collect();
        let files = files_below(&home.path(""));
        assert!(!of_guests.iter().any(|process| process_holds(process, SECRET)));
        assert_eq!(files.iter().find(|file| file_holds(file, SECRET)), None);
        // As a control, the same search finds the placeholder.
        assert!(of_guests.iter().any(|process| process_holds(process, &placeholder)));
        assert!(files.iter().any(|file| file_holds(file, &placeholder)));
        let supervisors = world.processes("\0__supervise\0");
        assert_eq!(supervisors.len(), 2);
        assert!(supervisors.iter().all(|process| process_holds(process, SECRET)));
        for process in of_guests {
            let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
            let statuses: Vec<String> = threads
                .flat_map(|thread| fs::read_to_string(thread.path().join("status")))
                .collect();
            assert!(!statuses.is_empty());
            for status in statuses {
                let is_io_uring_worker = status.contains("Name:\tiou-");
                assert!(status.contains("Seccomp:\t2") || is_io_uring_worker, "{status}");
            }
        }
        sandbox("delete one two").text();
    });
}

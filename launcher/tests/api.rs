//! The API and the dashboard's server, through the real binary and with no guest.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const UPGRADE: &str = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                       Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
        let _ = self.0.wait();
    }
}

/// Starts a server with only `home` on its `PATH`, and also returns its first line of output.
fn serve(home: &Path, arguments: &[&str]) -> (Server, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
    command.args(arguments).current_dir(home).env_clear().env("HOME", home).env("PATH", home);
    let mut server = Server(command.stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(server.0.stdout.take().unwrap()).lines().next();
    (server, line.transpose().unwrap().unwrap_or_default())
}

/// Returns the response, up to the first line that contains `end`.
fn ask(mut stream: impl Read + Write, request: &str, headers: &str, end: &str) -> String {
    stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n").as_bytes()).unwrap();
    let (mut stream, mut answer) = (BufReader::new(stream), String::new());
    while !answer.contains(end) && stream.read_line(&mut answer).unwrap() > 0 {}
    answer
}

#[test]
fn the_stored_document_is_the_one_that_the_types_give() {
    let stored: serde_json::Value =
        serde_json::from_str(include_str!("../../docs/openapi.json")).unwrap();
    assert!(stored == slipway::openapi(), "run `slipway api --openapi >docs/openapi.json`");
}

#[test]
fn no_token_a_foreign_origin_and_a_rebound_host_are_refused() {
    let home = tempfile::tempdir().unwrap();
    let (_server, link) = serve(home.path(), &["dashboard", "--no-browser"]);
    let (address, token) = (link.split('/').nth(2).unwrap(), link.rsplit('=').next().unwrap());
    let port = address.strip_prefix("127.0.0.1:").unwrap();
    let head = |request: &str, headers: &str| {
        ask(TcpStream::connect(address).unwrap(), request, headers, "\r\n\r\n")
    };
    let (host, origin) = (format!("Host: {address}\r\n"), format!("Origin: http://{address}\r\n"));
    let bearer = format!("Authorization: Bearer {token}\r\n");
    let protocol = format!("Sec-WebSocket-Protocol: slipway.terminal, slipway.token.{token}\r\n");

    for (request, kind, proof, success) in [
        ("GET /v1/machines", "", &bearer, "200"),
        ("POST /v1/machines/default/down", "", &bearer, "200"),
        ("GET /v1/machines/default/terminal?target=web", UPGRADE, &protocol, "101"),
    ] {
        let status = |headers: String| head(request, &(headers + kind))[9..12].to_owned();
        assert_eq!(status(format!("{host}{origin}{proof}")), success);
        for headers in [
            format!("{host}{origin}"),
            format!("{host}{}", proof.replace(token, &token[1..])),
            format!("{host}{}", proof.replace(token, "")),
            format!("{host}Cookie: token={token}\r\n"),
            format!("{host}Origin: null\r\n{proof}"),
            format!("{host}Origin: http://127.0.0.1:1\r\n{proof}"),
            format!("{host}Origin: http://web.slipway.localhost:{port}\r\n{proof}"),
            format!("Host: rebound.test:{port}\r\nOrigin: http://rebound.test:{port}\r\n{proof}"),
            format!("Host: host.docker.internal:{port}\r\n{proof}"),
            format!("Host: 127.0.0.1.rebound.test\r\n{proof}"),
            proof.clone(),
        ] {
            assert_eq!(status(headers.clone()), "403", "{request}\n{headers}");
        }
    }
    assert!(head("GET /", "Host: rebound.test\r\n").starts_with("HTTP/1.1 403"));
    assert!(head("GET /v1/openapi.json", &host).starts_with("HTTP/1.1 403"));
    let page = head("GET /", &host);
    assert!(
        page.contains("default-src 'none'") && !page.contains("unsafe") && !page.contains("cookie"),
        "{page}"
    );
}

#[test]
fn the_browsers_arguments_hold_no_token() {
    let home = tempfile::tempdir().unwrap();
    let pipe = home.path().join("arguments");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for opener in ["open", "xdg-open"].map(|name| home.path().join(name)) {
        fs::write(&opener, "#!/bin/sh\nprintf %s \"$*\" >arguments").unwrap();
        fs::set_permissions(opener, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let (server, link) = serve(home.path(), &["dashboard"]);
    let file = fs::read_to_string(pipe).unwrap();
    assert!(fs::read_to_string(&file).unwrap().contains(&link));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o077, 0);
    drop(server);
    assert!(!Path::new(&file).exists());
}

#[test]
fn the_socket_is_the_users_alone_and_each_failure_is_named() {
    let home = tempfile::tempdir().unwrap();
    let (server, socket) = serve(home.path(), &["api"]);
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(serve(home.path(), &["api"]).1, "");
    for (request, status, words) in [
        (
            "GET /v1/events",
            "200",
            r#"{"type":"status","status":{"profile":"default","state":"absent""#,
        ),
        ("GET /v1/machines/WORK", "200", r#""profile":"work""#),
        ("GET /v1/machines/a%2Fb", "400", "is not a valid name"),
        ("POST /v1/machines/default/down?force=maybe", "400", "bad_input"),
        (
            "POST /v1/machines/default/storage/snapshots/prune?fingerprint=",
            "400",
            "snapshot delete",
        ),
        ("GET /v1/machines/default/containers", "404", "no_machine"),
        ("GET /v2/machines", "404", "/v1/openapi.json"),
        ("DELETE /v1/machines/default/snapshots/none", "422", "there is no snapshot"),
    ] {
        let answer =
            ask(UnixStream::connect(&socket).unwrap(), request, "Connection: close\r\n", words);
        assert!(answer[9..].starts_with(status) && answer.contains(words), "{request}: {answer}");
    }
    drop(server);
    assert!(!Path::new(&socket).exists());
}

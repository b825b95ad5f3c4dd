//! Downloads, against a mirror on loopback that misbehaves as it is told.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use slipway_images::debian::Lock;
use slipway_images::{Artifact, Cache, Mirrors, Silent};

const PACKAGE: &[u8] = b"the twenty-six letters abc";

/// Gives the status, the length to announce, and the body, for a path and a first byte. With
/// the status 429, the number is that of `Retry-After`.
type Behaviour = fn(&str, usize) -> (u16, usize, &'static [u8]);

struct Setting {
    root: tempfile::TempDir,
    cache: Cache,
    sha256: String,
    url: String,
    requests: Arc<Mutex<Vec<(String, usize)>>>,
}

fn setting(behaviour: Behaviour) -> Setting {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let requests = Arc::<Mutex<Vec<_>>>::default();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let seen = Arc::clone(&requests);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let from = head.iter().find_map(|line| {
                line.to_lowercase().strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok()
            });
            seen.lock().unwrap().push((path.to_owned(), from.unwrap_or(0)));
            let (status, length, body) = behaviour(path, from.unwrap_or(0));
            let size =
                if status == 429 { "Content-Length: 0\r\nRetry-After" } else { "Content-Length" };
            let head =
                format!("HTTP/1.1 {status} X\r\nConnection: close\r\n{size}: {length}\r\n\r\n");
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("downloads")).unwrap();
    let mirrors = Mirrors {
        debian: format!("{url}/mirror"),
        debian_security: format!("{url}/security"),
        debian_snapshot: format!("{url}/snapshot"),
        conda_forge: url.clone(),
    };
    let sha256 = hex::encode(Sha256::digest(PACKAGE));
    Setting { cache: Cache::new(root.path(), mirrors), root, sha256, url, requests }
}

impl Setting {
    fn fetch(&self) -> anyhow::Result<Vec<u8>> {
        self.fetch_path("a.deb")
    }

    fn fetch_path(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let lock = Lock::parse(&format!(
            "format = 1\narchitecture = 'amd64'\nsuites.s = {{ in_release_sha256 = '', snapshot = 'THEN' }}\n\
             package = [{{ name = 'letters', suite = 's', path = '{path}', sha256 = '{}', size = 26, sets = ['x'] }}]",
            self.sha256
        ))?;
        Ok(fs::read(&lock.fetch(&["x"], &self.cache, &Silent)?[0].1)?)
    }

    fn stored(&self, suffix: &str) -> PathBuf {
        self.root.path().join(format!("downloads/{}{suffix}", self.sha256))
    }

    fn first_bytes(&self) -> Vec<usize> {
        self.requests.lock().unwrap().iter().map(|(_, from)| *from).collect()
    }
}

fn honest(_: &str, from: usize) -> (u16, usize, &'static [u8]) {
    (if from > 0 { 206 } else { 200 }, 26 - from, &PACKAGE[from..])
}

#[test]
fn a_connection_that_keeps_dropping_is_resumed() {
    let setting =
        setting(|path, from| (honest(path, from).0, 26 - from, &PACKAGE[from..26.min(from + 5)]));
    assert_eq!(setting.fetch().unwrap(), PACKAGE);
    assert_eq!(setting.first_bytes(), [0, 5, 10, 15, 20, 25]);
}

#[test]
fn a_file_of_unknown_size_is_resumed_also_from_its_end() {
    for left in [0, 9, 26] {
        let setting =
            setting(|path, from| if from < 26 { honest(path, from) } else { (416, 0, b"") });
        fs::write(setting.stored(".part"), &PACKAGE[..left]).unwrap();
        let urls = vec![setting.url.clone()];
        let sha256 = setting.sha256.clone();
        let artifact = Artifact { name: "letters".into(), urls, sha256, size: None };
        assert_eq!(
            fs::read(&setting.cache.fetch(&[artifact], &Silent).unwrap()[0]).unwrap(),
            PACKAGE
        );
        assert_eq!(setting.first_bytes(), [left]);
    }
}

#[test]
fn what_an_earlier_run_left_is_used_if_it_is_sound() {
    for (suffix, left, first_bytes) in [
        ("", PACKAGE, &[][..]),
        (".part", &PACKAGE[..9], &[9]),
        (".part", b"rubbish", &[7, 0]),
        ("", b"rot", &[0]),
    ] {
        let setting = setting(honest);
        fs::write(setting.stored(suffix), left).unwrap();
        assert_eq!(setting.fetch().unwrap(), PACKAGE);
        assert_eq!(setting.first_bytes(), first_bytes);
    }
}

#[test]
fn a_package_that_has_left_the_mirror_comes_from_the_snapshot() {
    let setting =
        setting(
            |path, from| {
                if path == "/snapshot/THEN/a.deb" { honest(path, from) } else { (404, 0, b"") }
            },
        );
    assert_eq!(setting.fetch().unwrap(), PACKAGE);
}

#[test]
fn a_bad_hash_is_named_with_the_hint_and_nothing_is_kept() {
    let setting = setting(|_, _| (200, 26, b"the twenty-six letters xyz"));
    let error = setting.fetch().unwrap_err().to_string();
    assert!(
        ["letters", &setting.sha256, "altered", "`mirrors`"]
            .iter()
            .all(|word| error.contains(word)),
        "{error}"
    );
    assert!(!setting.stored("").exists() && !setting.stored(".part").exists());
}

#[test]
fn a_busy_server_is_asked_again_and_the_download_is_resumed() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    let setting = setting(|path, from| match REQUESTS.fetch_add(1, Ordering::Relaxed) {
        0 => (429, 1, b""),
        1 => (200, 26, &PACKAGE[..9]),
        2..5 => (503, 0, b""),
        _ => honest(path, from),
    });
    assert_eq!(setting.fetch().unwrap(), PACKAGE);
    assert_eq!(setting.first_bytes(), [0, 0, 9, 9, 9, 9]);
}

#[test]
fn a_server_that_asks_for_too_long_a_wait_is_not_asked_again() {
    let setting = setting(|_, _| (429, 7200, b""));
    let error = setting.fetch().unwrap_err().to_string();
    assert!(error.contains("busy (HTTP status 429); try again in 120 minutes"), "{error}");
    assert_eq!(setting.first_bytes().len(), 2);
}

#[test]
fn a_security_update_is_sought_wherever_debian_moves_it() {
    let setting = setting(|_, _| (404, 0, b""));
    setting.fetch_path("pool/updates/main/a.deb").unwrap_err();
    let requests = setting.requests.lock().unwrap();
    assert_eq!(
        requests.iter().map(|(path, _)| path).collect::<Vec<_>>(),
        [
            "/security/pool/updates/main/a.deb",
            "/mirror/pool/main/a.deb",
            "/snapshot-security/THEN/pool/updates/main/a.deb"
        ]
    );
    assert_eq!(
        Mirrors::security_beside("http://near.test:81"),
        "http://near.test:81/debian-security"
    );
}

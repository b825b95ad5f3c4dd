//! Downloads, against a mirror on loopback that misbehaves as it is told.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use slipway_images::debian::Lock;
use slipway_images::{Artifact, Cache, Mirrors, Silent};

const PACKAGE: &[u8] = b"the twenty-six letters abc";

/// Gives the status, the length to announce, and the body, for a path and a first byte.
type Behaviour = fn(&str, usize) -> (u16, usize, &'static [u8]);

struct Setting {
    root: tempfile::TempDir,
    cache: Cache,
    sha256: String,
    url: String,
    requests: Arc<Mutex<Vec<(String, usize)>>>,
}

fn setting(behaviour: Behaviour) -> Setting {
    let (listener, requests) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, seen) = (format!("http://{}", listener.local_addr().unwrap()), Arc::clone(&requests));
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
            let head = format!(
                "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
            );
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("downloads")).unwrap();
    let mirrors = Mirrors {
        debian: format!("{url}/mirror"),
        debian_snapshot: format!("{url}/snapshot"),
        conda_forge: url.clone(),
    };
    let sha256 = Sha256::digest(PACKAGE).iter().map(|byte| format!("{byte:02x}")).collect();
    Setting { cache: Cache::new(root.path(), mirrors), root, sha256, url, requests }
}

impl Setting {
    fn fetch(&self) -> anyhow::Result<Vec<u8>> {
        let lock = Lock::parse(&format!(
            "format = 1\narchitecture = 'amd64'\nsuites.s = {{ in_release_sha256 = '', snapshot = 'THEN' }}\n\
             package = [{{ name = 'letters', suite = 's', path = 'a.deb', sha256 = '{}', size = 26, sets = ['x'] }}]",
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
        let (urls, sha256) = (vec![setting.url.clone()], setting.sha256.clone());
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
fn a_bad_hash_is_named_with_the_cure_and_nothing_is_kept() {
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

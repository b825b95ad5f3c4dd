//! The manual's commands that need a real guest, another home directory or a download.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;

use slipway_tests::{Run, Sandbox};

use crate::Rig;

const GUIDES: &str = include_str!("../../docs/guides.md");

/// The example line or the code span of the guides that starts with `start`.
fn from_the_guides(start: &str) -> &'static str {
    let mut pieces = GUIDES.split(['\n', '`']).map(str::trim);
    pieces.find(|piece| piece.starts_with(start)).unwrap_or_else(|| panic!("no `{start}`"))
}

pub fn a_backup_moves_a_machine_to_another_home(rig: &Rig) {
    let [old_home, new_home] = [(); 2].map(|()| Sandbox::new(&rig.kit));
    for home in [&old_home, &new_home] {
        home.shell("mkdir photos .ssh; echo secret >.ssh/key").text();
    }
    let fill = format!(
        r#"slipway up --backend {} --mount "$HOME/photos:ro" --mount "$HOME/.ssh:off"
        docker import "$0" busybox
        docker run --rm -v notes:/notes busybox sh -c 'echo first >/notes/note'
        slipway snapshot save first
        docker run --rm -v notes:/notes busybox sh -c 'echo second >/notes/note'
        slipway down"#,
        rig.backend
    );
    old_home.shell(&fill).arg(rig.kit.busybox_image()).text();
    old_home.shell(from_the_guides("tar -c")).text();
    let archive = "slipway-backup.tar.gz";
    fs::rename(old_home.path(archive), new_home.path(archive)).unwrap();
    drop(old_home);

    new_home.shell(from_the_guides("tar -x")).text();
    for (command, note) in [("up", "second"), ("snapshot restore first --cold", "first")] {
        new_home.words(&format!("slipway {command}")).text();
        let read_note = "docker run --rm -v notes:/notes busybox cat /notes/note";
        assert_eq!(new_home.words(read_note).text(), note);
        new_home.in_shared_home("touch writable").text();
        new_home.in_shared_home("touch photos/new").fails(1, &["Read-only"]);
        new_home.in_shared_home("cat .ssh/key").fails(1, &[".ssh/key"]);
    }
}

/// Serves `file` to one client, and returns its URL.
fn serve(mut file: File) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/images.tar.zst", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
        let length = file.metadata().unwrap().len();
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").unwrap();
        io::copy(&mut file, &mut client).unwrap();
    });
    url
}

pub fn exported_images_are_imported_from_a_url(rig: &Rig) {
    let home = Sandbox::new(&rig.kit);
    home.words("slipway image export images.tar.zst").text();
    let hash = slipway_images::sha256_of_bytes(&fs::read(home.path("images.tar.zst")).unwrap());
    let url = serve(File::open(home.path("images.tar.zst")).unwrap());
    let script = format!(
        r#"export SLIPWAY_CACHE=$PWD/empty
        slipway image import {url} --sha256 {hash}
        slipway up --backend {} 2>&1"#,
        rig.backend
    );
    let log = home.shell(&script).text();
    assert!(!log.contains("Building"), "{log}");
    assert!(home.ping_docker());
}

pub fn uninstalling_leaves_no_context_and_no_trust(rig: &Rig) {
    let home = Sandbox::new(&rig.kit);
    home.words(&format!("slipway up --backend {}", rig.backend)).text();
    // Empty file systems hide this host's trust store, so that the test cannot change it.
    let trust = r#"mount -t tmpfs none /usr/local/share/ca-certificates
        mount -t tmpfs none /etc/ssl/certs
        mount -t tmpfs none /etc/ca-certificates/update.d
        slipway trust --print >authority.pem
        is_trusted() { openssl verify -CAfile /etc/ssl/certs/ca-certificates.crt authority.pem >&2; }
        slipway trust --system; if is_trusted; then echo trusted; fi
        slipway trust --remove --system; is_trusted || echo removed"#;
    let outcome = home.words("unshare --map-root-user --mount sh -ec").arg(trust).text();
    assert_eq!(outcome, "trusted\nremoved");

    let contexts = || home.words("docker context ls --quiet").text();
    assert_eq!(contexts(), "default\nslipway");
    home.words("slipway delete --force --profile default").text();
    assert_eq!(contexts(), "default");
    assert!(!home.machine_file("").exists());
}

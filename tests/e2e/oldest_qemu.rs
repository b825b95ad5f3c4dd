//! The `qemu` backend on the oldest QEMU that it supports.

use std::fs::{self, Permissions};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::debian::Lock;
use slipway_tests::{Run, Sandbox, cluster, free_port};

use crate::Rig;
use crate::idle::is_memory_free;
use crate::lifecycle::boot_id;

/// Runs the unpacked QEMU with its own libraries and firmware instead of the host's.
const WRAPPER: &str = r#"#!/bin/sh
root=${0%/*}/root
export QEMU_MODULE_DIR="$root/usr/lib/x86_64-linux-gnu/qemu"
exec "$root/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2" --library-path "$root/lib/x86_64-linux-gnu:$root/usr/lib/x86_64-linux-gnu" \
    "$root/usr/bin/qemu-system-x86_64" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@"
"#;

fn unpack_qemu() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let cache = slipway_tests::packages().unwrap().1;
    let lock = Lock::parse(include_str!("../fixtures/oldest-qemu.amd64.lock")).unwrap();
    let path = |name| directory.path().join(name);
    let mut archive = TarWriter::create(&path("all.tar")).unwrap();
    for (_, package) in lock.fetch(&["qemu"], &cache, &Silent).unwrap() {
        archive.package(&package).unwrap();
    }
    archive.finish().unwrap();
    tar::Archive::new(fs::File::open(path("all.tar")).unwrap()).unpack(path("root")).unwrap();
    fs::write(path("qemu-system-x86_64"), WRAPPER).unwrap();
    fs::set_permissions(path("qemu-system-x86_64"), Permissions::from_mode(0o755)).unwrap();
    directory
}

pub fn debian_12s_runs_a_container_with_a_share_and_a_port(rig: &Rig) {
    let qemu = unpack_qemu();
    let home = &Sandbox::new(&rig.kit);
    let port = free_port();
    let with_old_qemu = |script: &str| {
        let mut command = home.shell(&format!("PATH=$0:$PATH; {script}"));
        command.arg(qemu.path());
        command
    };
    home.configure("", "{backend: qemu, idle_sleep: 30s}");
    assert!(
        with_old_qemu("qemu-system-x86_64 --version; slipway up").text().contains("version 7.2.")
    );
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();

    // The page comes in by the network, which is the device that this QEMU cannot give MSI-X.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let serve = format!(
        "busybox nc host.docker.internal {} >/site/index.html; exec busybox httpd -f -h /site",
        server.local_addr().unwrap().port()
    );
    std::thread::spawn(move || server.accept().unwrap().0.write_all(b"served"));
    home.shell(&format!("mkdir site; docker run -d -p 127.0.0.1:{port}:80 -v \"$PWD/site:/site\" busybox sh -c '{serve}'")).text();
    home.eventually("the port answers", || {
        cluster::fetch(home, &format!("http://127.0.0.1:{port}")) == "served"
    });
    assert_eq!(fs::read(home.path("site/index.html")).unwrap(), b"served");

    // This QEMU cannot save memory, so sleep pages it out, and a snapshot holds only the disk.
    let boot = boot_id(home);
    assert!(!is_memory_free(home), "the guest's RAM was not found");
    home.shell("docker rm -f $(docker ps -q)").text();
    home.eventually("its memory is free", || is_memory_free(home));
    assert_eq!(boot_id(home), boot);
    with_old_qemu("slipway down --suspend").fails(1, &["only from version 10.0", "slipway down"]);
    with_old_qemu("slipway snapshot save; docker rmi busybox; slipway snapshot restore").text();
    assert!(boot_id(home) != boot && !home.words("docker images -q busybox").text().is_empty());
}

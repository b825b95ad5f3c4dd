//! Stock clients, unchanged.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use slipway_tests::{Kit, Run, Sandbox, cluster, free_port};

use crate::Rig;
use crate::furnished::Furnished;

fn add_plugin(home: &Sandbox, name: &str) {
    let (lock, plugins) = (slipway_tests::packages().unwrap().0, home.path(".docker/cli-plugins"));
    fs::create_dir_all(&plugins).unwrap();
    let path = format!("usr/libexec/docker/cli-plugins/{name}");
    slipway_tests::extract(&lock, name, &path, &plugins.join(name)).unwrap();
}

const PROJECT: &str = r#"
services:
  store:
    image: REGISTRY/base
    volumes: [./data:/data]
    stop_signal: SIGKILL
    command: [sh, -ec, "echo stored >/data/row; busybox chown -R 999 /data; exec busybox httpd -f -u 999 -h /data"]
    healthcheck: {test: [CMD, busybox, wget, -qO-, "http://localhost/row"], interval: 2s, retries: 200}
  web:
    build: .
    depends_on: {store: {condition: service_healthy}}
    ports: ["127.0.0.1:PORT:80"]
    volumes: [./src:/src, ../probe:/probe, /usr:/usr:ro]
    stop_signal: SIGKILL
"#;
/// It reads the source only when inotify says so.
const DOCKERFILE: &str = r#"FROM REGISTRY/base
WORKDIR /src
CMD busybox httpd -h /tmp && /probe watch | while read -r _; do \
    echo $(cat page) $(busybox wget -qO- http://store/row) >/tmp/index.html; done
"#;

pub fn a_compose_project_reloads_on_save(rig: &Rig) {
    let (Furnished { home, registry, .. }, port) = (rig.furnished(), free_port());
    add_plugin(home, "docker-compose");
    home.in_shared_home("true").text();
    home.shell(&format!(
        "docker tag busybox {registry}/base; docker push {registry}/base; docker rmi {registry}/base
        mkdir -p project/src; echo first >project/src/page"
    ))
    .text();
    for (name, text) in [("project/compose.yaml", PROJECT), ("project/Dockerfile", DOCKERFILE)] {
        fs::write(
            home.path(name),
            text.replace("REGISTRY", registry).replace("PORT", &port.to_string()),
        )
        .unwrap();
    }
    home.shell("cd project; docker compose up --wait").text();
    let shows = |text: &str| {
        home.eventually(text, || cluster::fetch(home, &format!("http://127.0.0.1:{port}")) == text)
    };
    shows("first stored");
    fs::write(home.path("project/src/page"), "written").unwrap();
    shows("written stored");
    home.shell("cd project/src; echo replaced >.page.new; mv .page.new page").text();
    shows("replaced stored");
    home.shell("cd project; docker compose down").text();
    assert_eq!(fs::read(home.path("project/data/row")).unwrap(), b"stored\n");
}

/// A whole program for arm64 Linux, which prints `arm`.
fn arm_program() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    // write(1, text, 4); exit(0); and the text.
    let code: [u32; 9] = [
        0xd280_0020,
        0x1000_00e1,
        0xd280_0082,
        0xd280_0808,
        0xd400_0001,
        0xd280_0000,
        0xd280_0ba8,
        0xd400_0001,
        u32::from_le_bytes(*b"arm\n"),
    ];
    let header = [0x0001_0102_464c_457f, 0, 0x1_00b7_0002, BASE + 120, 64, 0, 0x0038_0040 << 32, 1];
    let segment = [0x5_0000_0001, 0, BASE, BASE, 156, 156, 0x1_0000];
    let words = header.into_iter().chain(segment).flat_map(u64::to_le_bytes);
    words.chain(code.into_iter().flat_map(u32::to_le_bytes)).collect()
}

pub fn buildx_builds_for_another_architecture(rig: &Rig) {
    let Furnished { home, registry, .. } = rig.furnished();
    add_plugin(home, "docker-buildx");
    fs::create_dir(home.path("arm")).unwrap();
    fs::write(home.path("arm/say"), arm_program()).unwrap();
    fs::set_permissions(home.path("arm/say"), Permissions::from_mode(0o755)).unwrap();
    fs::write(
        home.path("arm/Dockerfile"),
        "FROM scratch\nCOPY say /\nRUN [\"/say\"]\nCMD [\"/say\"]",
    )
    .unwrap();
    let image = format!("{registry}/arm");
    let build = home
        .words(&format!("docker buildx build --platform linux/arm64 --push -t {image} arm"))
        .outcome();
    assert!(build.code == Some(0) && build.stderr.contains(" arm\n"), "{}", build.stderr);
    home.words(&format!("docker rmi {image}")).text();
    assert_eq!(
        home.words(&format!("docker run --rm --platform linux/arm64 {image}")).text(),
        "arm"
    );
}

/// Ryuk is on no registry within reach. This speaks its protocol, and uses the socket as it does.
const REAPER: &str = r#"mkdir /tmp/reaper; cd /tmp/reaper
    tar -ch -C / usr/bin/docker usr/lib/x86_64-linux-gnu/libc.so.6 lib64/ld-linux-x86-64.so.2 | tar -x
    cat >reap <<'END'
read -r filter || exit; echo ACK; busybox cat
docker rm -f $(docker ps -aq --filter "$(echo "$filter" | busybox tr -d '\r')") >&2
END
    mkdir bin; cp "$0/busybox" bin; ln -s busybox bin/sh
    tar -c . | docker import -c 'CMD busybox nc -l -p 8080 -e sh /reap & echo " Started!"; wait' - reaper"#;
const SESSION: &str = r#"
import os, time, urllib.request
from testcontainers.core.container import DockerContainer
web = DockerContainer("busybox").with_name("abandoned").with_exposed_ports(80)
web.with_command("sh -c 'echo served >/tmp/index.html; exec busybox httpd -f -h /tmp'").start()
for attempt in range(300):
    try:
        url = f"http://{web.get_container_host_ip()}:{web.get_exposed_port(80)}"
        print(urllib.request.urlopen(url).read().decode(), flush=True)
        os._exit(0)
    except OSError:
        time.sleep(1)
"#;

pub fn testcontainers_starts_a_container_and_reaps_it(rig: &Rig) {
    let home = &rig.furnished().home;
    let requirements = concat!(env!("CARGO_MANIFEST_DIR"), "/python-requirements.txt");
    let packages = Kit::cached("testcontainers-4.15.0", |directory| {
        std::process::Command::new("pip3")
            .args(["install", "-qr", requirements, "--target"])
            .arg(directory)
            .text();
        Ok(())
    });
    fs::copy(rig.kit.program("busybox"), home.path("busybox")).unwrap();
    home.in_shared_home(REAPER).text();
    let python = std::process::Command::new("python3")
        .args(["-c", "import sys; print(sys.executable)"])
        .text();
    let mut session = home.command(&[
        "sh",
        "-ec",
        "eval \"$(slipway env)\"; exec \"$0\" -c \"$1\"",
        &python,
        SESSION,
    ]);
    session.env("PYTHONPATH", packages.unwrap()).env("RYUK_CONTAINER_IMAGE", "reaper");
    // Or, where the tests themselves run in a container, it would look for a bridge.
    assert_eq!(session.env("TESTCONTAINERS_CONNECTION_MODE", "docker_host").text(), "served");
    home.eventually("the container is reaped", || {
        home.words("docker ps -aqf name=abandoned").text().is_empty()
    });
}

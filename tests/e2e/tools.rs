//! Stock clients, unchanged.

use std::fs;

use slipway_images::Architecture;
use slipway_tests::{Kit, Run, Sandbox, cluster, free_port};

use crate::Rig;
use crate::customized::Customized;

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
    volumes: [./src:/src, ../probe:/probe, /:/guest:ro]
    stop_signal: SIGKILL
"#;
/// The container reads the source only when inotify says so.
const DOCKERFILE: &str = r#"FROM REGISTRY/base
WORKDIR /src
CMD busybox httpd -h /tmp && /probe watch | while read -r _; do \
    echo $(cat page) $(busybox wget -qO- http://store/row) >/tmp/index.html; done
"#;

pub fn a_compose_project_reloads_on_save(rig: &Rig) {
    let Customized { home, registry, .. } = rig.customized();
    let port = free_port();
    home.add_docker_plugin("docker-compose");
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

pub fn the_engine_builds_from_a_git_url(rig: &Rig) {
    let home = rig.up();
    home.add_docker_plugin("docker-buildx");
    home.in_guest(
        "git init -q -b main /srv/app.git; cd /srv/app.git; echo cloned >file
        printf 'FROM busybox\\nCOPY file /\\n' >Dockerfile
        git add .; git -c user.name=test -c user.email=test@example.test commit -qm first
        systemd-run -u git git daemon --listen=127.0.0.2 --export-all --base-path=/srv
        until git ls-remote git://127.0.0.2/app.git; do sleep 0.2; done",
    )
    .text();
    home.words("docker build -t cloned git://127.0.0.2/app.git#main").text();
    assert_eq!(home.words("docker run --rm --network none cloned cat /file").text(), "cloned");
    home.in_guest("systemctl stop git; rm -r /srv/app.git").text();
}

pub fn buildx_builds_for_another_architecture(rig: &Rig) {
    let Customized { home, registry, .. } = rig.customized();
    home.add_docker_plugin("docker-buildx");
    let other = Architecture::ALL
        .into_iter()
        .find(|architecture| *architecture != Architecture::HOST)
        .unwrap();
    fs::create_dir(home.path("foreign")).unwrap();
    let lock = slipway_tests::packages_for(other).unwrap().0;
    slipway_tests::extract(&lock, "busybox-static", "usr/bin/busybox", &home.path("foreign/uname"))
        .unwrap();
    let say = r#"["/uname", "-m"]"#;
    fs::write(
        home.path("foreign/Dockerfile"),
        format!("FROM scratch\nCOPY uname /\nRUN {say}\nCMD {say}"),
    )
    .unwrap();
    let image = format!("{registry}/foreign");
    let platform = format!("--platform linux/{other}");
    let build =
        home.words(&format!("docker buildx build {platform} --push -t {image} foreign")).outcome();
    let line = format!(" {}\n", other.processor());
    assert!(build.code == Some(0) && build.stderr.contains(&line), "{}", build.stderr);
    home.words(&format!("docker rmi {image}")).text();
    assert_eq!(
        home.words(&format!("docker run --rm {platform} {image}")).text(),
        other.processor()
    );
}

/// Ryuk is on no registry within reach. This speaks its protocol, and uses the socket as it does.
pub const REAPER: &str = r#"mkdir /tmp/reaper; cd /tmp/reaper
    cp -L --parents /usr/bin/docker $(ldd /usr/bin/docker | grep -o '/[^ ]*') .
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

/// Runs its arguments as in a CI job's container: beside `/.dockerenv`, and in a network of its own.
/// The network has no route out, so a client that dials the wrong address reaches nobody.
const IN_A_CONTAINER: &str = r#"busybox ip link set lo up; root=$0; mount -t tmpfs root "$root"
    for path in /*; do
        if [ -L "$path" ]; then cp -P "$path" "$root"
        elif [ -d "$path" ]; then mkdir "$root$path"; mount --rbind "$path" "$root$path"; fi
    done
    : >"$root/.dockerenv"; exec busybox chroot "$root" sh -ec 'cd; exec "$@"' sh "$@""#;
const JOB: &str = r#"slipway up; trap 'slipway down --force' EXIT; eval "$(slipway env)"
    docker import "$1" busybox >&2; slipway ssh -- sudo bash -ec "$2" "$PWD" >&2
    "$3" -c "$4"
    for attempt in $(busybox seq 300); do
        left=$(docker ps -aqf name=abandoned)
        [ -n "$left" ] || { echo reaped; break; }
        sleep 1
    done"#;

pub fn testcontainers_starts_a_container_and_reaps_it(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let root = tempfile::tempdir().unwrap();
    let requirements = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/python-requirements.txt");
    let packages = Kit::cached("testcontainers-4.15.0", |directory| {
        std::process::Command::new("pip3")
            .args(["install", "-qr", requirements, "--target"])
            .arg(directory)
            .text();
        Ok(())
    });
    fs::copy(rig.kit.program("busybox"), home.path("busybox")).unwrap();
    let python = std::process::Command::new("python3")
        .args(["-c", "import sys; print(sys.executable)"])
        .text();
    let mut job = match crate::IS_MAC {
        true => home.words("env"),
        false => {
            let mut job = home.words("unshare --map-root-user --mount --net sh -ec");
            job.arg(IN_A_CONTAINER).arg(root.path());
            job
        }
    };
    job.args(["sh", "-ec", JOB, "job"])
        .arg(rig.kit.busybox_image())
        .args([REAPER, &python, SESSION]);
    job.env("PYTHONPATH", packages.unwrap()).env("RYUK_CONTAINER_IMAGE", "reaper");
    assert_eq!(job.text().split_whitespace().collect::<Vec<_>>(), ["served", "reaped"]);
}

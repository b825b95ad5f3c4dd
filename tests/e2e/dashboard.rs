//! The commands behind the dashboard, its API, and its screens in Chromium, which `dashboard/tests` drives.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use slipway_tests::{Kit, Run, Sandbox};

use crate::Rig;
use crate::names::{Background, listening};

const SCREENSHOTS_VARIABLE: &str = "SLIPWAY_TEST_SCREENSHOTS";
const SCHEMATHESIS: &str = "schemathesis==4.32.5";

pub fn events_follow_a_container_and_a_prune_takes_only_what_it_has_listed(rig: &Rig) {
    let home = rig.up();
    let follow = |line: &str, file: &str| {
        Background(home.words(line).stdout(File::create(home.path(file)).unwrap()).spawn().unwrap())
    };
    let _followers = [
        follow("slipway events --usage", "events"),
        follow("slipway status --watch --json", "status"),
    ];
    let hears = |file: &str, text: &str| {
        home.eventually(text, || fs::read_to_string(home.path(file)).unwrap().contains(text))
    };
    hears("status", r#""state":"running""#);
    home.shell("docker volume create spare; docker run -d --name watched --network none -v kept:/kept busybox sleep 1d").text();
    hears("events", "default: container watched: running");
    hears("events", "of its CPUs");
    let containers = home.words("slipway ps --json").json();
    let watched = containers
        .as_array()
        .unwrap()
        .iter()
        .find(|container| container["name"] == "watched")
        .unwrap();
    assert!(
        watched["memory_bytes"].as_u64() > Some(0) && watched["cpu_percent"].is_u64(),
        "{watched}"
    );

    let volumes = || home.words("docker volume ls -q").text();
    let anonymous = home.words("docker volume create").text();
    home.words("slipway prune volumes --force").text();
    assert!(volumes().contains("spare") && !volumes().contains(&anonymous));
    let refused = home.words("slipway prune volumes --all").feed(b"n\n");
    assert!(
        refused.code == Some(1)
            && refused.stderr.contains("spare")
            && !refused.stderr.contains("kept"),
        "{refused:?}"
    );
    assert!(volumes().contains("spare") && home.words("slipway df").text().contains("build-cache"));
    assert_eq!(home.words("slipway prune volumes --all").feed(b"y\n").code, Some(0));
    assert!(!volumes().contains("spare") && volumes().contains("kept"));
    home.shell("docker rm -f watched; docker volume rm kept").text();
    hears("events", "default: container watched: removed");
}

pub fn each_engine_prunes_its_images_containers_and_build_cache(rig: &Rig) {
    for engine in ["docker", "podman-rootless"] {
        rig.kit.add_images(&["--engine", engine]).unwrap();
        let home = with_busybox(rig, machine(rig, &format!("memory: 1, engine: {engine}")));
        home.add_docker_plugin("docker-buildx");
        let build = if engine == "docker" { "docker build -q -t a.test/b/c:d -" } else { "false" };
        let script = format!(
            "printf 'FROM busybox\\nRUN echo >/built' | {build} || docker import \"$0\" a.test/b/c:d
            docker tag a.test/b/c:d second; docker create --name ended --network none busybox echo
            docker run -d --name kept --network none busybox sh -c 'echo; sleep 1d'"
        );
        home.shell(&script).arg(rig.kit.busybox_image()).text();
        let containers = home.words("slipway ps --json").json();
        assert!(containers[1]["memory_bytes"].as_u64() > Some(0), "{containers}");
        check_a_late_tag_keeps_its_image(&home, rig);
        for kind in ["containers", "images", "build-cache"] {
            home.words(&format!("slipway prune --force {kind}")).text();
        }
        let left = home
            .shell("docker ps -a --format {{.Names}}; docker images --format {{.Repository}}")
            .text();
        assert!(
            left.lines().count() == 2 && left.starts_with("kept") && left.ends_with("busybox"),
            "{left}"
        );
        let storage = home.words("slipway df --json").json();
        let of_engine = &storage["groups"].as_array().unwrap()[..4];
        assert!(of_engine.iter().all(|group| group["unused_bytes"] == 0), "{storage}");
    }
}

fn check_a_late_tag_keeps_its_image(home: &Sandbox, rig: &Rig) {
    home.words("docker import --change")
        .arg("ENV LATE=1")
        .arg(rig.kit.busybox_image())
        .arg("early")
        .text();
    let mut command = home.words("slipway prune images");
    let mut prune = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = prune.stderr.take().unwrap();
    let mut question = Vec::new();
    while !question.ends_with(b"Remove these") {
        let mut byte = [0];
        stderr.read_exact(&mut byte).unwrap();
        question.extend(byte);
    }
    home.words("docker tag early late").text();
    prune.stdin.take().unwrap().write_all(b"y\n").unwrap();
    let rest = std::io::read_to_string(stderr).unwrap();
    assert!(prune.wait().unwrap().success() && rest.contains("is kept"), "{rest}");
    home.words("docker image inspect early late").text();
}

fn machine(rig: &Rig, settings: &str) -> Sandbox {
    let home = Sandbox::new(&rig.kit);
    home.configure("", format!("{{backend: {}, {settings}}}", rig.backend));
    home
}

fn with_busybox(rig: &Rig, home: Sandbox) -> Sandbox {
    home.shell("slipway up; docker import \"$0\" busybox").arg(rig.kit.busybox_image()).text();
    home
}

fn in_browser(home: &Sandbox, script: &str) {
    let dashboard = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("dashboard");
    Command::new(dashboard.join("build")).arg("--check").text();
    let mut node = home.words("node");
    node.envs(
        std::env::var_os(SCREENSHOTS_VARIABLE).map(|directory| (SCREENSHOTS_VARIABLE, directory)),
    );
    assert!(node.arg(dashboard.join("tests").join(script)).status().unwrap().success());
}

pub fn a_machine_is_made_and_sleeps_beside_an_open_page(rig: &Rig) {
    in_browser(&machine(rig, "memory: 1, idle_sleep: 30s"), "machine.mjs");
}

pub fn containers_and_storage_keep_markup_as_text(rig: &Rig) {
    let home = with_busybox(rig, machine(rig, "memory: 2"));
    home.add_docker_plugin("docker-compose");
    in_browser(&home, "containers.mjs");
}

pub fn snapshots_are_restored_and_sandboxes_forked(rig: &Rig) {
    let home = crate::sandboxes::project(rig);
    home.words(&format!("slipway up --memory 1 --backend {}", rig.backend)).text();
    in_browser(&home, "snapshots.mjs");
}

pub fn pods_in_trouble_come_first(rig: &Rig) {
    let home = machine(rig, "kubernetes: {node_image: assembled}");
    home.words("slipway up").text();
    check_prune_keeps_a_workloads_image(&home, rig);
    in_browser(&home, "cluster.mjs");
}

fn check_prune_keeps_a_workloads_image(home: &Sandbox, rig: &Rig) {
    let script = r#"for name in shop spare; do docker import --change "ENV NAME=$name" "$0" $name; done
        kubectl create deployment shop --image shop --replicas 0
        slipway prune images --force; kubectl delete deployment shop"#;
    home.shell(script).arg(rig.kit.busybox_image()).text();
    let left = home.words("docker images --format {{.Repository}}").text();
    assert!(left.contains("shop") && !left.contains("spare"), "{left}");
}

pub fn two_hundred_containers_and_a_million_lines_take_bounded_memory(rig: &Rig) {
    in_browser(&with_busybox(rig, machine(rig, "memory: 6")), "load.mjs");
}

/// Fuzzes every operation in a home where no machine can start, then the reads of a running one.
pub fn schemathesis_finds_no_server_error(rig: &Rig) {
    let packages = Kit::cached(SCHEMATHESIS, |directory| {
        Command::new("pip3")
            .args(["install", "-q", SCHEMATHESIS, "--target"])
            .arg(directory)
            .text();
        Ok(())
    });
    let packages = packages.unwrap();
    let run = |home: &Sandbox, link: &str, flags: &str| {
        let (url, token) = (link.split("/#").next().unwrap(), link.rsplit('=').next().unwrap());
        let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
        let mut tool = Command::new(packages.join("bin/schemathesis"));
        tool.args([
            "run",
            &format!("{url}/v1/openapi.json"),
            "--header",
            &format!("Authorization: Bearer {token}"),
        ]);
        // The event and log streams never end, so they are excluded.
        let usual = "--seed 1 --exclude-operation-id-regex events|Log --suppress-health-check all";
        tool.args(format!("--checks {checks} {usual} {flags}").split(' '));
        assert!(
            tool.env("PYTHONPATH", &packages)
                .current_dir(home.path(""))
                .status()
                .unwrap()
                .success()
        );
    };
    let empty = Sandbox::new(&rig.kit);
    empty.configure("", "backend: qemu");
    let mut server = empty.words("slipway dashboard --no-browser");
    server.env("PATH", rig.kit.program("")).env_remove("SLIPWAY_CACHE");
    let (_server, link) = listening(&mut server);
    run(&empty, &link, "--max-examples 50");
    assert!(
        empty
            .words("slipway list --json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .all(|machine: &Value| machine["state"] == "absent")
    );

    let home = rig.up();
    home.words("docker run -d --name read -p 80 busybox sleep 1d").text();
    fs::write(home.path("schemathesis.toml"), "[parameters]\nprofile = 'default'").unwrap();
    let (_server, link) = listening(&mut home.words("slipway dashboard --no-browser"));
    run(
        home,
        &link,
        "--max-examples 10 --include-method GET --phases coverage,fuzzing --request-timeout 120",
    );
    home.words("docker rm -f read").text();
}

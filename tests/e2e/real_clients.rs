//! Programs that drive Docker for their users, unchanged, with images from the mock of the hub.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use slipway_tests::{Kit, Run, Sandbox, cluster, free_port};

use crate::Rig;
use crate::outside::up_with_stand_ins;
use crate::tools::REAPER;

/// Returns the directory `node_modules`.
fn from_npm(package: &str) -> PathBuf {
    let name = format!("npm-{}", package.replace(['@', '/'], "-"));
    let installed = Kit::cached(&name, |directory| {
        let mut install = Command::new("npm");
        install.args(["install", "--ignore-scripts", package, "--prefix"]).arg(directory).text();
        Ok(())
    });
    installed.unwrap().join("node_modules")
}

fn write(home: &Sandbox, name: &str, text: impl ToString) {
    let path = home.path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text.to_string()).unwrap();
}

const DEVELOPMENT_IMAGE: &str = "FROM alpine
RUN echo dev:x:1234:1234::/home/dev:/bin/sh >>/etc/passwd && echo dev:x:1234: >>/etc/group \\
    && mkdir /home/dev && chown dev /home/dev";
const DEVELOPMENT_PROJECT: &str = "services:
  app: {image: alpine, init: true, command: sleep 1d, volumes: ['..:/workspace']}
  web: {image: nginx}";

pub fn dev_containers_build_start_and_run_commands(rig: &Rig) {
    let program = from_npm("@devcontainers/cli@0.80.3").join(".bin/devcontainer");
    let (home, _registry) = up_with_stand_ins(rig);
    let home = &home;
    ["docker-buildx", "docker-compose"].into_iter().for_each(|name| home.add_docker_plugin(name));
    let run = |action: &str, folder: &str, argv: &[&str]| {
        let mut command = home.command(&[program.to_str().unwrap(), action]);
        // The host cannot resolve the mock of the hub, so the engine must fetch its tokens.
        command.env("BUILDKIT_NO_CLIENT_TOKEN", "1");
        command.args(["--workspace-folder", folder]).args(argv).text()
    };

    let port = free_port();
    write(home, "single/.devcontainer/Dockerfile", DEVELOPMENT_IMAGE);
    let settings = json!({
        "build": { "dockerfile": "Dockerfile" },
        "remoteUser": "dev",
        "appPort": [format!("127.0.0.1:{port}:80")],
        "mounts": ["source=/var/run/docker.sock,target=/var/run/docker-host.sock,type=bind"],
        "postCreateCommand": "test -S /var/run/docker-host.sock && whoami >made",
    });
    write(home, "single/.devcontainer/devcontainer.json", settings);
    // The CLI gives `dev` the user's ID, unless that is root's.
    home.words("chmod 777 single").text();
    run("up", "single", &[]);
    assert_eq!(fs::read_to_string(home.path("single/made")).unwrap(), "dev\n");
    write(home, "single/index.html", "edited");
    assert_eq!(run("exec", "single", &["cat", "index.html"]), "edited");
    run("exec", "single", &["httpd"]);
    assert_eq!(cluster::fetch(home, &format!("http://127.0.0.1:{port}")), "edited");

    write(home, "several/.devcontainer/compose.yaml", DEVELOPMENT_PROJECT);
    let settings = json!({ "dockerComposeFile": "compose.yaml", "service": "app", "workspaceFolder": "/workspace" });
    write(home, "several/.devcontainer/devcontainer.json", settings);
    run("up", "several", &[]);
    run("exec", "several", &["wget", "-q", "http://web/index.html"]);
    assert_eq!(fs::read_to_string(home.path("several/index.html")).unwrap(), "Welcome to nginx!\n");
}

const NODE_SESSION: &str = r#"
const { GenericContainer, Network, Wait } = require("testcontainers");
async function main() {
    const network = await new Network().start();
    const web = await new GenericContainer("nginx").withName("abandoned").withExposedPorts(80)
        .withNetwork(network).withNetworkAliases("web")
        .withCopyContentToContainer([{ content: "copied", target: "/usr/share/nginx/html/page" }])
        .withWaitStrategy(Wait.forAll([Wait.forListeningPorts(), Wait.forHttp("/", 80)])).start();
    const show = async () => console.log(await (await fetch(`http://${web.getHost()}:${web.getMappedPort(80)}/page`)).text());
    await show();
    await web.restart();
    await show();
    const client = await new GenericContainer("alpine").withNetwork(network).withCommand(["serve", "81"])
        .withBindMounts([{ source: process.cwd(), target: "/work" }]).start();
    console.log((await client.exec(["wget", "-qO", "/work/fetched", "http://web/page"])).exitCode);
    await client.stop();
    process.exit(0);
}
main();
"#;

pub fn testcontainers_for_node_starts_restarts_and_reaps(rig: &Rig) {
    let modules = from_npm("testcontainers@11.7.2");
    let (home, _registry) = up_with_stand_ins(rig);
    fs::copy(rig.kit.program("busybox"), home.path("busybox")).unwrap();
    home.in_guest(REAPER).arg(home.path("")).text();
    let mut session = home.shell(r#"eval "$(slipway env)"; node -e "$0""#);
    session.arg(NODE_SESSION).env("NODE_PATH", modules).env("RYUK_CONTAINER_IMAGE", "reaper");
    assert_eq!(session.text(), "copied\ncopied\n0");
    assert_eq!(fs::read_to_string(home.path("fetched")).unwrap(), "copied");
    home.eventually("the reaper has removed the container", || {
        home.words("docker ps -aqf name=abandoned").text().is_empty()
    });
}

const WORKFLOW: &str = r#"
on: push
defaults: {run: {shell: sh}}
jobs:
  with-a-service:
    runs-on: ubuntu-latest
    services: {web: {image: nginx, ports: ["PORT:80"]}}
    steps:
      - uses: actions/checkout@v4
      - run: test -S /var/run/docker.sock && echo "SOURCE=$(cat source)" >>"$GITHUB_ENV"
      - run: echo "$SOURCE $(curl http://localhost:PORT)" | tee result
      - uses: docker://busybox
        with: {args: cat source}
"#;

pub fn act_runs_a_workflow_with_a_service(rig: &Rig) {
    let (home, _registry) = up_with_stand_ins(rig);
    write(&home, "project/source", "checked out\n");
    let workflow = WORKFLOW.replace("PORT", &free_port().to_string());
    write(&home, "project/.github/workflows/test.yml", workflow);
    // xtask installs `act` here if it is not on `PATH`.
    let installed = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/conda-act/bin");
    // Without a route out, `act` finds no address for its cache server.
    let act = r#"eval "$(slipway env)"
        PATH=$PATH:$0 act -C "$PWD/project" -P ubuntu-latest=alpine --cache-server-addr 127.0.0.1 "$@""#;
    for (flags, writes_the_project) in [(&[][..], false), (&["--bind"], true)] {
        let log = home.shell(act).arg(installed).args(flags).text();
        assert!(log.contains("| checked out Welcome to nginx!\n"), "{log}");
        assert!(log.contains("| checked out\n"), "{log}");
        assert_eq!(home.path("project/result").exists(), writes_the_project);
    }
}

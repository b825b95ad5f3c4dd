//! Each engine but Docker, which all other tests use.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use slipway_images::archive::TarWriter;
use slipway_tests::{Run, Sandbox, cluster, free_port};

use crate::Rig;

fn machine(rig: &Rig, engine: &str) -> Sandbox {
    rig.kit.add_images(&["--engine", engine]).unwrap();
    Sandbox::new(&rig.kit)
}

fn up(rig: &Rig, home: &Sandbox, engine: &str, settings: &str) {
    home.configure("", settings);
    home.words(&format!("slipway up --backend {} --engine {engine}", rig.backend)).text();
    assert_eq!(misses(home), "");
}

/// The names of the contract's checks that fail.
fn misses(home: &Sandbox) -> String {
    let outcome = home.words("slipway doctor --guest --json").outcome();
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    let missed = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == false);
    let names: Vec<&str> = missed.map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(outcome.code, Some(i32::from(!names.is_empty())));
    names.join(" ")
}

fn podman(home: &Sandbox, arguments: &str) -> String {
    home.shell(&format!("eval \"$(slipway env)\"; podman --remote {arguments}")).text()
}

/// Starts Podman, whose own registry is its mirror of Docker Hub.
fn podman_runs_containers(rig: &Rig, engine: &str) -> Sandbox {
    let home = machine(rig, engine);
    let registry = free_port();
    let web = free_port();
    rig.kit.add_with_libraries("podman-remote", "usr/bin/podman-remote", "podman").unwrap();
    up(
        rig,
        &home,
        engine,
        &format!(
            "registry: {registry}\nregistry_mirrors: {{docker.io: 'http://localhost:{registry}'}}"
        ),
    );

    let pushed = format!("localhost:{registry}/library/tiny");
    home.words("docker import").arg(rig.kit.busybox_image()).arg(&pushed).text();
    podman(&home, &format!("push {pushed}"));
    assert!(
        cluster::fetch(&home, &format!("http://localhost:{registry}/v2/_catalog"))
            .contains("library/tiny")
    );

    podman(&home, "network create pair");
    let serve = "sh -c 'cd /tmp; echo hello >index.html; exec busybox httpd -f'";
    podman(
        &home,
        &format!(
            "run -d --name web --network pair --restart always --stop-signal KILL -p 127.0.0.1:{web}:80 tiny {serve}"
        ),
    );
    home.words("slipway restart").text();
    assert!(
        fs::read_to_string(home.machine_file("console.log.old"))
            .unwrap()
            .trim_end()
            .ends_with("Power down")
    );
    home.eventually("the port answers", || {
        cluster::fetch(&home, &format!("http://127.0.0.1:{web}")) == "hello"
    });
    assert_eq!(podman(&home, "run --rm --network pair tiny busybox wget -qO- http://web"), "hello");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let run = format!("podman --remote run --rm -p {}:8 tiny echo", taken.local_addr().unwrap());
    home.shell(&format!("eval \"$(slipway env)\"; {run}")).fails(126, &["another program"]);

    let through_the_share =
        "run --rm --network none -v \"$PWD:/src\" tiny sh -c 'echo written >/src/file'";
    podman(&home, through_the_share);
    assert_eq!(fs::read(home.path("file")).unwrap(), b"written\n");
    home.shell("eval \"$(slipway env)\"; podman --remote run -v /not-there:/src tiny")
        .fails(125, &["/not-there is not shared"]);
    let users =
        podman(&home, "run --rm --init --network none -v /etc/passwd:/users:ro tiny cat /users");
    assert_eq!(users, fs::read_to_string("/etc/passwd").unwrap().trim());
    // A build mounts directories of the engine's own.
    let recipe = "FROM tiny\nRUN --mount=type=bind,target=/context --mount=type=cache,target=/cache cat /context/Containerfile";
    fs::create_dir(home.path("app"))
        .and_then(|()| fs::write(home.path("app/Containerfile"), recipe))
        .unwrap();
    podman(&home, "build --network none app");
    // The Docker proxy does not read this, so it is the guest that refuses.
    let pod = serde_json::json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "played" }, "spec": {
        "hostNetwork": true, "restartPolicy": "Never", "volumes": [{ "name": "v", "hostPath": { "path": "/opt" } }],
        "containers": [{ "name": "c", "image": "tiny", "command": ["echo"], "volumeMounts": [{ "name": "v", "mountPath": "/v" }] }],
    }});
    fs::write(home.path("pod.yaml"), pod.to_string()).unwrap();
    home.shell("eval \"$(slipway env)\"; podman --remote kube play pod.yaml >&2")
        .fails(125, &["/opt is not shared"]);
    home
}

pub fn podman_keeps_the_contract_and_runs_a_container(rig: &Rig) {
    let home = machine(rig, "podman");
    up(rig, &home, "podman", "");
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    assert_eq!(home.words("docker run --rm busybox echo hello").text(), "hello");
}

pub fn podman_runs_containers_and_a_registry(rig: &Rig) {
    let home = podman_runs_containers(rig, "podman");
    assert_eq!(podman(&home, "info -f {{.Host.Security.Rootless}}"), "false");
}

pub fn rootless_podman_runs_containers_and_each_hint_is_ours(rig: &Rig) {
    let home = podman_runs_containers(rig, "podman-rootless");
    let facts = "{{.Host.Security.Rootless}} {{.Host.CgroupControllers}} {{index .Store.GraphStatus \"Native Overlay Diff\"}}";
    assert_eq!(
        podman(&home, &format!("info -f '{facts}'")),
        "true [cpuset cpu io memory pids] true"
    );
    // Containers are started again only when the service has answered, so the two cannot race.
    let show = "systemctl --user show -p ExecStartPre podman-restart";
    let waited =
        home.words(&format!("slipway ssh -- env XDG_RUNTIME_DIR=/run/user/1000 {show}")).text();
    assert!(waited.contains("code=exited ; status=0"), "{waited}");
    assert_eq!(home.words("slipway status --json").json()["engine_restarts"], 0);
    podman(&home, "rm -f web");

    let delegation = "/etc/systemd/system/user@.service.d/delegate.conf";
    for (name, take_away, put_back) in [
        ("inotify", "sysctl fs.inotify.max_user_instances=128", "sysctl --system"),
        (
            "native-overlay",
            "printf '[storage]\\ndriver = \"vfs\"\\n' >/etc/containers/storage.conf",
            "rm /etc/containers/storage.conf",
        ),
        (
            "delegation",
            &format!("rm {delegation}; systemctl daemon-reload; systemctl restart user@1000"),
            ":",
        ),
    ] {
        home.in_guest(take_away).text();
        assert_eq!(misses(&home), name);
        home.in_guest(put_back).text();
    }
}

/// Serves `body` to one client, and returns the URL.
fn serve_once(body: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/tools.tar", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        assert!(client.read(&mut [0; 4096]).unwrap() > 0);
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        client.write_all(&body)
    });
    url
}

/// The upstream releases cannot be downloaded here, so BusyBox is the tool that gets installed.
pub fn containerd_runs_a_container_and_gets_its_tools(rig: &Rig) {
    let home = machine(rig, "containerd");
    let mut tools = TarWriter::create(&home.path("tools.tar")).unwrap();
    tools.copy("bin/busybox", 0o755, &rig.kit.program("busybox")).unwrap();
    tools.finish().unwrap();
    let url = serve_once(fs::read(home.path("tools.tar")).unwrap());
    let hash = home.words("openssl dgst -sha256 -r tools.tar").text();
    up(
        rig,
        &home,
        "containerd",
        &format!("containerd_tools: [{{url: '{url}', sha256: '{}'}}]", &hash[..64]),
    );

    let run = "mkdir /srv/root; cp /usr/local/bin/busybox /srv/root; ctr run --rm --rootfs /srv/root one /busybox echo hello";
    assert_eq!(home.in_guest(run).text(), "hello");
    let bound = "ctr run --rm --mount type=bind,src=/opt,dst=/v,options=rbind --rootfs /srv/root two /busybox echo";
    home.in_guest(bound).fails(1, &["/opt is not shared"]);

    // The supervisor follows the engine's events with one `ctr`, which must not have ended.
    let follower = || home.in_guest("pgrep -f '^[c]tr events'").text();
    assert_eq!(follower(), follower());
    home.in_guest("tini --version").text();

    // Write a log where nerdctl would. It too opens its logs for appending.
    let log = "/var/lib/nerdctl/a/containers/default/b/b-json.log";
    home.in_guest("install -D /dev/null $0; head -c 21M /dev/zero >>$0").arg(log).text();
    home.eventually("the log is rotated", || {
        let sizes = home.in_guest("stat -c %s $0*").arg(log).text();
        sizes == format!("0\n{}", 10 << 20)
    });

    let address = home.shell("eval \"$(slipway env)\"; echo \"$CONTAINERD_ADDRESS\"").text();
    let mut frame = [0; 9];
    UnixStream::connect(address).unwrap().read_exact(&mut frame).unwrap();
    assert_eq!(frame[3], 4, "HTTP/2 begins with SETTINGS");
    assert!(!home.socket("docker.sock").exists());
    home.shell("eval \"$(slipway env)\"; nerdctl ps").fails(127, &["nerdctl", "No such file"]);
    home.words("slipway cluster create").fails(1, &["kind needs nerdctl", "containerd_tools"]);

    // A mock of nerdctl prints the directory, environment and arguments that it gets.
    fs::write(home.path("nerdctl"), "#!/bin/sh\necho $(cat mark) $COMPOSE_FILE \"$@\"").unwrap();
    home.in_shared_home("install nerdctl /usr/local/bin; mkdir app; echo here >app/mark").text();
    let build = |place: &str| {
        home.shell(&format!(
            "eval \"$(slipway env)\"; cd {place}; COMPOSE_FILE=own nerdctl build --tag a ."
        ))
    };
    assert_eq!(build("app").text(), "here own build --tag a .");
    build("/etc").fails(2, &["/etc is not shared", "--mount /etc"]);
}

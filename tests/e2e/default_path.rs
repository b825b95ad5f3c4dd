//! Clusters as users get them: kind's own files in an image that is pulled, and no patch of ours.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Instant;

use serde_json::{Value, json};
use slipway_images::debian::Lock;
use slipway_tests::cluster::{self, expect_in_pod};
use slipway_tests::hub::{Access, BALANCER_TAG, Hub};
use slipway_tests::{Run, Sandbox, free_port, tls};

use crate::Rig;
use crate::names::{curl, listening};

fn user(rig: &Rig) -> (Sandbox, Hub) {
    let home = Sandbox::new(&rig.kit);
    let hub = Hub::open(&rig.kit, &home).unwrap();
    hub.configure(&home).unwrap();
    rig.kit.add_program(&Lock::built_in().unwrap(), "kind", "kind").unwrap();
    (home, hub)
}

/// Runs `script`, and passes each line of its stderr to `watch` and to the test's output.
pub fn follow(home: &Sandbox, script: &str, mut watch: impl FnMut(&str)) {
    let mut child = home.shell(script).stderr(Stdio::piped()).spawn().unwrap();
    let start = Instant::now();
    for line in BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok) {
        println!("{:5.0?} {line}", start.elapsed());
        watch(&line);
    }
    assert!(child.wait().unwrap().success(), "{script}");
}

fn status(home: &Sandbox) -> Value {
    home.words("slipway status --json").json()
}

fn check_others_are_told_of_the_creation(home: &Sandbox) {
    let status = status(home);
    assert_eq!(
        (&status["state"], &status["cluster_health"]["slipway"]),
        (&json!("starting"), &json!("being made"))
    );
    assert_eq!(status["activity"]["step"], "Starting control-plane");
    assert_eq!(home.words("slipway cluster list --json").json()[0]["health"], "being made");

    let mut waiting = home.words("slipway down").stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(waiting.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    waiting.kill().and_then(|()| waiting.wait()).unwrap();
    assert!(line.starts_with("Waiting for `slipway up --kubernetes` (process "), "{line}");
}

/// The hub's name server does not know this registry.
fn check_a_failed_pull_keeps_its_cause(home: &Sandbox) {
    let pinned = format!("absent.test/app@sha256:{}", "0".repeat(64));
    let images = [("tagged", "absent.test/app"), ("pinned", &pinned)];
    cluster::apply(home, &images.map(|(name, image)| cluster::pod(name, image, ":")));
    for (name, _) in images {
        let mut status = String::new();
        home.eventually("the pull fails", || {
            status =
                home.words(&format!("kubectl get pod {name} -o json")).json()["status"].to_string();
            status.contains("failed to resolve")
        });
        assert!(status.contains("lookup absent.test"), "{status}");
    }
    home.words("kubectl delete pod tagged pinned --wait=false").text();
}

fn check_a_deployment_is_reached_by_its_name(home: &Sandbox) {
    home.shell(
        "kubectl create deployment shop --image by-slipway:1 -- \\
            sh -c 'cd /tmp; echo shop >index.html; exec busybox httpd -f'
        kubectl rollout status deployment shop",
    )
    .text();
    let (_forward, address) = listening(&mut home.words("slipway forward deploy/shop:80"));
    home.eventually("the pod answers", || {
        curl(home, &format!("http://{address}")).outcome().stdout.trim() == "shop"
    });
    assert!(home.words("slipway debug deploy/shop -- hostname").text().starts_with("shop-"));
}

pub fn the_readmes_first_command_gives_a_working_cluster(rig: &Rig) {
    let (home, hub) = &user(rig);
    let mut lines = Vec::new();
    hub.registry.tokens.admit(Access::Down);
    follow(home, "slipway up --kubernetes", |line| {
        lines.push(line.to_owned());
        if line.contains(" again, after: ") {
            hub.registry.tokens.admit(Access::Anyone);
        } else if line == "[3/3] Starting control-plane" {
            check_others_are_told_of_the_creation(home);
        }
    });
    assert!(lines.iter().any(|line| line == "[3/3] Starting control-plane"));
    assert!(home.words("slipway image list").text().contains("base-"), "{lines:?}");
    // A log gets a step's details only after ten seconds, and on hardware kubeadm may be faster.
    let names_a_phase = lines.iter().any(|line| line.contains("kubeadm is in its phase "));
    assert!(names_a_phase || rig.backend != "qemu", "{lines:?}");
    let names_a_slow_clock = lines.iter().any(|line| line.contains("clock runs 4 times slower"));
    assert_eq!(names_a_slow_clock, rig.backend == "qemu");
    assert!(home.words("kubectl get nodes").text().contains("slipway-control-plane   Ready"));
    assert_eq!(status(home)["cluster_health"], json!({ "slipway": "Ready" }));
    cluster::prove_pulling_and_resolving(home, "busybox");

    // The image lists several platforms, and the engine pulls only its own.
    let listed = home.shell("docker run --rm -v \"$PWD:/src\" busybox busybox ls /src").text();
    assert!(listed.contains("slipway.yaml"), "{listed}");
    home.shell(
        "docker tag busybox by-slipway:1; docker tag busybox by-kind:1
        slipway cluster load by-slipway:1; docker save by-kind:1 >saved; kind load image-archive --name slipway saved",
    )
    .text();
    let images =
        home.words("docker exec slipway-control-plane ctr -n k8s.io images list -q").text();
    assert!(images.contains("/by-slipway:1") && images.contains("/by-kind:1"), "{images}");

    cluster::prove_taking_the_engines_image(home, "busybox");
    check_a_failed_pull_keeps_its_cause(home);
    check_a_deployment_is_reached_by_its_name(home);

    let balancer = format!("docker.io/envoyproxy/envoy:{BALANCER_TAG}");
    home.command(&["grep", "-qF", &balancer]).arg(rig.kit.program("kind")).text();
}

pub fn the_hosts_own_kind_gives_a_working_cluster(rig: &Rig) {
    let (home, hub) = &user(rig);
    // As the manual says for an emulated machine, which has no cluster when it starts.
    let mut settings = hub.registry.settings();
    settings["clock_slowdown"] = 4.into();
    home.configure("", settings);
    follow(home, &format!("slipway up; kind create cluster --image {}", hub.node_image), |_| {});
    // Nodes that kind creates itself have neither the machine's mirrors nor its CA certificates.
    home.words(&format!("docker cp {} kind-control-plane:/etc/ssl/certs", tls::AUTHORITY)).text();
    cluster::prove_pulling_and_resolving(home, &format!("{}/library/busybox", hub.registry.name));
    assert_eq!(home.words("slipway cluster list --json").json()[0]["health"], "Ready");
    home.shell("docker pull busybox; docker tag busybox loaded:1; kind load docker-image loaded:1")
        .text();
    cluster::apply(home, &[cluster::pod("loaded", "loaded:1", "sleep 1d")]);
    expect_in_pod(home, "loaded", "echo runs", "runs");
}

/// Calico's kind file has this range.
pub fn pods_in_a_range_that_covers_the_machines_reach_the_host(rig: &Rig) {
    let (home, _hub) = &user(rig);
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let dial = format!("busybox nc host.docker.internal {}", server.local_addr().unwrap().port());
    std::thread::spawn(move || server.incoming().try_for_each(|client| client?.write_all(b"host")));
    fs::write(
        home.path("kind.yaml"),
        cluster::kind_config("networking: {podSubnet: 192.168.0.0/16}"),
    )
    .unwrap();
    follow(home, "slipway up --kind-config kind.yaml", |_| {});
    cluster::apply(home, &[cluster::pod("client", "busybox", "sleep 1d")]);
    expect_in_pod(home, "client", &dial, "host");
    follow(home, "slipway restart", |_| {});
    expect_in_pod(home, "client", &dial, "host");
}

/// A kind file with no CNI or kube-proxy, like Cilium's, and with old-style mirrors, like Istio's.
const PROJECTS_FILE: &str = r#"
networking: {disableDefaultCNI: true, kubeProxyMode: none}
containerdConfigPatches:
  - |-
    [plugins."io.containerd.grpc.v1.cri".registry.mirrors."localhost:5000"]
      endpoint = ["https://HUB"]
    [plugins."io.containerd.grpc.v1.cri".registry.mirrors."old.test"]
      endpoint = ["HUB"]
"#;

fn run_without_a_pod_network(home: &Sandbox, name: &str, image: &str) {
    let mut pod = cluster::pod(name, image, "sleep 1d");
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["nodeName"] = "slipway-control-plane".into();
    pod["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
    cluster::apply(home, &[pod]);
    expect_in_pod(home, name, "echo runs", "runs");
}

/// MetalLB itself is on no registry within reach, so only its API is installed.
fn check_metallb_is_left_its_services(home: &Sandbox) {
    let api = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": "ipaddresspools.metallb.io" },
        "spec": { "group": "metallb.io", "scope": "Namespaced", "names": { "plural": "ipaddresspools", "kind": "IPAddressPool" },
            "versions": [{ "name": "v1beta1", "served": true, "storage": true, "schema": { "openAPIV3Schema": { "type": "object" } } }] },
    });
    let open = |name: &str| {
        let port = free_port();
        home.words(&format!("kubectl create service loadbalancer {name} --tcp {port}:80")).text();
        home.eventually("the port opens", || {
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
    };
    let address = |name: &str| {
        home.words(&format!("kubectl get service {name} -o jsonpath={{.status.loadBalancer}}"))
            .text()
    };
    open("before");
    home.eventually("the Service has its address", || address("before").contains("localhost"));
    cluster::apply(home, &[api]);
    home.eventually("the API is there", || {
        home.words("kubectl get --raw /apis/metallb.io").outcome().code == Some(0)
    });
    // Services are handled in passes, so the port of `last` proves that `after` has been handled.
    ["after", "last"].into_iter().for_each(open);
    assert_eq!(address("after"), "{}");
}

pub fn other_projects_kind_files_work(rig: &Rig) {
    let (home, hub) = &user(rig);
    fs::write(
        home.path("kind.yaml"),
        cluster::kind_config(&PROJECTS_FILE.replace("HUB", &hub.registry.name)),
    )
    .unwrap();
    let script = "slipway up; docker network create --subnet 172.30.0.0/16 taken; slipway up --kind-config kind.yaml";
    follow(home, script, |_| {});
    let address =
        "docker inspect -f {{.NetworkSettings.Networks.kind.IPAddress}} slipway-control-plane";
    assert_eq!(home.words(address).text(), "172.16.128.1");
    assert!(status(home)["cluster_health"]["slipway"].as_str().unwrap().contains("is not Ready"));
    run_without_a_pod_network(home, "by-the-file", "localhost:5000/library/busybox");
    run_without_a_pod_network(home, "by-the-settings", "busybox");
    check_metallb_is_left_its_services(home);

    let mut settings = hub.registry.settings();
    settings["registry_mirrors"] = json!({});
    home.configure("", settings);
    follow(home, "slipway restart", |_| {});
    run_without_a_pod_network(home, "without-settings", "old.test/library/busybox");
}

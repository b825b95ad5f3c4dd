//! Long tests of what can be done with clusters.

use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use serde_json::json;
use slipway_images::debian::Lock;
use slipway_tests::cluster::{self, expect_in_pod, kind_config};
use slipway_tests::{Run, Sandbox, free_port};

use crate::Rig;

fn machine(rig: &Rig, engine: &str, settings: &str) -> Sandbox {
    rig.kit.add_images(&["--engine", engine]).unwrap();
    let home = Sandbox::new(&rig.kit);
    let settings = format!("backend: {}\nengine: {engine}\nmemory: 6GiB\n{settings}", rig.backend);
    fs::write(home.path("slipway.yaml"), settings).unwrap();
    home
}

fn show(home: &Sandbox, line: &str) {
    assert!(home.words(line).status().unwrap().success(), "{line}");
}

/// An address of the host that the guest does not have. Finding it sends nothing.
fn address_beyond_loopback() -> std::net::IpAddr {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect("192.0.2.10:9").expect("a route");
    socket.local_addr().unwrap().ip()
}

pub fn a_declared_cluster_has_its_ports_mounts_images_and_volumes(rig: &Rig) {
    let registry = free_port();
    let web = free_port();
    let names = free_port();
    let address = address_beyond_loopback();
    let home = &machine(
        rig,
        "docker",
        &format!(
            "clock_slowdown: 3\nregistry: {registry}\nregistry_mirrors: {{quay.io: 'http://192.168.211.3:{registry}'}}\n\
         clusters: {{dev: {{node_image: assembled, kind_config: kind.yaml}}}}"
        ),
    );
    fs::create_dir(home.path("data")).unwrap();
    fs::write(home.path("data/greeting"), "from the host").unwrap();
    let unshared = slipway_tests::unshared_directory();
    fs::write(unshared.path().join("old"), "").unwrap();
    let node = json!({
        "role": "control-plane",
        "extraMounts": [
            {"hostPath": "./data", "containerPath": "/data"},
            {"hostPath": unshared.path(), "containerPath": "/copy", "readOnly": true},
        ],
        "extraPortMappings": [
            {"containerPort": 30080, "hostPort": web, "listenAddress": address},
            {"containerPort": 30053, "hostPort": names, "listenAddress": "127.0.0.1", "protocol": "UDP"},
        ],
    });
    fs::write(
        home.path("kind.yaml"),
        kind_config(&format!("networking: {{ipFamily: dual}}\nnodes: [{node}]")),
    )
    .unwrap();
    home.words("slipway allow").text();
    show(home, "slipway up");
    assert_eq!(home.words("kubectl config current-context").text(), "slipway.dev");
    fs::rename(unshared.path().join("old"), unshared.path().join("new")).unwrap();
    assert_eq!(home.shell("slipway up; docker exec dev-control-plane ls /copy").text(), "new");
    // A slowdown of 3 is below the default, so an emulated cluster gets longer timeouts.
    let kubeadm = home.words("docker exec dev-control-plane cat /kind/kubeadm.conf").text();
    assert_eq!(kubeadm.contains("timeoutForControlPlane: 30m"), rig.backend == "qemu");

    cluster::prove_working(home, 1, Some(30080));
    home.eventually("the port answers", || {
        cluster::fetch(home, &format!("http://{address}:{web}")) == "web-0"
    });
    assert_eq!(cluster::fetch(home, &format!("http://127.0.0.1:{web}")), "");
    let second_address =
        home.words("kubectl get service web-0 -o jsonpath={.spec.clusterIPs[1]}").text();
    expect_in_pod(home, "web-0", &format!("busybox wget -qO- http://[{second_address}]"), "web-0");
    assert_eq!(
        home.words("docker exec dev-control-plane cat /data/greeting").text(),
        "from the host"
    );

    let pushed = format!("localhost:{registry}/pushed:1");
    for name in ["loaded:1", "archived:1", &pushed] {
        home.words("docker import").arg(rig.kit.busybox_image()).arg(name).text();
    }
    home.shell(&format!(
        "docker push {pushed}; docker save archived:1 | busybox gzip -1 >archived"
    ))
    .text();
    home.words("slipway cluster load loaded:1 archived").text();
    home.words("slipway cluster load absent").fails(1, &["no image absent"]);
    home.words("slipway cluster load kind.yaml").fails(1, &["cannot load", "docker save"]);
    assert!(
        home.words("kubectl get configmap -n kube-public local-registry-hosting -o yaml")
            .text()
            .contains(&format!("localhost:{registry}"))
    );

    let pods = [
        ("loaded", "loaded:1"),
        ("archived", "archived:1"),
        ("pushed", &pushed),
        ("mirrored", "quay.io/pushed:1"),
    ];
    let mut objects: Vec<_> =
        pods.iter().map(|(name, image)| cluster::pod(name, image, "sleep 1d")).collect();
    objects.extend(cluster::writer_with_a_claim());
    objects.extend([
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "names", "namespace": "kube-system"}, "spec": {
            "type": "NodePort", "selector": {"k8s-app": "kube-dns"}, "ports": [{"port": 53, "protocol": "UDP", "nodePort": 30053}]}}),
    ]);
    cluster::apply(home, &objects);
    pods.iter().for_each(|(name, _)| expect_in_pod(home, name, "echo runs", "runs"));
    expect_in_pod(home, "writer", "busybox cat /volume/file", "kept");
    home.eventually("the UDP port answers", || {
        let client = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut answer = [0; 512];
        let question = b"id\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
        client.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        client.send_to(question, ("127.0.0.1", names)).unwrap();
        client.recv(&mut answer).is_ok_and(|length| answer[..length].ends_with(&[10, 96, 0, 1]))
    });
    home.words("kubectl delete --wait=false pod/writer pvc/claim").text();
    home.eventually("the volume goes", || {
        home.words("docker exec dev-control-plane ls /var/lib/volumes").text().is_empty()
    });

    home.words("slipway cluster delete dev").text();
    assert_eq!(home.words("slipway cluster list --json").text(), "[]");
}

pub fn the_hosts_own_kind_makes_a_cluster_beside_an_ipv6_one(rig: &Rig) {
    let home = &machine(rig, "docker", "");
    rig.kit.add_program(&Lock::built_in().unwrap(), "kind", "kind").unwrap();
    fs::write(home.path("six.yaml"), kind_config("name: six\nnetworking: {ipFamily: ipv6}"))
        .unwrap();
    show(home, "slipway up");
    show(home, "slipway cluster create --node-image assembled --kind-config six.yaml");
    assert!(home.words("kubectl config view --minify").text().contains("https://[::1]:"));
    cluster::prove_working(home, 1, None);

    let image = home.words("slipway cluster list --json").json()[0]["image"].take();
    let create = format!(
        "eval \"$(slipway env)\"; kind create cluster --name own --kubeconfig own --image {image}"
    );
    assert!(home.shell(&create).status().unwrap().success());
    assert_eq!(
        home.words("kubectl --kubeconfig own get nodes -o name").text(),
        "node/own-control-plane"
    );
    let list = home.words("slipway cluster list --json").json();
    assert_eq!(
        (&list[0]["name"], &list[0]["context"], &list[1]["context"]),
        (&json!("own"), &json!(null), &json!("slipway.six"))
    );
    home.words("slipway cluster load busybox").fails(1, &["--name", "own, six"]);
}

pub fn each_sandbox_gets_a_fresh_cluster(rig: &Rig) {
    let home = &machine(rig, "docker", "kubernetes: {node_image: assembled}");
    // Creating the ConfigMap would fail in a cluster that an earlier run has used.
    let script = "kubectl create configmap mine >&2; kubectl get nodes --no-headers; exit $0";
    for (is_first, code) in [(true, 0), (false, 3)] {
        let outcome = home
            .words("slipway run --logs logs -- sh -ec")
            .args([script, &code.to_string()])
            .outcome();
        assert!(outcome.code == Some(code) && outcome.stdout.contains(" Ready"), "{outcome:?}");
        assert_eq!(outcome.stderr.contains("Preparing a snapshot"), is_first, "{outcome:?}");
    }
    home.shell("grep -q 'Serving securely' logs/pod-kube-apiserver-*.log").text();

    let kubectl = |name: &str, words: &str| {
        home.words(&format!("slipway sandbox exec {name} --on-host -- kubectl {words}"))
    };
    home.words("slipway sandbox create base").text();
    kubectl("base", "create configmap installed").text();
    home.words("slipway sandbox fork base one").text();
    kubectl("one", "delete configmap installed").text();
    kubectl("base", "get configmap installed").text();
    home.words("slipway sandbox delete base one").text();
    assert!(!home.path(".kube/config").exists() && !crate::lifecycle::has_processes(home));
}

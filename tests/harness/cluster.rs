//! What tests and scenarios ask of a cluster, with the host's kubectl.

use serde_json::{Value, json};

use crate::{Run, Sandbox, hub};

/// Preloaded in the assembled node image.
pub const BUSYBOX: &str = "slipway.local/busybox:node";

/// A kind configuration with these further keys.
pub fn kind_config(keys: &str) -> String {
    format!("kind: Cluster\napiVersion: kind.x-k8s.io/v1alpha4\n{keys}\n")
}

pub fn apply(home: &Sandbox, objects: &[Value]) {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
    home.eventually("the objects are accepted", || {
        let outcome = home.words("kubectl apply --validate=false -f -").feed(list.as_bytes());
        eprint!("{}", outcome.stderr);
        outcome.code == Some(0)
    });
}

/// A pod that runs a script of BusyBox's shell.
pub fn pod(name: &str, image: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "name": name } },
        "spec": {
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "main", "image": image, "command": ["sh", "-ec", script] }],
        },
    })
}

/// A pod on `node` that serves its own name over HTTP, and a Service in front of it.
pub fn web_server(name: &str, node: &str, node_port: Option<u16>) -> [Value; 2] {
    let mut pod =
        pod(name, BUSYBOX, "cd /tmp; busybox hostname >index.html; exec busybox httpd -f");
    pod["spec"]["nodeName"] = node.into();
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": name },
        "spec": {
            "type": if node_port.is_some() { "NodePort" } else { "ClusterIP" },
            "ipFamilyPolicy": "PreferDualStack",
            "selector": { "name": name },
            "ports": [{ "port": 80, "nodePort": node_port }],
        },
    });
    [pod, service]
}

/// The pod `writer`, which adds the line `kept` to `/volume/file` each time that it starts, and its `claim`.
pub fn writer_with_a_claim() -> [Value; 2] {
    let mut writer = pod("writer", BUSYBOX, "echo kept >>/volume/file; busybox sleep 1d");
    let spec = &mut writer["spec"];
    spec["securityContext"] = json!({ "runAsUser": 999 });
    spec["volumes"] = json!([{ "name": "v", "persistentVolumeClaim": { "claimName": "claim" } }]);
    spec["containers"][0]["volumeMounts"] = json!([{ "name": "v", "mountPath": "/volume" }]);
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": { "name": "claim" },
        "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } },
    });
    [writer, claim]
}

/// Waits until a script in the pod `name` prints `expected`.
#[track_caller]
pub fn expect_in_pod(home: &Sandbox, name: &str, script: &str, expected: &str) {
    home.eventually(&format!("`{script}` in {name} prints {expected}"), || {
        std::thread::sleep(std::time::Duration::from_secs(3));
        home.command(&["kubectl", "exec", name, "--", "sh", "-c", script]).outcome().stdout.trim()
            == expected
    });
}

/// The body at `url`, or nothing, as the host sees it.
pub fn fetch(home: &Sandbox, url: &str) -> String {
    let client: &[&str] = match cfg!(target_os = "macos") {
        true => &["curl", "--fail", "--silent", "--max-time", "60"],
        false => &["busybox", "timeout", "60", "busybox", "wget", "-qO-"],
    };
    home.command(&[client, &[url]].concat()).outcome().stdout.trim().into()
}

/// Checks that there are `count` nodes and all are Ready, that a pod runs on each that takes pods,
/// and that each such pod reaches the next one's Service by name. The first Service gets `node_port`.
pub fn prove_working(home: &Sandbox, count: usize, node_port: Option<u16>) {
    let mut nodes = Vec::new();
    home.eventually("every node is Ready", || {
        let list: Value =
            serde_json::from_str(&home.words("kubectl get nodes -o json").outcome().stdout)
                .unwrap_or_default();
        nodes = list["items"].as_array().cloned().unwrap_or_default();
        let is_ready = |node: &Value| {
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            conditions
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
        };
        nodes.len() == count && nodes.iter().all(is_ready)
    });
    let hosts: Vec<&str> = (nodes.iter())
        .filter(|node| !node["spec"]["taints"].to_string().contains("control-plane"))
        .filter_map(|node| node["metadata"]["name"].as_str())
        .collect();
    assert!(!hosts.is_empty(), "no node takes pods");
    let name = |index: usize| format!("web-{}", index % hosts.len());
    let servers = hosts
        .iter()
        .enumerate()
        .flat_map(|(index, node)| web_server(&name(index), node, node_port.filter(|_| index == 0)));
    apply(home, &servers.collect::<Vec<_>>());
    for index in 0..hosts.len() {
        let next = name(index + 1);
        expect_in_pod(
            home,
            &name(index),
            &format!(
                "busybox timeout 60 busybox wget -qO- http://{next}.default.svc.cluster.local"
            ),
            &next,
        );
    }
}

/// Checks that a node pulls `image` from the [hub](hub), and that a pod of it resolves that outside
/// name and the host's.
pub fn prove_pulling_and_resolving(home: &Sandbox, image: &str) {
    apply(home, &[pod("pulled", image, "sleep 1d")]);
    for name in [hub::HOST, "host.docker.internal"] {
        let look_up = format!("busybox nslookup -type=a {name}. | busybox sed -n '/^Name/{{n;p}}'");
        expect_in_pod(home, "pulled", &look_up, &format!("Address: {}", hub::ADDRESS));
    }
}

/// Checks that a pod runs the engine's image `source` under a name that no registry has.
pub fn prove_taking_the_engines_image(home: &Sandbox, source: &str) {
    home.command(&["docker", "tag", source, "own"]).text();
    apply(home, &[pod("own", "own", "sleep 1d")]);
    expect_in_pod(home, "own", "echo runs", "runs");
}

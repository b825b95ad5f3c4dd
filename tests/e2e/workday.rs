//! The inner loop on a cluster of two nodes, with the stock clients.

use std::fs;

use serde_json::{Value, json};
use slipway_images::debian::Lock;
use slipway_tests::cluster::{self, expect_in_pod, kind_config};
use slipway_tests::hub::{Access, Hub};
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::default_path::follow;
use crate::lifecycle::state;
use crate::names::{curl, listening, steady_port};
use crate::services::{conda_program, import_traefik};

const TEMPLATES: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      terminationGracePeriodSeconds: 0
      containers: [{name: shop, image: 'shop:chart', imagePullPolicy: IfNotPresent}]
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec: {selector: {app: shop}, ports: [{port: 8000, targetPort: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop}
spec:
  rules:
  {{- range list \"shop.localhost\" \"shop.slipway.localhost\" }}
    - host: {{ . }}
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: shop, port: {number: 8000} } } }]}
  {{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: shop}
spec:
  parentRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: slipway, namespace: slipway-ingress}]
  hostnames: [route.localhost]
  rules:
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs: [{group: '', kind: Service, name: shop, port: 8000, weight: 1}]
";

/// The README's commands for `:latest` and for `:dev`. The second runs on the other node.
const DEPLOY: &str = r#"
    for tag in latest dev; do
        kubectl create deployment $tag --image shop:$tag
        kubectl expose deployment $tag --port 80
        kubectl create ingress $tag --rule "$tag.localhost/*=$tag:80"
    done
    kubectl patch deployment dev -p '{"spec": {"template": {"spec": {"nodeName": "slipway-control-plane"}}}}'
    helm install shop chart"#;

/// The Gateway API's kinds without their schemas and defaults, since its release is out of reach.
fn gateway_kinds() -> Vec<Value> {
    let definition = |kind: &str| {
        let plural = (kind.to_lowercase() + "s").replace("sss", "sses").replace("cys", "cies");
        let version = |name: &str| {
            json!({
                "name": name, "served": true, "storage": name == "v1", "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            })
        };
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.gateway.networking.k8s.io"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": "gateway.networking.k8s.io", "scope": if kind == "GatewayClass" { "Cluster" } else { "Namespaced" },
                "names": {"kind": kind, "plural": plural}, "versions": [version("v1"), version("v1beta1")],
            },
        })
    };
    [
        "BackendTLSPolicy",
        "GatewayClass",
        "Gateway",
        "GRPCRoute",
        "HTTPRoute",
        "ReferenceGrant",
        "TLSRoute",
    ]
    .map(definition)
    .into()
}

fn check_a_pod_without_the_secret_is_refused(home: &Sandbox) {
    cluster::apply(home, &[cluster::pod("stranger", "busybox", "sleep 1d")]);
    home.eventually("a pod without the secret is refused", || {
        home.words("kubectl get pod stranger -o json").text().contains("401 Unauthorized")
    });
    home.words("kubectl delete pod stranger").text();
}

/// What a new pod of `image` prints. It has no pull secret.
fn output_of_a_pod(home: &Sandbox, node: &str, image: &str, policy: &str, script: &str) -> String {
    let mut pod = cluster::pod("once", image, script);
    pod["spec"]["nodeName"] = format!("slipway-{node}").into();
    pod["spec"]["restartPolicy"] = "Never".into();
    pod["spec"]["containers"][0]["imagePullPolicy"] = policy.into();
    cluster::apply(home, &[pod]);
    home.eventually(&format!("a pod of {image} succeeds on the {node}"), || {
        let status = home.words("kubectl get pod once -o json").json()["status"].take();
        let state = status["containerStatuses"][0]["state"].to_string();
        assert!(!state.contains("ErrImage") && !state.contains("InspectError"), "{state}");
        status["phase"] == "Succeeded"
    });
    let output = home.words("kubectl logs once").text();
    home.words("kubectl delete pod once").text();
    output
}

/// The engine has pulled `busybox`.
fn check_the_registry_resolves_a_pulled_tag(home: &Sandbox, hub: &Hub) {
    hub.registry.tokens.admit(Access::Login("ada:lovelace"));
    check_a_pod_without_the_secret_is_refused(home);
    // By the engine's store alone, this tag would seem to have been pulled too.
    home.words("docker tag busybox busybox:tagged").text();
    assert_eq!(output_of_a_pod(home, "worker", "busybox:tagged", "Always", "echo runs"), "runs");
    hub.registry.tokens.admit(Access::Anyone);
}

/// The tag is set in the guest, so the host sees nothing of it.
fn check_the_policy_never_gets_the_build(home: &Sandbox, text: &str) {
    home.in_guest("docker tag shop shop:never").text();
    for node in ["worker", "control-plane"] {
        let script = "busybox cat /site/index.html";
        assert_eq!(output_of_a_pod(home, node, "shop:never", "Never", script), text, "{node}");
    }
}

/// `shop` is the second build.
fn check_the_later_of_an_archive_and_a_tag_wins(home: &Sandbox) {
    let page = || {
        output_of_a_pod(
            home,
            "worker",
            "shop:saved",
            "IfNotPresent",
            "busybox cat /site/index.html",
        )
    };
    home.shell(
        "echo saved >app/index.html; docker build -t shop:saved app; docker save -o saved.tar shop:saved
        docker tag shop shop:saved; slipway cluster load saved.tar",
    )
    .text();
    assert_eq!(page(), "saved");
    home.words("docker tag shop shop:saved").text();
    assert_eq!(page(), "second");
}

fn check_each_layer_is_pulled_once_with_the_pods_secret(home: &Sandbox, hub: &Hub) {
    hub.registry.tokens.admit(Access::Login("ada:lovelace"));
    check_a_pod_without_the_secret_is_refused(home);
    home.words(
        "kubectl create secret docker-registry hub --docker-username ada --docker-password lovelace",
    )
    .text();
    let on = |node: &str| {
        let mut pod = cluster::pod(node, "busybox", "sleep 1d");
        pod["spec"]["nodeName"] = format!("slipway-{node}").into();
        pod["spec"]["imagePullSecrets"] = json!([{"name": "hub"}]);
        pod
    };
    let downloads = || {
        let log = fs::read_to_string(home.path("registry.log")).unwrap();
        log.lines()
            .filter(|line| {
                line.contains("\"GET /v2/library/busybox/blobs/") && line.contains("\" 200 ")
            })
            .count()
    };
    cluster::apply(home, &[on("worker"), on("control-plane")]);
    ["worker", "control-plane"]
        .iter()
        .for_each(|name| expect_in_pod(home, name, "echo runs", "runs"));
    assert_eq!(downloads(), 2, "its layer and its configuration");
    hub.registry.tokens.admit(Access::Anyone);
}

/// Nothing in the Tiltfile is for Slipway. Tilt runs the host's kind, as it does on plain Linux.
fn check_tilt_deploys_a_build(rig: &Rig, home: &Sandbox) {
    let hash = "9752cb2a435ceb90faacfb22c6cfd54d9450758fecd3c2f9c336e9c7a00a297d";
    let tilt = conda_program("tilt", "linux-64/tilt-0.36.3-hffe08d1_0.conda", hash, 33_179_233);
    fs::copy(tilt, rig.kit.program("tilt")).unwrap();
    rig.kit.add_program(&Lock::built_in().unwrap(), "kind", "kind").unwrap();
    let pod = cluster::pod("tilted", "tilted", "sleep 1d");
    fs::write(home.path("tilted.yaml"), pod.to_string()).unwrap();
    fs::write(home.path("Tiltfile"), "docker_build('tilted', 'app')\nk8s_yaml('tilted.yaml')\n")
        .unwrap();
    let log = home.shell("echo tilted >app/index.html; tilt ci --port 0").text();
    assert!(log.contains("Loading image to KIND"), "{log}");
    assert_eq!(home.words("kubectl exec tilted -- busybox cat /site/index.html").text(), "tilted");
    home.shell("tilt down; eval \"$(slipway env)\"; kind load docker-image shop:dev").text();
}

fn check_other_ways_in(home: &Sandbox, port: u64) {
    assert_eq!(
        curl(home, &format!("http://shop.default.slipway.slipway.localhost:{port}")).text(),
        "second"
    );
    let (_proxy, proxy) = listening(&mut home.words("slipway proxy"));
    let pods = home.words("kubectl get pods -l app=shop -o json").json();
    let pod = pods["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        .unwrap();
    let [name, ip] =
        [&pod["metadata"]["name"], &pod["status"]["podIP"]].map(|field| field.as_str().unwrap());
    for host in ["shop.default.svc.cluster.local:8000", ip] {
        assert_eq!(
            curl(home, &format!("--socks5-hostname {proxy} http://{host}")).text(),
            "second"
        );
    }
    let (_forward, address) = listening(&mut home.words(&format!("slipway forward pod/{name}:80")));
    assert_eq!(curl(home, &format!("http://{address}")).text(), "second");
    assert_eq!(
        home.words(&format!("slipway debug pod/{name} -- curl -s localhost")).text(),
        "second"
    );

    let mut ended = cluster::pod("ended", "shop", "echo last >/words; exit 1");
    ended["spec"]["restartPolicy"] = "Never".into();
    cluster::apply(home, &[ended]);
    home.eventually("the pod fails", || {
        home.words("kubectl get pod ended").text().contains("Error")
    });
    assert_eq!(home.words("slipway debug pod/ended -- cat words").text(), "last");
}

pub fn from_a_build_to_the_ingress_and_through_a_sleep(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let hub = Hub::open(&rig.kit, home).unwrap();
    let hash = "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b";
    let helm =
        conda_program("helm", "linux-64/kubernetes-helm-4.2.0-h519d9b9_0.conda", hash, 14_583_884);
    fs::copy(helm, rig.kit.program("helm")).unwrap();
    home.add_docker_plugin("docker-buildx");
    home.shell("mkdir -p app chart/templates").text();
    for (name, text) in [
        ("kind.yaml", &*kind_config("nodes: [{role: control-plane}, {role: worker}]")),
        (
            "app/Dockerfile",
            "FROM busybox\nCOPY index.html /site/\nCMD [\"busybox\", \"httpd\", \"-f\", \"-h\", \"/site\"]",
        ),
        ("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}"),
        ("chart/templates/all.yaml", TEMPLATES),
    ] {
        fs::write(home.path(name), text).unwrap();
    }
    let mut settings = hub.registry.settings();
    settings["kubernetes"] = json!({"node_image": hub.node_image, "kind_config": "kind.yaml", "ingress_image": "traefik:1"});
    settings["idle_sleep"] = "1m".into();
    settings["clusters_sleep"] = true.into();
    home.configure("", settings);
    let run = |script: &str| follow(home, script, |_| {});
    run("slipway up");
    check_each_layer_is_pulled_once_with_the_pods_secret(home, &hub);
    import_traefik(home);
    cluster::apply(home, &gateway_kinds());
    run("slipway up --ingress; slipway trust --print >authority.pem");

    let port = steady_port(home);
    let shows = |text: &str| {
        let trusted = format!("--cacert authority.pem https://shop.slipway.localhost:{port}");
        for way in [
            trusted,
            format!("-k https://shop.localhost:{port}"),
            format!("http://route.localhost:{port}"),
            format!("http://latest.localhost:{port}"),
            format!("http://dev.localhost:{port}"),
        ] {
            home.eventually(&way, || curl(home, &way).outcome().stdout.trim() == text);
        }
    };
    // A build would have the client fetch a token, and only the guest knows the hub's name.
    run("docker pull busybox");
    check_the_registry_resolves_a_pulled_tag(home, &hub);
    let build = "docker build -t shop -t shop:dev -t shop:chart app";
    run(&format!("echo first >app/index.html; {build}; {DEPLOY}"));
    shows("first");
    check_the_policy_never_gets_the_build(home, "first");
    run(&format!(
        "echo second >app/index.html; {build}; kubectl rollout restart deployment shop latest dev
        for name in shop latest dev; do kubectl rollout status deployment $name; done"
    ));
    shows("second");
    check_the_policy_never_gets_the_build(home, "second");
    check_the_later_of_an_archive_and_a_tag_wins(home);
    check_other_ways_in(home, port);
    check_tilt_deploys_a_build(rig, home);

    // With no registry in reach, as in a sandbox without a network, the engine's pulled image serves.
    drop(hub);
    assert_eq!(output_of_a_pod(home, "worker", "busybox", "Always", "echo runs"), "runs");

    // The first client arrives after the memory has been saved, and the second during the save.
    let sleeps = || home.words("slipway logs --supervisor").text().matches("is asleep").count();
    let earlier = sleeps();
    home.eventually("it sleeps", || sleeps() > earlier);
    let start = std::time::Instant::now();
    assert_eq!(home.words("kubectl get deployment shop -o name").text(), "deployment.apps/shop");
    println!("kubectl was answered after {:.1?}", start.elapsed());
    home.eventually("it sleeps again", || state(home) == "asleep");
    assert_eq!(curl(home, &format!("http://shop.localhost:{port}")).text(), "second");
}

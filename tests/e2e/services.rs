//! A long test of what connects a cluster's pods with the host.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::conda::Programs;
use slipway_images::debian::Lock;
use slipway_tests::cluster::{self, expect_in_pod, kind_config};
use slipway_tests::corporate_proxy::{CorporateProxy, SERVER};
use slipway_tests::{Run, Sandbox, free_port};

use crate::Rig;

/// Downloads one program from a conda-forge package.
pub fn conda_program(name: &str, path: &str, sha256: &str, size: u64) -> PathBuf {
    let package = json!({ "path": path, "sha256": sha256, "size": size, "programs": [name] });
    let programs: Programs =
        serde_json::from_value(json!({ "kubernetes": "", "package": [package] })).unwrap();
    programs.fetch(name, &slipway_tests::packages().unwrap().1, &Silent).unwrap()
}

/// A real ingress controller, as the engine's image `traefik:1`.
pub fn import_traefik(home: &Sandbox) {
    let hash = "3b807f754028a8c3df7e3f3abc88c441b33dc6d85601ec14faaca91b106a448a";
    let program =
        conda_program("traefik", "linux-64/traefik-3.7.1-h1266ff2_0.conda", hash, 88_791_147);
    let mut image = TarWriter::create(&home.path("traefik.tar")).unwrap();
    image.copy("traefik", 0o755, &program).unwrap();
    let cache = slipway_tests::packages().unwrap().1;
    for (_, package) in Lock::built_in().unwrap().fetch(&["libc"], &cache, &Silent).unwrap() {
        image.package(&package).unwrap();
    }
    ["lib", "lib64"].iter().for_each(|name| image.symlink(name, &format!("usr/{name}")).unwrap());
    image.finish().unwrap();
    home.command(&[
        "docker",
        "import",
        "-c",
        "ENTRYPOINT [\"/traefik\"]",
        "traefik.tar",
        "traefik:1",
    ])
    .text();
}

fn ingress(port: u16) -> Vec<Value> {
    let mut controller = cluster::pod("traefik", "traefik:1", "");
    let spec = &mut controller["spec"];
    spec["containers"][0]["command"] =
        json!(["/traefik", "--providers.kubernetesingress", "--global.checknewversion=false"]);
    let backend = json!({ "service": { "name": "web", "port": { "number": 80 } } });
    vec![
        controller,
        json!({ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": { "name": "traefik" },
            "roleRef": { "kind": "ClusterRole", "name": "cluster-admin" },
            "subjects": [{ "kind": "ServiceAccount", "name": "default", "namespace": "default" }] }),
        json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "traefik" }, "spec": {
            "type": "LoadBalancer", "externalTrafficPolicy": "Local", "selector": { "name": "traefik" },
            "ports": [{ "port": port, "targetPort": 80 }] } }),
        json!({ "apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": { "name": "web" }, "spec": {
            "rules": [{ "host": "localhost", "http": { "paths": [{ "path": "/", "pathType": "Prefix", "backend": backend }] } }] } }),
    ]
}

pub fn load_balancers_and_an_ingress_reach_the_host(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let direct = free_port();
    let routed = free_port();
    let corporate = CorporateProxy::open(home).unwrap();
    let settings = json!({
        "backend": rig.backend, "memory": 5, "ca_certificates": "office.pem", "env": { "HTTPS_PROXY": corporate.proxy },
        "kubernetes": { "node_image": "assembled", "kind_config": "kind.yaml" },
    });
    fs::create_dir(home.path("data")).unwrap();
    let node =
        "nodes: [{role: control-plane, extraMounts: [{hostPath: data, containerPath: /data}]}]";
    fs::write(home.path("kind.yaml"), kind_config(node)).unwrap();
    home.configure("", settings);
    assert!(home.words("slipway up").status().unwrap().success());
    fs::write(home.path("data/later"), "live").unwrap();
    assert_eq!(home.words("docker exec slipway-control-plane cat /data/later").text(), "live");

    let [web, mut service] = cluster::web_server("web", "slipway-control-plane", None);
    let mut balancer = service.clone();
    balancer["metadata"]["name"] = "direct".into();
    balancer["spec"]["type"] = "LoadBalancer".into();
    balancer["spec"]["ports"] = json!([{ "port": direct, "targetPort": 80 }]);
    let pulled = cluster::pod("pulled", &format!("{SERVER}/nodes"), "");
    cluster::apply(home, &[web, service.take(), balancer, pulled]);
    let answers = |url: String| home.eventually(&url, || cluster::fetch(home, &url) == "web");
    answers(format!("http://127.0.0.1:{direct}"));
    home.eventually("the Service has its address", || {
        home.words("kubectl get service direct").outcome().stdout.contains("localhost")
    });
    expect_in_pod(
        home,
        "web",
        &format!("busybox wget -qO- http://host.docker.internal:{direct}"),
        "web",
    );
    home.eventually("the node pulls by the proxy", || {
        corporate.has_read("/v2/nodes/manifests/latest")
    });
    home.words("kubectl delete --wait=false pod/pulled").text();

    cluster::apply(home, &cluster::writer_with_a_claim());
    expect_in_pod(home, "writer", "busybox cat /volume/file", "kept");
    assert!(home.shell("slipway down; slipway up").status().unwrap().success());
    answers(format!("http://127.0.0.1:{direct}"));
    expect_in_pod(home, "writer", "busybox head -n 2 /volume/file", "kept\nkept");

    home.words("kubectl delete --wait=false service/direct").text();
    home.eventually("the port closes", || {
        std::net::TcpStream::connect(("127.0.0.1", direct)).is_err()
    });

    import_traefik(home);
    cluster::apply(home, &ingress(routed));
    answers(format!("http://localhost:{routed}"));
}

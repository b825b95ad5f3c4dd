//! A cluster that is usable as soon as `up` or `cluster reset` returns, with no further waiting.

use std::fs;

use serde_json::json;
use slipway_guest::boot::DATA_DISK;
use slipway_tests::cluster::{self, expect_in_pod, kind_config};
use slipway_tests::hub::Hub;
use slipway_tests::{Run, Sandbox, free_port};

use crate::Rig;
use crate::default_path::follow;
use crate::names::{curl, steady_port};
use crate::services::import_traefik;

const NODE: &str = "docker exec slipway-control-plane";

fn deploy_a_shop(home: &Sandbox, balancer_port: u16) {
    let [web, mut service] = cluster::web_server("web", "slipway-control-plane", None);
    service["spec"]["type"] = "LoadBalancer".into();
    service["spec"]["ports"] = json!([{ "port": balancer_port, "targetPort": 80 }]);
    cluster::apply(home, &[web, service]);
    cluster::apply(home, &cluster::writer_with_a_claim());
    let rule = format!("--rule shop.test/*=web:{balancer_port}");
    home.words(&format!("kubectl create ingress shop {rule}")).text();
    expect_in_pod(home, "writer", "busybox cat /volume/file", "kept");
    expect_in_pod(home, "web", "ulimit -n", "1048576");
}

/// Nothing here is tried twice.
fn check_the_shop_answers(home: &Sandbox, balancer_port: u16) {
    assert_eq!(cluster::fetch(home, &format!("http://127.0.0.1:{balancer_port}")), "web");
    let through_the_ingress = format!("-H Host:shop.test http://localhost:{}", steady_port(home));
    assert_eq!(curl(home, &through_the_ingress).text(), "web");
    let by_name = format!("http://web.default.svc.cluster.local:{balancer_port}");
    let ask = format!("kubectl exec writer -- busybox wget -qO- {by_name}");
    assert_eq!(home.words(&ask).text(), "web");
    let pods = home.words("kubectl get pods --all-namespaces --no-headers").text();
    assert!(pods.lines().all(|pod| pod.contains(" 1/1 ")), "{pods}");
}

fn check_the_names(home: &Sandbox, balancer_port: u16) {
    let port = steady_port(home);
    let ask = |host: &str, more: &str| {
        curl(home, &format!("-H Host:{host} {more}http://localhost:{port}")).outcome().stdout
    };
    home.eventually("the ingress has the rule", || ask("shop.test", "").trim() == "web");
    assert_eq!(ask("shop.test", "-H Origin:http://shop.test ").trim(), "web");
    assert!(ask("shop.test", "-H Origin:http://other.test ").contains("a page of another site"));
    assert!(ask("shop.test", "-H Referer:http://other.test/ ").contains("a page of another site"));
    assert_eq!(
        ask("shop.test", "-H Referer:http://other.test/ -H Accept:text/html ").trim(),
        "web"
    );
    home.words("kubectl create ingress any --rule *.wild.test/*=web:80").text();
    for host in ["other.test", "www.wild.test"] {
        assert!(ask(host, "").contains("a name must end in .localhost"), "{host}");
    }

    for short in ["web", "web.default", "web.slipway"] {
        assert_eq!(ask(&format!("{short}.slipway.localhost"), "").trim(), "web");
    }
    home.words("kubectl -n kube-public create service clusterip web --tcp 80").text();
    // The proxy keeps its connections to a name, so this request names another port.
    let answer = ask("web.slipway.localhost:1", "");
    assert!(answer.contains("web.kube-public.slipway.slipway.localhost"), "{answer}");
    let shown = home.words("slipway cluster show").text();
    assert!(shown.contains(&format!("localhost:{balancer_port}/tcp")), "{shown}");
}

/// No registry has metrics-server's image, so this shows only that its objects are accepted.
fn check_a_metrics_server_that_cannot_start_is_named(home: &Sandbox) {
    let mut settings: serde_json::Value =
        serde_json::from_slice(&fs::read(home.path("slipway.yaml")).unwrap()).unwrap();
    settings["kubernetes"]["metrics"] = true.into();
    home.configure("", &settings);
    home.words("slipway up")
        .env("SLIPWAY_STALL_SECONDS", "40")
        .fails(1, &["its metrics-server made no progress", "registry.k8s.io", "metrics_image"]);
    home.words("kubectl get apiservice v1beta1.metrics.k8s.io").fails(1, &["NotFound"]);
    let registration = include_bytes!("../../launcher/src/cluster/addons/metrics-api.yaml");
    let outcome = home.words("kubectl apply --dry-run=server -f -").feed(registration);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    settings["kubernetes"]["metrics"] = false.into();
    home.configure("", settings);
    home.words("slipway up").text();
    home.words("kubectl get namespace slipway-metrics").fails(1, &["NotFound"]);
}

pub fn a_cluster_is_usable_at_once_after_a_restart_and_a_reset(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let hub = Hub::open(&rig.kit, home).unwrap();
    let balancer_port = free_port();
    fs::create_dir(home.path("data")).unwrap();
    let node = "nodes: [{extraMounts: [{hostPath: data, containerPath: /var/data}]}]";
    fs::write(home.path("kind.yaml"), kind_config(node)).unwrap();
    let mut settings = hub.registry.settings();
    settings["kubernetes"] = json!({
        "node_image": hub.node_image, "kind_config": "kind.yaml", "ingress_image": "traefik:1",
    });
    home.configure("", settings);
    let run = |script: &str| {
        let mut said = String::new();
        follow(home, script, |line| said += line);
        said
    };
    assert!(!run("slipway up").contains("warning"));
    import_traefik(home);
    assert!(run("slipway up --ingress").contains("serves Ingresses but no HTTPRoutes"));
    deploy_a_shop(home, balancer_port);
    check_the_names(home, balancer_port);

    run("slipway cluster save");
    home.shell(&format!(
        "kubectl exec writer -- sh -c 'echo later >>/volume/file'; kubectl create configmap later
        kubectl delete ingress shop; {NODE} touch /later /var/later /var/data/users
        docker run -d --name other --network none busybox busybox sleep 1d"
    ))
    .text();
    home.words("slipway cluster reset").fails(1, &["nothing was reset"]);
    assert!(!run("echo y | slipway cluster reset").contains("warning"));
    check_the_shop_answers(home, balancer_port);
    home.words("kubectl get configmap later").fails(1, &["NotFound"]);
    assert_eq!(home.words("kubectl exec writer -- busybox cat /volume/file").text(), "kept\nkept");
    home.shell(&format!("{NODE} test ! -e /later -a ! -e /var/later; test -e data/users")).text();
    assert_eq!(home.words("docker inspect -f {{.State.Running}} other").text(), "true");

    assert!(!run("docker rm -f other; slipway down; slipway up").contains("warning"));
    check_the_shop_answers(home, balancer_port);
    check_a_metrics_server_that_cannot_start_is_named(home);

    run("slipway cluster delete slipway");
    assert_eq!(home.in_guest(&format!("ls {DATA_DISK}/saved-clusters/1")).text(), "");
}

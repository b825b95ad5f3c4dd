//! A cluster without kube-proxy, on a LAN that has servers in the cluster's ranges.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use serde_json::json;
use slipway_tests::cluster::kind_config;
use slipway_tests::offline::add_address;
use slipway_tests::{Run, Sandbox, has_hardware_kvm};

use super::egress::{ELSEWHERE, in_a_network_of_its_own};
use super::world::World;

const AMONG_SERVICES: Ipv4Addr = Ipv4Addr::new(10, 96, 7, 7);
const AMONG_PODS: Ipv4Addr = Ipv4Addr::new(10, 244, 7, 7);
const PORT: u16 = 8080;
const NETWORKING: &str =
    "networking: {ipFamily: dual, disableDefaultCNI: true, kubeProxyMode: none}";

/// A script that prints which of the test's servers it can connect to.
fn connect_to_each() -> String {
    format!(
        r#"try() {{ if (: <"/dev/tcp/$2/{PORT}") 2>/dev/null; then printf '%s ' "$1"; fi; }}
        try service {AMONG_SERVICES}; try pod {AMONG_PODS}; try elsewhere {ELSEWHERE}"#
    )
}

/// How many of an IPv6 Service's and an IPv6 pod's addresses the guest would send to its gateway.
fn routed_by_ipv6(home: &Sandbox) -> usize {
    let script = "for ip in fd00:10:96::7 fd00:10:244:7::7; do ip route get $ip || :; done";
    home.in_guest(script).text().matches("dev eth0").count()
}

fn check_blocked(home: &Sandbox, when: &str) {
    let mut in_node = home.words("docker exec slipway-control-plane bash -c");
    assert_eq!(in_node.arg(connect_to_each()).text(), "elsewhere", "{when}");
    assert_eq!(routed_by_ipv6(home), 0, "{when}");
}

pub fn a_clusters_ranges_end_in_the_guest(world: &World) {
    // No download is possible in the namespace.
    world.kit.add_images(&["--node-image", "assembled"]).unwrap();
    in_a_network_of_its_own(|| {
        add_address("lo:4", AMONG_SERVICES).and_then(|()| add_address("lo:5", AMONG_PODS)).unwrap();
        let _server = TcpListener::bind(("0.0.0.0", PORT)).unwrap();
        // The world's own home is in memory, which is too small for a node.
        let home = &Sandbox::new(&world.kit);
        fs::write(home.path("kind.yaml"), kind_config(NETWORKING)).unwrap();
        let backend = if has_hardware_kvm() { "kvm" } else { "qemu" };
        let kubernetes = json!({ "node_image": "assembled", "kind_config": "kind.yaml" });
        home.configure(
            "",
            json!({ "backend": backend, "memory": "4GiB", "kubernetes": kubernetes }),
        );

        home.words("slipway up").text();
        check_blocked(home, "after the creation");
        home.shell("slipway snapshot save; slipway snapshot restore").text();
        check_blocked(home, "after a restore");
        home.words("slipway restart").text();
        check_blocked(home, "after a restart");

        home.words("slipway cluster delete slipway").text();
        assert_eq!(home.in_guest(&connect_to_each()).text(), "service pod elsewhere");
        assert_eq!(routed_by_ipv6(home), 2);
    });
}

//! A sandbox on a host whose whole network is this test's.

use std::net::{Ipv4Addr, TcpListener};
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use slipway_tests::Run;
use slipway_tests::offline::add_address;

use super::world::World;

const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 7, 7);
pub const ON_THE_LAN: Ipv4Addr = Ipv4Addr::new(10, 7, 7, 7);
pub const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);

/// The names of the servers and files that a sandbox with these settings can reach.
fn reached(world: &World, further: serde_json::Value) -> String {
    let home = &world.home;
    world.configure_project(further);
    let look = format!(
        r#"try() {{ if (: <"$2") 2>/dev/null; then printf '%s ' "$1"; fi; }}
        try database /dev/tcp/192.168.211.1/5432
        try other-port /dev/tcp/192.168.211.1/8080
        try link-local /dev/tcp/{LINK_LOCAL}/8080
        try lan /dev/tcp/{ON_THE_LAN}/8080
        try elsewhere /dev/tcp/{ELSEWHERE}/8080
        try home "$0"
        # As its root, the guest can also send the loopback's own address out.
        sysctl -qw net.ipv4.conf.all.route_localnet=1
        ip route add table local 127.0.0.7 via 192.168.211.1
        try loopback /dev/tcp/127.0.0.7/8080"#
    );
    let mut run = world.command("slipway run --in-guest --record-egress -- bash -ec");
    run.arg(look).arg(home.path(".kube/config")).current_dir(home.path("project")).text()
}

/// Runs `test`, and the threads and processes that it starts, in a new network namespace.
pub fn in_a_network_of_its_own(test: impl FnOnce() + Send) {
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        for (name, address) in [
            ("lo", Ipv4Addr::LOCALHOST),
            ("lo:1", LINK_LOCAL),
            ("lo:2", ELSEWHERE),
            ("lo:3", ON_THE_LAN),
        ] {
            add_address(name, address).unwrap();
        }
        test();
    };
    thread::scope(|scope| drop(scope.spawn(enter)));
}

pub fn a_sandbox_reaches_only_what_it_is_allowed(world: &World) {
    in_a_network_of_its_own(|| {
        let _servers = [5432, 8080].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap());
        assert_eq!(reached(world, serde_json::json!({})), "elsewhere");
        let opened = ["host:5432", "link-local", "10.7.0.0/16"];
        let allowing = serde_json::json!({ "sandbox_allows": opened, "mounts": ["~/.kube:ro"] });
        assert_eq!(reached(world, allowing), "database link-local lan elsewhere home");
        let list = fs::read_to_string(world.home.path("project/slipway-egress.yaml")).unwrap();
        assert_eq!(
            list.split_whitespace().collect::<String>().replace('"', ""),
            format!("allow:-{ELSEWHERE}:8080")
        );
    });
}

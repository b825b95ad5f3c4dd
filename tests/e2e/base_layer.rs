//! New machines that start from one base layer.

use std::collections::BTreeSet;

use serde_json::json;
use slipway_tests::{Run, Sandbox, cluster};

use crate::Rig;
use crate::default_path::follow;

/// One line for each ID or key that two machines must not share.
const IDENTITY: &str = "cat /etc/machine-id; docker info --format '{{.ID}}'
    sha256sum /etc/ssh/ssh_host_ed25519_key
    docker exec slipway-control-plane sh -c 'cat /etc/machine-id; cd /etc/kubernetes/pki; sha256sum *.key etcd/*.key'";

pub fn two_clusters_from_one_base_share_no_key(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let kubernetes = json!({ "node_image": "assembled" });
    home.configure("", json!({ "backend": rig.backend, "memory": 4, "kubernetes": kubernetes }));
    let create = || {
        let mut steps = String::new();
        follow(home, "slipway up", |line| steps += line);
        (steps, home.in_guest(IDENTITY).text())
    };
    let (first_steps, first_identity) = create();
    assert!(first_steps.contains("Keeping the node image"), "{first_steps}");
    home.in_guest("docker volume create private; touch /srv/private").text();
    home.words("slipway delete --force").text();
    assert!(home.words("slipway image list").text().contains("base-"));

    let (second_steps, second_identity) = create();
    assert!(!second_steps.contains("the node image"), "{second_steps}");
    let lines: Vec<&str> = first_identity.lines().chain(second_identity.lines()).collect();
    assert!(lines.len() > 20 && BTreeSet::from_iter(&lines).len() == lines.len(), "{lines:#?}");
    home.in_guest("test ! -e /srv/private; ! docker volume inspect private").text();

    home.words("slipway prune prepared-sandboxes --force").text();
    assert!(!home.words("slipway image list").text().contains("base-"));
    cluster::prove_working(home, 1, None);
}

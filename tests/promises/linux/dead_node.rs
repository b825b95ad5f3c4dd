//! A cluster whose node does not stay up.

use std::fs;

use slipway_tests::Run;

use super::mock::DEAD_NODE_FILE;
use super::world::World;

pub fn a_node_that_ends_as_it_starts_is_explained(world: &World) {
    let log = world.home.path(DEAD_NODE_FILE);
    fs::write(&log, "mkdir /var/lib/kubelet: no space left on device").unwrap();
    let words = ["slipway-control-plane has stopped", "/var/lib/kubelet", "raise `disk`"];
    world.command("slipway up").fails(1, &words);

    fs::remove_file(log).unwrap();
    world.command("slipway up").text();
}

use std::fs;

use slipway_tests::{Run, Sandbox};

use crate::Rig;

/// Returns the names of the trials that have passed.
fn passed(rig: &Rig, flags: &str) -> String {
    let home = &Sandbox::new(&rig.kit);
    // The images are built already, and no test may query a public DNS server.
    home.configure(
        "",
        "mirrors: {debian: 'http://mirror.test'}\ndns_hosts: {mirror.test: 192.0.2.1}",
    );
    let command = format!("slipway doctor --selftest --json --backend {}{flags}", rig.backend);
    let report = home.words(&command).json();
    assert_eq!(report["host"]["backend"], rig.backend);
    assert_eq!(
        fs::read_dir(home.machine_file("").with_file_name(".run")).unwrap().count(),
        1,
        "only the locks' directory"
    );
    assert_eq!(home.words("slipway list --json").text(), "[]");
    let results = report["results"].as_array().unwrap().iter();
    let passed = results.filter(|result| result["verdict"] == "passed");
    passed.map(|result| result["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

pub fn each_trial_passes_and_nothing_is_left(rig: &Rig) {
    assert_eq!(passed(rig, ""), "machine container share lock port dns snapshot");
}

pub fn podman_passes_too(rig: &Rig) {
    rig.kit.add_images(&["--engine", "podman"]).unwrap();
    for engine in ["podman", "podman-rootless"] {
        assert!(passed(rig, &format!(" --engine {engine}")).ends_with("port dns snapshot"));
    }
}

pub fn a_cluster_is_tried_on_request(rig: &Rig) {
    assert!(passed(rig, " --kubernetes --node-image assembled").ends_with("snapshot cluster"));
}

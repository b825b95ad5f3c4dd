//! Runs the `slipway` lines of the manual's examples in order, against the mock guest.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use slipway_tests::Run;

use super::mock::serve;
use super::world::World;

/// The mock runs no container, and tests cannot download upstream releases. End-to-end tests cover
/// these commands. `launcher/tests` runs `tools install` without a download.
const NOT_FOR_THE_MOCK: [&str; 15] = [
    "--in-guest",
    "--ingress",
    "--selftest",
    "api",
    "cluster reset",
    "cp",
    "dashboard",
    "exec",
    "debug",
    "forward",
    "proxy",
    "ssh",
    "tools",
    "trust",
    "volume",
];

/// Creates the files and programs that the examples assume.
fn set_up(world: &World) {
    let home = &world.home;
    fs::copy(home.path("slipway.yaml"), home.path("ci.yaml")).unwrap();
    fs::write(home.path("kind.yaml"), "kind: Cluster\napiVersion: kind.x-k8s.io/v1alpha4").unwrap();
    fs::create_dir_all(home.path(".colima/default")).unwrap();
    fs::write(home.path(".colima/default/colima.yaml"), "cpu: 1").unwrap();
    let other_engine = UnixListener::bind(home.path(".colima/default/docker.sock")).unwrap();
    std::thread::spawn(move || {
        other_engine
            .incoming()
            .flatten()
            .for_each(|client| drop(serve(client, &serde_json::json!([]))))
    });
    for client in ["kubectl", "make"].map(|name| world.kit.program(name)) {
        fs::write(&client, "#!/bin/sh\ngrep -q client-key-data \"$KUBECONFIG\"").unwrap();
        fs::set_permissions(client, PermissionsExt::from_mode(0o755)).unwrap();
    }
}

pub fn the_manuals_commands_run(world: &World) {
    set_up(world);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut count = 0;
    for page in
        pages.chain([root.join("README.md")]).filter(|page| page.extension().unwrap() == "md")
    {
        let text = fs::read_to_string(&page).unwrap().replace("cargo run --release --", "slipway");
        let needs_a_guest = |line: &str| {
            let command = format!("{} ", line.split(" # ").next().unwrap());
            NOT_FOR_THE_MOCK.iter().any(|words| command.contains(&format!(" {words} ")))
        };
        let lines: Vec<&str> = text
            .lines()
            .filter(|line| line.starts_with("    slipway ") && !needs_a_guest(line))
            .collect();
        for line in &lines {
            println!("{}:{line}", page.display());
            world.command("sh -ec").arg(line).text();
        }
        count += lines.len();
        world.command("slipway delete --force").text();
    }
    assert!(count > 20, "only {count} commands were found");
}

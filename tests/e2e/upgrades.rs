//! What users have stored, under a later Slipway.

use std::fs;

use slipway_tests::{Kit, Run, Sandbox, cluster};

use crate::Rig;

pub const RELEASE_VARIABLE: &str = "SLIPWAY_TEST_RELEASE";

pub fn each_stored_machine_boots_with_all_that_it_had(rig: &Rig) {
    let fixtures = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/stored")).unwrap();
    let fixtures = fixtures.map(|entry| entry.unwrap().path());
    let fixtures: Vec<_> = fixtures
        .filter(|path| path.extension().is_some_and(|extension| extension == "gz"))
        .collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let home = &Sandbox::new(&rig.kit);
        home.words("tar -x -f").arg(fixture).text();
        // Without its lock file, the machine gets the current system disk.
        fs::remove_file(home.path("home/config/slipway.lock")).unwrap();
        let has_layers = home.path("home/machines/default/snapshots/layered").exists();
        let last_snapshot = if has_layers { "layered" } else { "first" };
        let script = format!(
            "export SLIPWAY_HOME=$PWD/home; trap 'slipway delete --force' EXIT
            read_note() {{
                docker image inspect links >/dev/null; docker import \"$0\" busybox >/dev/null
                docker run --rm -v \"$(docker inspect -f '{{{{range .Mounts}}}}{{{{.Name}}}}{{{{end}}}}' reader):/notes\" busybox cat /notes/note
            }}
            slipway up --backend {}; read_note
            slipway snapshot restore first --cold; read_note
            slipway snapshot restore {last_snapshot} --cold; read_note",
            rig.backend
        );
        let notes = home.shell(&script).arg(rig.kit.busybox_image()).text();
        let last_note = if has_layers { "second" } else { "first" };
        assert_eq!(notes, format!("second\nfirst\n{last_note}"));
    }
}

/// The variable names the `slipway` of an earlier release. A cluster's disk is too large to store.
pub fn a_cluster_of_an_earlier_release_comes_up(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    fs::write(home.path("kind.yaml"), include_str!("../fixtures/slow-host.kind.yaml")).unwrap();
    let create = format!(
        r#""$0" up --backend {} --node-image assembled --kind-config kind.yaml; kubectl create configmap kept; "$0" down"#,
        rig.backend
    );
    let mut release = home.shell(&create);
    release.arg(std::env::var_os(RELEASE_VARIABLE).unwrap());
    // The earlier release builds its own images, so keep them between test runs.
    assert!(
        release.env("SLIPWAY_CACHE", Kit::lasting_cache().unwrap()).status().unwrap().success()
    );

    assert!(home.words("slipway up").status().unwrap().success());
    home.words("kubectl get configmap kept").text();
    cluster::prove_working(home, 1, None);
}

pub fn another_system_disk_keeps_containers_volumes_and_clusters(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let settings =
        format!("backend: {}\nmemory: 5GiB\nkubernetes: {{node_image: assembled}}", rig.backend);
    fs::write(home.path("slipway.yaml"), settings).unwrap();
    home.shell("slipway up; slipway ssh -- which rsync; kubectl create configmap kept").text();
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    home.words("docker run --name counter -v counts:/counts busybox sh -c")
        .arg("echo -n + >>/counts/file; cat /counts/file")
        .text();

    // Other packages give another disk, just as newer ones do.
    home.shell("slipway down; slipway lock").text();
    let lock = fs::read_to_string(home.path("slipway.lock")).unwrap();
    let entries: Vec<&str> =
        lock.split("\n\n").filter(|entry| !entry.contains("name = \"rsync\"")).collect();
    fs::write(home.path("slipway.lock"), entries.join("\n\n")).unwrap();
    home.words("slipway up").text();
    assert_eq!(home.in_guest("command -v rsync || echo absent").text(), "absent");
    assert_eq!(home.words("docker start -a counter").text(), "++");
    home.words("kubectl get configmap kept").text();
    cluster::prove_working(home, 1, None);
}

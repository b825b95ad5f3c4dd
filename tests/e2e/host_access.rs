//! What a machine takes from the user's Docker set-up and from the host: logins, sockets, and a fuller kernel.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;

use slipway_tests::hub::{Access, Hub};
use slipway_tests::{Run, Sandbox};

use crate::Rig;

pub fn a_read_only_docker_config_does_not_fail_up(rig: &Rig) {
    let home = rig.up();
    let script = r#"mkdir -p managed; echo '{}' >managed/store.json; chmod 444 managed/store.json
        ln -sf store.json managed/config.json; export DOCKER_CONFIG=$PWD/managed
        slipway up; test -L managed/config.json; eval "$(slipway env)"; docker ps --quiet"#;
    let outcome = home.shell(script).outcome();
    assert!(outcome.code == Some(0) && outcome.stderr.contains("slipway env"), "{outcome:?}");
    assert!(!outcome.stderr.contains("docker context use"), "{outcome:?}");
}

pub fn a_mounted_socket_outlasts_a_restart_and_goes_with_its_container(rig: &Rig) {
    let home = rig.up();
    let directory = slipway_tests::unshared_directory();
    let socket = directory.path().join("db.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        listener.incoming().try_for_each(|client| client?.write_all(b"host"))
    });
    home.in_shared_home("true").text();
    let run = r#"docker run -d --name client --restart always --stop-signal KILL \
        -v /:/guest:ro -v "$PWD/probe:/probe" -v "$0:/db" busybox sleep 1d"#;
    home.shell(run).arg(&socket).text();
    home.words("slipway restart").text();
    assert_eq!(home.words("docker exec client /probe ask /db").text(), "host");

    home.words("docker rm -f client").text();
    let ask = format!("./probe ask-once /run/host-services/sockets{}", socket.display());
    home.eventually("the guest loses the socket", || home.in_shared_home(&ask).text() != "host");
}

pub fn a_private_image_is_pulled_with_the_users_login_but_not_for_a_sandbox(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    let hub = Hub::open(&rig.kit, home).unwrap();
    hub.registry.tokens.admit(Access::Login("ada:lovelace"));
    let mut settings = hub.registry.settings();
    settings["load"] = serde_json::json!([format!("{}/library/busybox", hub.registry.name)]);
    home.configure("", &settings);
    home.words("slipway up").fails(1, &["cannot pull", "run `docker login`"]);
    home.words(&format!("docker login -u ada -p lovelace {}", hub.registry.name)).text();
    home.words("slipway up").text();
    assert_eq!(home.in_guest("grep -rls YWRhOmxvdmVsYWNl /run/tmp.* ~ || :").text(), "");
    home.words("slipway down").text();
    settings["sandbox_allows"] = "host".into();
    home.configure("", &settings);
    home.words("slipway lock").text();
    assert!(fs::read_to_string(home.path("slipway.lock")).unwrap().contains("busybox@sha256:"));
    fs::create_dir(home.path("project")).unwrap();
    fs::copy(home.path("office.pem"), home.path("project/office.pem")).unwrap();
    home.configure("project", settings);
    crate::sandboxes::run(home, "--in-guest", "true")
        .fails(1, &["a sandbox gets none of your logins"]);
}

pub fn the_generic_kernel_has_the_drivers_that_the_usual_one_names_it_for(rig: &Rig) {
    let use_drivers = "docker run --rm --cap-add NET_ADMIN --device /dev/ppp busybox \
        sh -ec 'exec 3<>/dev/ppp; busybox ip link add can type vcan'";
    let home = rig.up();
    home.shell(use_drivers).fails(127, &["set `kernel: generic`"]);
    home.words("slipway down").text();
    let home = &Sandbox::new(&rig.kit);
    fs::write(home.path("slipway.yaml"), "kernel: generic").unwrap();
    home.words(&format!("slipway up --backend {}", rig.backend)).text();
    home.words("docker import").arg(rig.kit.busybox_image()).arg("busybox").text();
    home.shell(use_drivers).text();
}

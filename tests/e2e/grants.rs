//! What a guest gets of the user's settings and of Slipway's own files.

use std::fs;

use serde_json::json;
use slipway_tests::{Run, Sandbox};

use crate::Rig;
use crate::sandboxes::run;

pub fn a_sandbox_gets_no_grant_of_the_profile_and_follows_what_provision_reads(rig: &Rig) {
    let home = &Sandbox::new(&rig.kit);
    home.shell(
        "mkdir -p project .ssh .config/slipway; echo key >.ssh/key; echo 1 >project/version",
    )
    .text();
    // The first three keys are as `import colima` writes them.
    let profile = json!({
        "mounts": ["~:rw,any-owner"], "forward_agent": true, "env": { "PASSWORD": "hunter2" },
        "backend": rig.backend, "cpus": 1, "memory": "1G", "secrets": { "TOKEN": { "hosts": "a.test" } },
    });
    fs::write(home.path(".config/slipway/default.yaml"), profile.to_string()).unwrap();
    let source = home.path("project/version").to_string_lossy().replace('\'', r"'\''");
    let project = json!({ "provision": [{ "script": format!("cp '{source}' /opt/version") }] });
    fs::write(home.path("project/slipway.yaml"), project.to_string()).unwrap();
    let outcome = |flags: &str, script: &str| {
        let mut command = run(home, flags, script);
        command.env("TOKEN", "hunter2").env("ALL_PROXY", "http://me:hunter2@proxy.test");
        let outcome = command.outcome();
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        outcome
    };

    let look = "cat /opt/version; ls -A ..; printenv SSH_AUTH_SOCK || :
        env | grep -rsh 'hunter[2]' - /etc/slipway /etc/ssh /etc/systemd || :
        for file in slipway.yaml slipway.lock slipway-egress.yaml; do ! touch $file 2>/dev/null || echo $file; done";
    let first = outcome("--in-guest", look);
    assert_eq!(first.stdout, "1\nproject\n");
    assert!(first.stderr.contains("grants with `mounts`, `env`, `forward_agent`"), "{first:?}");

    home.shell("cd project; touch unread; cp version copy; mv copy version").text();
    let on_host = outcome("", "printenv TOKEN");
    assert!(on_host.stdout.starts_with("slipway-secret-"), "{on_host:?}");
    assert!(!on_host.stderr.contains("Preparing"), "{on_host:?}");

    fs::write(home.path("project/version"), "2\n").unwrap();
    let after_edit = outcome("--in-guest", "cat /opt/version");
    assert_eq!(after_edit.stdout, "2\n");
    assert!(
        after_edit.stderr.contains("version, which `provision` uses, has changed"),
        "{after_edit:?}"
    );
}

pub fn no_guest_sees_slipways_state(rig: &Rig) {
    let home = rig.up();
    // This file proves that the home is mounted and that `ls` works.
    fs::write(home.path("visible"), "").unwrap();
    let look = r#"docker run --rm -v "$HOME:/h" busybox sh -c 'ls /h/visible
        ls -A /h/.local/share/slipway
        mkdir -p /h/.config/slipway 2>/dev/null && echo made; :'"#;
    assert_eq!(home.shell(look).text(), "/h/visible");
    let mut mount = home.shell(r#"docker run --rm -v "$0:/key" busybox true"#);
    mount.arg(home.machine_file("machine.json")).fails(125, &["Slipway's own"]);
}

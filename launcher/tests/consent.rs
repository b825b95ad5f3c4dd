//! What a project's `slipway.yaml` may do without consent. Nothing here starts a guest.

// These tests rely on the `qemu` backend failing early, and macOS has no such backend.
#![cfg(target_os = "linux")]

mod common;

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::common::slipway;

/// With no QEMU on `PATH`, the command exits soon after it has checked for consent.
fn command(home: &tempfile::TempDir, verb: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
    command
        .args(verb.split(' '))
        .args(["--backend", "qemu"])
        .args(verb.starts_with("run").then_some("true"));
    command.env_clear().env("HOME", home.path()).env("PATH", "/nowhere");
    command.current_dir(home.path().join("project"));
    command
}

/// The keys that `verb` wants consent for.
fn refused(home: &tempfile::TempDir, verb: &str) -> String {
    let output = command(home, verb).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code() == Some(2), text.contains("slipway allow"), "{text}");
    let keys = text.lines().filter_map(|line| Some(line.strip_prefix("  ")?.split_once(':')?.0));
    keys.collect::<Vec<_>>().join(" ")
}

fn project() -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    for name in ["project/src", "other", "third"] {
        fs::create_dir_all(home.path().join(name)).unwrap();
    }
    symlink("../other", home.path().join("project/link")).unwrap();
    for (name, node) in
        [("plain", "{}"), ("mounts", "{extraMounts: [{hostPath: /etc}]}"), ("image", "{image: x}")]
    {
        let text = format!("{{kind: Cluster, apiVersion: v, nodes: [{node}]}}");
        fs::write(home.path().join(format!("project/{name}.yaml")), text).unwrap();
    }
    fs::copy(home.path().join("project/plain.yaml"), home.path().join("outside.yaml")).unwrap();
    home
}

fn write_profile(home: &tempfile::TempDir, settings: &str) {
    let profile = home.path().join(".config/slipway/default.yaml");
    fs::create_dir_all(profile.with_file_name("")).unwrap();
    fs::write(profile, settings).unwrap();
}

#[test]
fn only_keys_that_reach_the_host_need_consent() {
    let home = project();
    for (settings, under_up, under_run) in [
        (
            "{cpus: 1, engine: podman, mounts: [., 'src:ro', '~:ro'], load: [a.tar, busybox]}",
            "",
            "",
        ),
        ("kubernetes: {kind_config: plain.yaml}", "", ""),
        ("mounts: ['~']", "mounts", "mounts"),
        ("mounts: [../other]", "mounts", "mounts"),
        ("mounts: [link]", "mounts", "mounts"),
        ("mounts: ['link:ro']", "", "mounts"),
        (
            "{provision: [{script: id}], env: {A: b}, docker: {debug: true}, ports: open}",
            "provision env docker ports",
            "",
        ),
        (
            "{sandbox_allows: host, forward_agent: true}",
            "forward_agent",
            "forward_agent sandbox_allows",
        ),
        ("{mirrors: {debian: 'http://x.test'}, load: ../a.tar}", "mirrors load", "mirrors load"),
        ("kubernetes: {kind_config: ../outside.yaml}", "kind_config", "kind_config"),
        ("{secrets: {HOME: {hosts: a.test}}, allow: a.test, cache: /var/a}", "", "secrets"),
        ("kubernetes: {node_image: x}", "node_image", ""),
        ("clusters: {a: {node_image: Assembled, enabled: false}}", "", ""),
        (
            "{dns_hosts: {a.test: 192.0.2.1}, host_loopback: true, mirrors: {}}",
            "dns_hosts",
            "dns_hosts",
        ),
        ("kubernetes: {kind_config: mounts.yaml}", "extraMounts", "extraMounts"),
        ("kubernetes: {kind_config: image.yaml}", "kind_config", ""),
    ] {
        fs::write(home.path().join("project/slipway.yaml"), settings).unwrap();
        assert_eq!(
            [refused(&home, "up"), refused(&home, "run")],
            [under_up, under_run],
            "{settings}"
        );
    }
}

#[test]
fn a_hostile_project_neither_widens_the_users_list_nor_opens_git() {
    let home = project();
    fs::create_dir_all(home.path().join("project/.git/hooks")).unwrap();
    let refused = |settings: &str, command: &str| {
        fs::write(home.path().join("project/slipway.yaml"), settings).unwrap();
        refused(&home, command)
    };
    assert_eq!(refused("mounts: [.git/hooks]", "run"), "mounts");
    assert_eq!(refused("mounts: [.git]", "run --mount .git"), "");
    assert_eq!(refused("allow_preparing: ['*']", "run --in-guest --allow a.test"), "allow");
    assert_eq!(refused("allow: ['*']", "run --in-guest --allow a.test"), "");

    write_profile(&home, "{allow: [a.test, b.test], allow_preparing: c.test}");
    assert_eq!(
        ["allow: a.test", "allow: c.test", "allow: d.test"]
            .map(|settings| refused(settings, "run")),
        ["", "allow", "allow"]
    );
}

#[test]
fn the_users_own_kind_file_needs_none() {
    let home = project();
    fs::write(home.path().join("project/slipway.yaml"), "cpus: 1").unwrap();
    assert_eq!(refused(&home, "up --kind-config mounts.yaml"), "");
}

#[test]
fn a_consent_ends_when_the_file_its_kind_file_or_a_link_changes() {
    let home = project();
    let path = |name: &str| home.path().join("project").join(name);
    let allow = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_slipway"));
        assert!(
            command
                .arg("allow")
                .env_clear()
                .env("HOME", home.path())
                .current_dir(path(""))
                .output()
                .unwrap()
                .status
                .success()
        );
        assert_eq!([refused(&home, "up"), refused(&home, "run")], ["", ""]);
    };
    let settings =
        "mounts: [link]\nkubernetes: {kind_config: plain.yaml}\nclusters: {second: {}}\n";
    fs::write(path("slipway.yaml"), settings).unwrap();
    allow();
    fs::write(
        path("slipway.yaml"),
        format!("\u{feff}# Saved again.\r\n{}", settings.replace('\n', "\r\n")),
    )
    .unwrap();
    assert_eq!([refused(&home, "up"), refused(&home, "up --kubernetes=false")], ["", ""]);

    let changes: [&dyn Fn() -> std::io::Result<()>; 3] = [
        &|| fs::write(path("slipway.yaml"), format!("{settings}cpus: 1")),
        &|| fs::copy(path("mounts.yaml"), path("plain.yaml")).map(drop),
        &|| fs::remove_file(path("link")).and_then(|()| symlink("../third", path("link"))),
    ];
    for change in changes {
        change().unwrap();
        assert!(refused(&home, "up").starts_with("mounts"));
        allow();
    }
    assert_eq!(slipway(home.path(), "allow").0, 2);
}

#[test]
fn a_yes_approves_only_the_keys_that_the_prompt_has_shown() {
    let home = project();
    let settings =
        "{sandbox_allows: host, provision: [{script: id}], dns: [192.0.2.1], mounts: ['link:ro']}";
    fs::write(home.path().join("project/slipway.yaml"), settings).unwrap();
    let answer_yes = |verb: &str| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut keyboard = fs::File::from(terminal.master);
        keyboard.write_all(b"y\n").unwrap();
        let input = terminal.slave.try_clone().unwrap();
        command(&home, verb).stdin(input).stderr(terminal.slave).status().unwrap();
    };
    answer_yes("run");
    assert_eq!([refused(&home, "up"), refused(&home, "run")], ["provision", ""]);
    answer_yes("up");
    assert_eq!([refused(&home, "up"), refused(&home, "run")], ["", ""]);
}

#[test]
fn a_project_undoes_none_of_the_profiles_restrictions_unasked() {
    let home = project();
    write_profile(&home, "{names: false, ports: none, secrets: {TOKEN: {hosts: a.test}}}");
    let write_project =
        |settings: &str| fs::write(home.path().join("project/slipway.yaml"), settings).unwrap();
    write_project("{names: true, ports: loopback}");
    assert_eq!([refused(&home, "up"), refused(&home, "run")], ["ports names", "ports"]);

    write_project("{cpus: 1, secrets: {}}");
    for verb in ["config show --json", "config show --json -f slipway.yaml"] {
        let shown = command(&home, verb).output().unwrap().stdout;
        let shown: serde_json::Value = serde_json::from_slice(&shown).unwrap();
        assert_eq!([&shown["names"], &shown["ports"]], ["false", "none"], "{verb}");
        assert!(shown["secrets"]["TOKEN"].is_object() && shown["cpus"] == 1, "{shown}");
    }
}

#[test]
fn a_sandbox_gets_no_mount_from_the_profiles_kind_file() {
    let home = project();
    let node = "{extraMounts: [{hostPath: ../other, readOnly: true}]}";
    let kind_file = format!("{{kind: Cluster, apiVersion: v, nodes: [{node}]}}");
    fs::write(home.path().join("outside.yaml"), kind_file).unwrap();
    write_profile(&home, "kubernetes: {kind_config: ~/outside.yaml}");
    let is_refused = |verb: &str| {
        let said = command(&home, verb).output().unwrap().stderr;
        String::from_utf8_lossy(&said).contains("gets no mount from your profile")
    };
    assert_eq!(
        ["run", "run --kind-config ../outside.yaml", "up"].map(is_refused),
        [true, false, false]
    );
}

#[test]
fn a_restriction_of_the_guest_needs_to_be_told_where_the_command_runs() {
    let home = project();
    for flag in ["--workdir copy", "--allow a.test", "--no-network"] {
        let asks = |place: &str| {
            let output = command(&home, &format!("run {flag}{place}")).output().unwrap();
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains("add --in-guest")
        };
        assert_eq!(["", " --in-guest", " --on-host"].map(asks), [true, false, false], "{flag}");
    }
}

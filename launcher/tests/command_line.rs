//! The command line as a new user meets it: help, hints and questions.

mod common;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use common::slipway;

/// Runs the command with `input` on standard input. Returns its exit code and standard error.
fn answering(home: &Path, arguments: &str, input: &str) -> (i32, String) {
    let mut child = Command::new(env!("CARGO_BIN_EXE_slipway"))
        .args(arguments.split(' '))
        .current_dir(home)
        .env_clear()
        .env("HOME", home)
        .env("SLIPWAY_HOME", home)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_help_has_groups_and_examples() {
    let home = tempfile::tempdir().unwrap();
    let (code, help) = slipway(home.path(), "--help");
    assert_eq!(code, 0);
    for words in ["\nMachines:\n  up ", "\nSandboxes and CI:\n  run ", "--profile", "\nExamples:\n"]
    {
        assert!(help.contains(words), "{words}: {help}");
    }
    assert!(slipway(home.path(), "forward --help").1.contains("slipway forward db:5432"));
}

#[test]
fn the_help_says_which_directory_is_shared() {
    let home = tempfile::tempdir().unwrap();
    assert!(slipway(home.path(), "up --help").1.contains("the home directory]"));
    for command in ["run --help", "sandbox create --help"] {
        let help = slipway(home.path(), command).1;
        assert!(help.contains("[default: the working directory]"), "{help}");
        assert!(!help.contains("home directory"), "{help}");
    }
}

#[test]
fn tools_install_replaces_no_file_and_names_the_clients_that_it_knows() {
    let home = tempfile::tempdir().unwrap();
    let programs = home.path().join(".local/bin");
    fs::create_dir_all(&programs).unwrap();
    fs::write(programs.join("helm"), "the user's").unwrap();
    let (code, report) = slipway(home.path(), "tools install helm");
    assert!(code == 0 && report.contains("helm is left as it is"), "{report}");
    assert_eq!(fs::read_to_string(programs.join("helm")).unwrap(), "the user's");

    let (code, report) = slipway(home.path(), "tools install kubctl");
    assert!(code == 2 && report.contains("kubectl"), "{report}");
}

#[test]
fn version_and_shell_are_commands() {
    let home = tempfile::tempdir().unwrap();
    assert_eq!(slipway(home.path(), "version"), slipway(home.path(), "--version"));
    assert_eq!(slipway(home.path(), "shell"), slipway(home.path(), "ssh"));
}

#[test]
fn a_profile_may_follow_the_command() {
    let home = tempfile::tempdir().unwrap();
    assert_eq!(slipway(home.path(), "stop work"), (0, "slipway-work is not running.\n".into()));
}

#[test]
fn a_refused_argument_is_answered_with_what_to_do() {
    let home = tempfile::tempdir().unwrap();
    // If a line were accepted, the invalid file would still keep it from starting a machine.
    fs::write(home.path().join("slipway.yaml"), "cpus: 0").unwrap();
    for (arguments, advice) in [
        ("start --edit", "slipway config template"),
        ("start work --network-address", "slipway forward"),
        ("start --k3s-arg=--disable=traefik", "--kind-config"),
        ("start --vm-type qemu", "leave out --vm-type"),
        ("start --mount-type sshfs", "leave out --mount-type"),
        ("start --arch riscv64", "docker run --platform"),
        ("start --env A", "write it as NAME=VALUE"),
        ("start --kubernetes=1.33 --kubernetes-version 1.34", "leave out one"),
        ("start work --profile play", "different machines"),
        ("--profile play start work", "different machines"),
        ("up --registry 5002", "--registry=5002"),
        ("up --kubernetes false", "join the two with `=`"),
        ("run --kubernetes 1.34 -- true", "--kubernetes=1.34"),
    ] {
        let (code, output) = slipway(home.path(), arguments);
        assert!(code == 2 && output.contains(advice), "{arguments}: {code} {output}");
    }
}

#[test]
fn declining_is_not_printed_as_an_error() {
    let home = tempfile::tempdir().unwrap();
    let download = home.path().join("cache/downloads/package");
    let machine = home.path().join("machines/default");
    fs::create_dir_all(download.parent().unwrap()).unwrap();
    fs::write(&download, "contents").unwrap();
    fs::create_dir_all(&machine).unwrap();
    for (command, notice) in
        [("prune cache", "Nothing was removed.\n"), ("delete", "Nothing was deleted.\n")]
    {
        let (code, said) = answering(home.path(), command, "n\n");
        assert!(code == 1 && said.ends_with(notice) && !said.contains("error"), "{said}");
        let (code, said) = answering(home.path(), command, "");
        assert!(code == 1 && said.contains("error: ") && said.contains("--force"), "{said}");
    }
    assert!(download.exists() && machine.exists());
}

#[test]
fn doctor_leads_with_the_verdict_and_names_a_missing_client() {
    let home = tempfile::tempdir().unwrap();
    let (code, report) = slipway(home.path(), "doctor");
    let verdict = if code == 0 { "Slipway can run" } else { "Slipway cannot run" };
    assert!(report.starts_with(verdict), "{report}");
    // The command is run without a PATH.
    assert!(report.contains("clients: not installed, or not on your PATH: docker"), "{report}");
    let avoided = report.split_once("avoids them").map_or("", |(_, section)| section);
    assert!(!avoided.contains("fix:") && !avoided.contains("MISS"), "{report}");
}

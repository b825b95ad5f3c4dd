//! `macos`: runs the tests on a Mac, with Homebrew and rustup.

use std::env;
use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Exit, Run, command, is_installed, tee};

const SLIPWAY: &str = "target/debug/slipway";
const LOG: &str = "target/macos.log";
/// The workflow macos.yml turns this exit code into a warning.
const CANNOT_RUN_A_GUEST: u8 = 77;

pub fn run(mut suite_arguments: Vec<String>) -> Result<()> {
    if env::consts::OS != "macos" {
        eprintln!("This runs on a Mac. Elsewhere, `cargo xtask check-macos` compiles its code.");
        return Err(Exit(2).into());
    }
    for client in ["docker", "docker-buildx", "docker-compose"] {
        if !is_installed(client) {
            command("brew").args(["install", client]).run()?;
        }
    }
    // Homebrew has no Podman for Intel.
    if !is_installed("podman") && !command("brew").args(["install", "podman"]).succeeds() {
        eprintln!("SKIPPED: the tests that need Podman's client.");
        suite_arguments.extend(["--skip", "podman_runs_containers"].map(String::from));
    }

    cargo_for_host("build").run()?;
    build_probe()?;
    cargo_for_host("test").args(["--exclude", "slipway-tests"]).run()?;
    if !with_short_tmpdir(SLIPWAY).arg("doctor").succeeds() {
        eprintln!("SKIPPED: the end-to-end suite, since this Mac runs no guest.");
        return Err(Exit(CANNOT_RUN_A_GUEST).into());
    }
    test_with_guests(&suite_arguments)
}

/// The usual `TMPDIR` is too long for the tests' sockets, and /tmp is a symbolic link.
fn with_short_tmpdir(program: &str) -> Command {
    let mut prepared = command(program);
    prepared.env("TMPDIR", "/private/tmp");
    prepared
}

/// Cargo for all packages but those that run in the guest.
fn cargo_for_host(subcommand: &str) -> Command {
    let mut cargo = with_short_tmpdir("cargo");
    cargo.args([subcommand, "--locked", "--workspace"]);
    cargo.args(["--exclude", "slipway-agent", "--exclude", "slipway-probe"]);
    cargo
}

/// Builds the probe for Linux, and puts it where the harness looks for it.
fn build_probe() -> Result<()> {
    let target = format!("{}-unknown-linux-musl", env::consts::ARCH);
    with_short_tmpdir("cargo")
        .args(["build", "--locked", "--package", "slipway-probe", "--target", target.as_str()])
        .env("RUSTFLAGS", "-Clinker=rust-lld")
        .run()?;
    fs::copy(format!("target/{target}/debug/slipway-probe"), "target/debug/slipway-probe")
        .context("cannot copy the probe")?;
    Ok(())
}

/// Runs the self-test and then the end-to-end suite, even if the self-test fails.
fn test_with_guests(suite_arguments: &[String]) -> Result<()> {
    let mut log = File::create(LOG)?;
    let workspace = env::current_dir()?;

    let mut selftest = with_short_tmpdir(SLIPWAY);
    selftest.args(["doctor", "--selftest"]);
    selftest.env("SLIPWAY_HOME", workspace.join("target/selftest"));
    selftest.env("SLIPWAY_CACHE", workspace.join("target/slipway-cache"));
    let selftest_status = tee(selftest, &mut log)?;

    let mut suite = cargo_for_host("test");
    suite.args(["--test", "e2e", "--"]).args(suite_arguments);
    let suite_status = tee(suite, &mut log)?;

    ensure!(suite_status.success(), "the end-to-end suite failed; see {LOG}");
    ensure!(selftest_status.success(), "the self-test failed; see {LOG}");
    Ok(())
}

//! `setup`: installs the programs that the tests need, on Debian and its relatives.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, command, is_installed, path_with_sbin};

/// What every test run needs, as `PROGRAM:PACKAGE`.
const BASICS: [&str; 11] = [
    "qemu-system-x86_64:qemu-system-x86",
    "mke2fs:e2fsprogs",
    "ssh:openssh-client",
    "cc:build-essential",
    "openssl:openssl",
    "pip3:python3-pip",
    "rsync:rsync",
    "sqlite3:sqlite3",
    "curl:curl",
    "git:git",
    "ip:iproute2",
];

const ADD_BACKPORTS: &str = "echo 'deb http://deb.debian.org/debian bookworm-backports main' \
                             >/etc/apt/sources.list.d/backports.list";

/// Installs what is missing of the basics and `extras`. Each extra is `PROGRAM:PACKAGE`, where a
/// file's path may stand for the program, and spaces separate several packages.
pub fn install(extras: &[&str]) -> Result<()> {
    let mut missing: Vec<&str> = Vec::new();
    for pair in BASICS.iter().chain(extras) {
        let (program, packages) =
            pair.split_once(':').with_context(|| format!("{pair} is not PROGRAM:PACKAGE"))?;
        if !Path::new(program).is_file() && !is_installed(program) {
            missing.extend(packages.split_whitespace());
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        is_installed("apt-get"),
        "install these packages, and run this again: {}",
        missing.join(" ")
    );

    let mut apt_install = as_root()?;
    apt_install.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq"]);
    apt_install.arg("--no-install-recommends");
    // The tests are run with QEMU 10, which bookworm has only as a backport.
    if is_bookworm() {
        enable_backports()?;
        apt_install.args(["--target-release", "bookworm-backports"]);
    }
    as_root()?.args(["apt-get", "update", "-qq"]).run()?;
    apt_install.args(missing).run()
}

fn is_bookworm() -> bool {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    release.lines().any(|line| line == "VERSION_CODENAME=bookworm")
}

fn enable_backports() -> Result<()> {
    let sources = ["/etc/apt/sources.list", "/etc/apt/sources.list.d"];
    if command("grep").args(["-rqs", "bookworm-backports"]).args(sources).succeeds() {
        return Ok(());
    }
    as_root()?.args(["sh", "-c", ADD_BACKPORTS]).run()
}

/// `env` as root. It takes variables and then a command as its arguments.
fn as_root() -> Result<Command> {
    let is_root = command("id").arg("-u").text()? == "0";
    let mut root_command = command(if is_root { "env" } else { "sudo" });
    if !is_root {
        root_command.arg("env");
    }
    root_command.env("PATH", path_with_sbin());
    Ok(root_command)
}

use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// By its place on the data disk, since `/root` may be the host's.
pub const ROOTS_HOME: &str = "/.slipway/data/root";

/// Runs one of the guest's programs, whatever its exit status.
pub fn output(argv: &[&str]) -> Result<Output> {
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).envs([("PATH", SEARCH_PATH), ("HOME", ROOTS_HOME)]);
    command.output().with_context(|| format!("cannot run {}", argv[0]))
}

/// Runs one of the guest's programs, and returns what it printed.
pub fn run(argv: &[&str]) -> Result<String> {
    let Output { status, stdout, stderr } = output(argv)?;
    let complaint = String::from_utf8_lossy(&stderr);
    ensure!(status.success(), "`{}` failed: {}", argv.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}

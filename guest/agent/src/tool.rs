use std::io::Write;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// Root's home directory by its path on the data disk, since `/root` may be a share of the host.
pub const ROOTS_HOME: &str = "/.slipway/data/root";

pub fn command(argv: &[&str]) -> Command {
    let mut command = Command::new(argv[0]);
    command.args(&argv[1..]).envs([("PATH", SEARCH_PATH), ("HOME", ROOTS_HOME)]);
    command
}

/// Runs one of the guest's programs, whatever its exit status.
pub fn output(argv: &[&str]) -> Result<Output> {
    command(argv).output().with_context(|| format!("cannot run {}", argv[0]))
}

/// Runs one of the guest's programs, and returns what it printed.
pub fn run(argv: &[&str]) -> Result<String> {
    printed(argv, output(argv)?)
}

/// Like `run`, for a program that reads all of `input` before it prints much.
pub fn feed(argv: &[&str], input: &str) -> Result<String> {
    let mut command = command(argv);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {}", argv[0]))?;
    // A program that has stopped reading reports the cause itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    printed(argv, child.wait_with_output()?)
}

fn printed(argv: &[&str], Output { status, stdout, stderr }: Output) -> Result<String> {
    let complaint = String::from_utf8_lossy(&stderr);
    ensure!(status.success(), "`{}` failed: {}", argv.join(" "), complaint.trim());
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}

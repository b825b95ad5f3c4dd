//! Runs other programs. The current directory is always the workspace's root.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fmt};

use anyhow::{Context, Result};

/// A failure that has been reported already. Xtask only has to exit with this code.
#[derive(Debug)]
pub struct Exit(pub u8);

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "exit code {}", self.0)
    }
}

impl std::error::Error for Exit {}

/// Whether `cargo run` sets this variable for xtask. Build scripts such as ring's watch some of
/// these, so a nested cargo that inherited them would rebuild what a plain one has built.
fn is_set_by_cargo_run(name: &str) -> bool {
    matches!(name, "CARGO" | "LD_LIBRARY_PATH" | "DYLD_FALLBACK_LIBRARY_PATH")
        || name.starts_with("CARGO_MANIFEST_")
        || name.starts_with("CARGO_PKG_")
}

/// A command with the environment that it would have in the user's shell.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(is_set_by_cargo_run) {
            command.env_remove(name);
        }
    }
    command
}

/// Cargo for the whole workspace. Another set of packages has other features, and is built anew.
pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = command("cargo");
    cargo.args([subcommand, "--workspace", "--locked"]);
    cargo
}

/// Runs its further arguments with a toolchain that builds for `target`.
pub fn with_target(target: &str) -> Command {
    let mut script = command("packaging/with-target");
    script.arg(target);
    script
}

pub fn target_directory() -> Result<PathBuf> {
    let directory = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    Ok(env::current_dir()?.join(directory))
}

/// The value of `PATH`, with `directories` added at the end.
pub fn path_with(directories: impl AsRef<OsStr>) -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":");
    path.push(directories);
    path
}

/// The value of `PATH`, with the directories that Debian leaves out for users other than root.
pub fn path_with_sbin() -> OsString {
    path_with("/usr/sbin:/sbin")
}

pub fn is_in(path: &OsStr, program: &str) -> bool {
    env::split_paths(path).any(|directory| directory.join(program).is_file())
}

pub fn is_installed(program: &str) -> bool {
    is_in(&path_with_sbin(), program)
}

fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", command.get_program().to_string_lossy())
}

/// Turns a failure into the exit code that a shell would report.
fn check(status: ExitStatus) -> Result<()> {
    if status.success() {
        return Ok(());
    }
    let code = match status.signal() {
        Some(signal) => 128 + signal,
        None => status.code().unwrap_or(1),
    };
    Err(Exit(u8::try_from(code).unwrap_or(1)).into())
}

pub trait Run {
    /// Fails with the program's exit code, unless that is zero.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, but returns the standard output without its last newline.
    fn text(&mut self) -> Result<String>;
    /// False if the program fails or cannot be started.
    fn succeeds(&mut self) -> bool;
    /// Replaces xtask with the program, so that signals reach it. Returns only on an error.
    fn replace_xtask(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status();
        check(status.with_context(|| cannot_run(self))?)
    }

    fn text(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| cannot_run(self))?;
        check(output.status)?;
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.status().is_ok_and(|status| status.success())
    }

    fn replace_xtask(&mut self) -> Result<()> {
        let error = self.exec();
        Err(anyhow::Error::new(error).context(cannot_run(self)))
    }
}

/// Shows both output streams of `command`, and copies them to `log`.
pub fn tee(mut command: Command, log: &mut impl Write) -> Result<ExitStatus> {
    let (reader, writer) = io::pipe()?;
    command.stdout(writer.try_clone()?).stderr(writer);
    let child = command.spawn();
    let mut child = child.with_context(|| cannot_run(&command))?;
    // The command holds the pipe's write end, which would keep the reader from seeing the end.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let mut line = line?;
        line.push(b'\n');
        io::stdout().write_all(&line)?;
        log.write_all(&line)?;
    }
    Ok(child.wait()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_variables_of_cargo_run_are_removed() {
        for name in ["CARGO_MANIFEST_DIR", "CARGO_PKG_NAME", "LD_LIBRARY_PATH"] {
            assert!(is_set_by_cargo_run(name), "{name}");
        }
        for name in ["CARGO_HOME", "CARGO_TARGET_DIR", "RUSTFLAGS"] {
            assert!(!is_set_by_cargo_run(name), "{name}");
        }
    }

    #[test]
    fn a_failure_keeps_its_exit_code() {
        let error = command("sh").args(["-c", "exit 77"]).run().unwrap_err();
        assert_eq!(error.downcast_ref::<Exit>().unwrap().0, 77);
    }
}

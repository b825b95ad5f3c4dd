//! `with-tool`: runs a program from `PATH`, or else from conda-forge.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::process::{Run, command, is_in, is_installed, path_with};

/// The name in `NAME=VERSION`.
fn program_of(package: &str) -> &str {
    package.split_once('=').map_or(package, |(name, _)| name)
}

fn conda_prefix(program: &str) -> Result<PathBuf> {
    Ok(env::current_dir()?.join(format!("target/conda-{program}")))
}

/// Does nothing if the program is on `PATH` or was installed earlier.
pub fn install(package: &str) -> Result<()> {
    let program = program_of(package);
    let prefix = conda_prefix(program)?;
    if is_in(&path_with(prefix.join("bin")), program) {
        return Ok(());
    }
    ensure!(is_installed("micromamba"), "install {program} or micromamba, and run this again");
    command("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--prefix"])
        .arg(prefix)
        .args(["--channel", "conda-forge", package])
        .run()
}

pub fn run(package: &str, arguments: &[String]) -> Result<()> {
    install(package)?;
    let program = program_of(package);
    let path = path_with(conda_prefix(program)?.join("bin"));
    command(program).args(arguments).env("PATH", path).replace_xtask()
}

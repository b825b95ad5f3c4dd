//! Starts a sandbox, runs a container in it, and deletes the sandbox.
//!
//!     cargo run --example sandbox -- busybox echo hello

use std::process::ExitCode;

use anyhow::Result;
use slipway::{Observer, Overrides, RunOptions, Slipway};

struct Log;

impl Observer for Log {
    fn step(&self, title: &str) {
        eprintln!("{title}");
    }
}

fn main() -> Result<ExitCode> {
    // This program is also the machine's supervisor and its VMM, so it needs no `slipway` beside it.
    if let Some(outcome) = slipway::run_helper() {
        return outcome;
    }
    let profile = slipway::DEFAULT_PROFILE.parse().map_err(anyhow::Error::msg)?;
    let slipway = Slipway::new(profile, std::env::current_exe()?, Log)?;
    let docker_run = ["docker", "run", "--rm"].map(String::from);
    let command = docker_run.into_iter().chain(std::env::args().skip(1)).collect();
    let options = RunOptions { command, in_guest: true, ..RunOptions::default() };
    slipway::block_on(slipway.run(&Overrides::default(), &options)).map(ExitCode::from)
}

//! Our own VMM. It runs as a second copy of this program, so that it holds nothing but the guest.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use slipway_vmm::{Exit, VmConfig};

use super::process::{REBOOT_STATUS, Vm};

pub const VMM_ARGUMENT: &str = "__vmm";

pub fn start(config: &VmConfig) -> Result<Vm> {
    // This name holds even after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("slipway").arg(VMM_ARGUMENT).arg(serde_json::to_string(config)?);
    Vm::spawn(command).context("cannot start the VMM")
}

/// The whole life of `slipway __vmm CONFIG`.
pub fn run_vmm_process() -> ExitCode {
    let _ = nix::sys::prctl::set_name(c"slipway-vmm");
    let run = || -> Result<Exit> {
        let config =
            serde_json::from_str(&std::env::args().nth(2).context("no machine was described")?)?;
        Ok(slipway_vmm::run(&config, std::io::stdout())?)
    };
    match run() {
        Ok(Exit::PowerOff) => ExitCode::SUCCESS,
        Ok(Exit::Reboot) => REBOOT_STATUS.into(),
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

//! Our own VMM.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use slipway_vmm::{Exit, VmConfig};

use super::VMM_ARGUMENT;
use super::process::{REBOOT_STATUS, Vm};

pub fn start(config: &VmConfig) -> Result<Vm> {
    // This name holds even after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("slipway").arg(VMM_ARGUMENT).arg(serde_json::to_string(config)?);
    Vm::spawn(command).context("cannot start the VMM")
}

pub fn run_guest(config: &str) -> Result<ExitCode> {
    let _ = nix::sys::prctl::set_name(c"slipway-vmm");
    Ok(match slipway_vmm::run(&serde_json::from_str(config)?, std::io::stdout())? {
        Exit::PowerOff => ExitCode::SUCCESS,
        Exit::Reboot => REBOOT_STATUS.into(),
    })
}

//! Our own VMM.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use slipway_vmm::{Exit, Machine, VmConfig};

use super::VMM_ARGUMENT;
use super::orders::{Inbox, Order};
use super::process::{REBOOT_STATUS, Vm};

pub fn start(config: &VmConfig, saved: Option<&Path>) -> Result<Vm> {
    // This name holds even after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("slipway").arg(VMM_ARGUMENT).arg(serde_json::to_string(config)?).args(saved);
    Vm::spawn(command).context("cannot start the VMM")
}

pub fn run_guest(config: &str, saved: Option<&Path>) -> Result<ExitCode> {
    let _ = nix::sys::prctl::set_name(c"slipway-vmm");
    let (config, inbox) = (serde_json::from_str(config)?, Inbox::new());
    let (ended, code) = (inbox.observer(), |exit| match exit {
        Exit::PowerOff => ExitCode::SUCCESS,
        Exit::Reboot => REBOOT_STATUS.into(),
    });
    let mut machine = Machine::start(&config, saved, std::io::stdout(), move |outcome| {
        ended(outcome.map(code).map_err(Into::into));
    })?;
    inbox.serve(|order| match order {
        Order::Save(directory) => Ok(machine.save(&directory)?),
        Order::Resume => Ok(machine.resume()?),
        Order::CutPower => Ok(()),
    })
}

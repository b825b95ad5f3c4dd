//! Our own VMM.

#[cfg(target_os = "linux")]
use std::{path::Path, process::ExitCode};

use anyhow::Result;
use slipway_images::Architecture;

use super::process::Vm;
use super::{Driver, Launch, X86_CONSOLE_ARGUMENTS};
use crate::model::backend::Features;
use crate::platform::host;

pub struct Kvm;

impl Driver for Kvm {
    fn features(&self) -> Features {
        Features {
            is_emulated: host::is_emulated(),
            takes_layers: true,
            takes_clients: true,
            boots_own_kernel: true,
            ..Features::default()
        }
    }

    fn console_arguments(&self) -> &'static str {
        match Architecture::HOST {
            Architecture::Amd64 => X86_CONSOLE_ARGUMENTS,
            Architecture::Arm64 => "console=ttyS0 panic=-1 8250.nr_uarts=1",
        }
    }

    #[cfg(target_os = "linux")]
    fn check_saved(&self, directory: &Path) -> Result<()> {
        Ok(slipway_vmm::check_saved(directory)?)
    }

    #[cfg(target_os = "linux")]
    fn start(&self, launch: &Launch) -> Result<Vm> {
        use std::os::unix::process::CommandExt;

        use anyhow::Context;

        let mut command = std::process::Command::new(&launch.helper);
        command.arg0("slipway").arg(super::VMM_ARGUMENT);
        command.arg(serde_json::to_string(&launch.config)?).args(&launch.saved);
        Vm::spawn(command, launch.backend).context("cannot start the VMM")
    }

    #[cfg(not(target_os = "linux"))]
    fn start(&self, _: &Launch) -> Result<Vm> {
        anyhow::bail!(super::only_on_linux())
    }
}

#[cfg(target_os = "linux")]
pub fn run_guest(config: &str, saved: Option<&Path>) -> Result<ExitCode> {
    use slipway_vmm::{Exit, Machine};

    use super::commands::{Inbox, VmCommand};
    use super::ending::REBOOT_STATUS;

    let _ = nix::sys::prctl::set_name(c"slipway-vmm");
    let config = serde_json::from_str(config)?;
    let inbox = Inbox::new();
    let ended = inbox.observer();
    let code = |exit| match exit {
        Exit::PowerOff => ExitCode::SUCCESS,
        Exit::Reboot => REBOOT_STATUS.into(),
    };
    let mut machine = Machine::start(&config, saved, std::io::stdout(), move |outcome| {
        ended(outcome.map(code).map_err(Into::into));
    })?;
    inbox.serve(|command| match command {
        VmCommand::Save(directory) => Ok(machine.save(&directory)?),
        VmCommand::Quiesce => Ok(machine.quiesce()?),
        VmCommand::ReplaceDisk { files } => Ok(machine.replace_disk(files)?),
        VmCommand::Pause => anyhow::bail!("this VMM pauses only to save"),
        VmCommand::Resume => Ok(machine.resume()?),
        VmCommand::Ping | VmCommand::CutPower => Ok(()),
    })
}

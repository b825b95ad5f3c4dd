//! Apple's Virtualization framework, in a signed copy of this program.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result};
use slipway_images::{Architecture, Cache, Progress, kernel};
use slipway_vmm::VmConfig;
use slipway_vz::{Description, Mac, signing};

use super::process::Vm;
use super::select::only_on_macos;
use super::{Driver, Launch, VMM_ARGUMENT};
use crate::model::backend::Features;
use crate::platform::host;

const HELPER: &str = "slipway-vmm";

pub struct Vz;

impl Driver for Vz {
    fn features(&self) -> Features {
        Features {
            is_emulated: host::is_emulated(),
            has_foreign_file_server: true,
            max_cached_files: Mac::this().map(|mac| mac.max_cached_files()),
            needs_reseeding: true,
            ..Features::default()
        }
    }

    fn why_cannot_save(&self) -> Option<&'static str> {
        Mac::this()?.why_cannot_save()
    }

    /// After a reset, Apple's framework would boot the guest again. Before macOS 15.5 it offers
    /// Intel's protection keys in a way with which Linux 6.12 does not boot (Lima's issue 3334).
    fn console_arguments(&self) -> &'static str {
        match Architecture::HOST {
            Architecture::Amd64 => "console=hvc0 panic=0 nopku",
            Architecture::Arm64 => "console=hvc0 panic=0",
        }
    }

    fn prepare(&self, launch: &mut Launch, cache: &Cache, progress: &dyn Progress) -> Result<()> {
        let config =
            VmConfig { kernel: kernel::as_shipped(&launch.config.kernel), ..launch.config.clone() };
        let description =
            Description::new(&config, &Mac::this().ok_or_else(only_on_macos)?, launch.mac_options)?;
        #[cfg(target_os = "macos")]
        for disk in config.disks.iter().filter(|disk| !disk.read_only) {
            // Some file systems do not support the exclusion, and the machine runs without it.
            let _ = slipway_vz::exclude_from_backups(&disk.path.with_file_name(""));
        }
        let file = launch.helper.metadata()?;
        let name = format!("vz-helper-{:x}-{:x}-{:x}", file.ino(), file.len(), file.mtime());
        let directory = cache.entry(&name, progress, |directory| {
            progress.step("Signing the machine's helper");
            signing::make_helper(
                &launch.helper,
                &directory.join(HELPER),
                signing::CODESIGN.as_ref(),
            )
        })?;
        launch.helper = directory.join(HELPER);
        launch.has_rosetta = description.rosetta.is_some();
        launch.details = serde_json::to_value(description)?;
        Ok(())
    }

    fn start(&self, launch: &Launch) -> Result<Vm> {
        let mut command = Command::new(&launch.helper);
        command.arg(VMM_ARGUMENT).arg(launch.details.to_string()).args(&launch.saved);
        Vm::spawn(command, launch.backend)
            .with_context(|| format!("cannot run {}", launch.helper.display()))
    }
}

#[cfg(target_os = "macos")]
pub fn run_guest(
    description: &str,
    saved: Option<&std::path::Path>,
) -> Result<std::process::ExitCode> {
    use super::commands::{Inbox, VmCommand};
    let description = serde_json::from_str(description)?;
    let inbox = Inbox::new();
    let ended = inbox.observer();
    let machine = slipway_vz::Machine::start(&description, saved, move |outcome| {
        ended(outcome.map(|()| std::process::ExitCode::SUCCESS));
    })?;
    inbox.serve(|command| match command {
        VmCommand::Save(directory) => machine.save(&directory),
        VmCommand::Quiesce | VmCommand::ReplaceDisk { .. } => {
            anyhow::bail!("a Mac's disk has no layers")
        }
        VmCommand::Ping => Ok(()),
        VmCommand::Pause => machine.pause(),
        VmCommand::Resume => machine.resume(),
        VmCommand::CutPower => machine.cut_power(),
    })
}

//! Apple's Virtualization framework, in a signed copy of this program.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use slipway_images::{Cache, Progress, kernel};
use slipway_vmm::VmConfig;
use slipway_vz::{Description, Mac, signing};

use super::VMM_ARGUMENT;
use super::process::Vm;
use super::select::ONLY_ON_MACOS;

const HELPER: &str = "slipway-vmm";

#[derive(Clone, Serialize, Deserialize)]
pub struct Helper {
    program: PathBuf,
    pub description: Description,
}

impl Helper {
    pub fn prepare(
        config: &VmConfig,
        rosetta: bool,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let config = VmConfig { kernel: kernel::as_shipped(&config.kernel), ..config.clone() };
        let description = Description::new(&config, &Mac::this().context(ONLY_ON_MACOS)?, rosetta)?;
        let own = std::env::current_exe()?;
        let file = own.metadata()?;
        let name = format!("vz-helper-{:x}-{:x}-{:x}", file.ino(), file.len(), file.mtime());
        let directory = cache.entry(&name, progress, |directory| {
            progress.step("Signing the machine's helper");
            signing::make_helper(&own, &directory.join(HELPER), signing::CODESIGN.as_ref())
        })?;
        Ok(Self { program: directory.join(HELPER), description })
    }

    pub fn start(&self, saved: Option<&Path>) -> Result<Vm> {
        let mut command = Command::new(&self.program);
        command.arg(VMM_ARGUMENT).arg(serde_json::to_string(&self.description)?).args(saved);
        Vm::spawn_apples(command).with_context(|| format!("cannot run {}", self.program.display()))
    }
}

#[cfg(target_os = "macos")]
pub fn run_guest(description: &str, saved: Option<&Path>) -> Result<std::process::ExitCode> {
    use super::orders::{Inbox, Order};
    let (description, inbox) = (serde_json::from_str(description)?, Inbox::new());
    let ended = inbox.observer();
    let machine = slipway_vz::Machine::start(&description, saved, move |outcome| {
        ended(outcome.map(|()| std::process::ExitCode::SUCCESS));
    })?;
    inbox.serve(|order| match order {
        Order::Save(directory) => machine.save(&directory),
        Order::Resume => machine.resume(),
        Order::CutPower => machine.cut_power(),
    })
}

//! Software emulation.

#[cfg(target_os = "linux")]
mod command;
#[cfg(target_os = "linux")]
pub mod devices;
pub mod version;

use anyhow::Result;
use slipway_images::{Architecture, Cache, Progress};

use self::version::QemuVersion;
use super::process::Vm;
use super::{Driver, Launch, X86_CONSOLE_ARGUMENTS};
use crate::model::backend::Features;

pub struct Qemu;

impl Driver for Qemu {
    fn features(&self) -> Features {
        Features {
            is_emulated: true,
            can_slow_clock: Architecture::HOST == Architecture::Amd64,
            takes_layers: true,
            boots_own_kernel: true,
            why_cannot_save: Some("the qemu backend cannot save a machine's memory"),
            ..Features::default()
        }
    }

    fn console_arguments(&self) -> &'static str {
        match Architecture::HOST {
            Architecture::Amd64 => X86_CONSOLE_ARGUMENTS,
            Architecture::Arm64 => "console=ttyAMA0 panic=-1",
        }
    }

    fn prepare(&self, launch: &mut Launch, _: &Cache, _: &dyn Progress) -> Result<()> {
        launch.details = serde_json::to_value(QemuVersion::of_host()?)?;
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn start(&self, launch: &Launch) -> Result<Vm> {
        use anyhow::Context;

        let qemu = command::of(&launch.config, serde_json::from_value(launch.details.clone())?)?;
        let needs_devices = !devices::served(&launch.config).is_empty();
        let devices = needs_devices
            .then(|| super::device_process::DeviceProcess::start(launch))
            .transpose()?;
        let vm =
            Vm::spawn(qemu).with_context(|| format!("cannot run {}", version::qemu_program()))?;
        Ok(vm.with_devices(devices))
    }

    #[cfg(not(target_os = "linux"))]
    fn start(&self, _: &Launch) -> Result<Vm> {
        anyhow::bail!(super::select::only_on_linux())
    }
}

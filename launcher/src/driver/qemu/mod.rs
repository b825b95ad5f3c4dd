//! Software emulation.

#[cfg(target_os = "linux")]
mod command;
#[cfg(target_os = "linux")]
pub mod devices;
#[cfg(target_os = "linux")]
mod migration;
#[cfg(target_os = "linux")]
mod monitor;
#[cfg(target_os = "linux")]
mod saved;
pub mod version;
#[cfg(target_os = "linux")]
mod vsock_slot;

use std::sync::LazyLock;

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
            takes_clients: true,
            boots_own_kernel: true,
            needs_reseeding: true,
            ..Features::default()
        }
    }

    fn why_cannot_save(&self) -> Option<&'static str> {
        static CAN_SAVE: LazyLock<bool> =
            LazyLock::new(|| QemuVersion::of_host().is_ok_and(QemuVersion::can_save));
        (!*CAN_SAVE).then_some(version::WHO_CAN_SAVE)
    }

    #[cfg(target_os = "linux")]
    fn check_saved(&self, directory: &std::path::Path) -> Result<()> {
        saved::Manifest::read(directory)?.origin.check(&saved::Origin::of(QemuVersion::of_host()?))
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

        use super::device_process::DeviceProcess;

        let config = &launch.config;
        let version = serde_json::from_value(launch.details.clone())?;
        let ram = migration::create_ram(config.memory_bytes)?;
        let mut qemu = command::of(config, version, &ram, launch.saved.is_some())?;
        let spawn = |qemu| {
            Vm::spawn(qemu, launch.backend)
                .with_context(|| format!("cannot run {}", version::qemu_program()))
        };
        if devices::served(config).is_empty() {
            return spawn(qemu);
        }
        let devices = DeviceProcess::start(launch)?;
        if !version.can_save() {
            let refuse = |_: &_| anyhow::bail!(version::WHO_CAN_SAVE);
            return Ok(spawn(qemu)?.with_devices(devices, Box::new(refuse)));
        }
        let monitor = monitor::Monitor::attach(&mut qemu)?;
        let mut migration =
            migration::Migration::new(monitor, devices.clone(), ram, version, launch.saved.clone());
        Ok(spawn(qemu)?.with_devices(devices, Box::new(move |command| migration.obey(command))))
    }

    #[cfg(not(target_os = "linux"))]
    fn start(&self, _: &Launch) -> Result<Vm> {
        anyhow::bail!(super::only_on_linux())
    }
}

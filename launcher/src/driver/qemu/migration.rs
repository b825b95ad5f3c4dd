//! Saves and restores QEMU's guest. QEMU migrates its processors and its own devices to a file, our
//! devices write their state, and the RAM is copied from here.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};
use slipway_vmm::disk::{copy_ranges, extents};

use super::monitor::Monitor;
use super::saved::{Manifest, Origin};
use super::version::QemuVersion;
use super::vsock_slot::{self, Registers};
use crate::driver::commands::VmCommand;
use crate::driver::device_process::DeviceProcess;

/// A sparse copy of the RAM. QEMU would read every page of it, and so make the host allocate all.
const MEMORY: &str = "memory";
const STREAM: &str = "qemu.state";
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub fn create_ram(bytes: u64) -> Result<File> {
    let ram = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC)?);
    ram.set_len(bytes).context("cannot reserve the guest's memory")?;
    Ok(ram)
}

fn stream_in(directory: &Path) -> Value {
    let address = json!({ "transport": "file", "filename": directory.join(STREAM), "offset": 0 });
    json!({ "channels": [{ "channel-type": "main", "addr": address }] })
}

pub struct Migration {
    monitor: Monitor,
    devices: DeviceProcess,
    ram: File,
    version: QemuVersion,
    /// The directory of the saved guest that QEMU is waiting to load.
    incoming: Option<PathBuf>,
    /// The vsock device's registers, while its slot is empty.
    unplugged: Option<Registers>,
}

impl Migration {
    pub fn new(
        monitor: Monitor,
        devices: DeviceProcess,
        ram: File,
        version: QemuVersion,
        incoming: Option<PathBuf>,
    ) -> Self {
        Self { monitor, devices, ram, version, incoming, unplugged: None }
    }

    pub fn obey(&mut self, command: &VmCommand) -> Result<()> {
        match command {
            VmCommand::Save(directory) => self.save(directory).context("cannot save the machine"),
            VmCommand::Ping => match self.incoming.take() {
                Some(directory) => self.load(&directory).context("cannot restore the machine"),
                None => Ok(()),
            },
            VmCommand::Resume => self.resume(),
            _ => bail!("that takes a signal to QEMU, or a command to its devices"),
        }
    }

    /// Runs `command`, an outgoing or incoming migration, and waits for it to finish.
    fn migrate(&mut self, command: &str, arguments: Value) -> Result<()> {
        let without_ram = json!([{ "capability": "x-ignore-shared", "state": true }]);
        self.monitor.execute("migrate-set-capabilities", json!({ "capabilities": without_ram }))?;
        // Our network needs no announcement of the guest's new place.
        self.monitor.execute("migrate-set-parameters", json!({ "announce-rounds": 0 }))?;
        self.monitor.execute(command, arguments)?;
        loop {
            let progress = self.monitor.execute("query-migrate", json!({}))?;
            match progress["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => {
                    bail!("{}", progress["error-desc"].as_str().unwrap_or("QEMU gives no cause"))
                }
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn save(&mut self, directory: &Path) -> Result<()> {
        // The devices are saved first, or they would close their connections when QEMU stops them.
        self.devices.send(&VmCommand::Save(directory.into()))?;
        self.monitor.execute("stop", json!({}))?;
        let vsock = self.unplugged.insert(vsock_slot::unplug(&mut self.monitor)?).clone();
        self.migrate("migrate", stream_in(directory))?;
        let memory = File::create_new(directory.join(MEMORY))?;
        copy_ranges(&self.ram, &memory, &extents(&self.ram)?)?;
        memory.set_len(self.ram.metadata()?.len())?;
        Manifest::new(Origin::of(self.version), vsock).write(directory)
    }

    fn load(&mut self, directory: &Path) -> Result<()> {
        self.unplugged = Some(Manifest::read(directory)?.vsock);
        let memory = File::open(directory.join(MEMORY))?;
        ensure!(
            memory.metadata()?.len() == self.ram.metadata()?.len(),
            "its memory has another size"
        );
        // The RAM is restored first, since QEMU checks each virtqueue as it loads a device.
        copy_ranges(&memory, &self.ram, &extents(&memory)?)?;
        self.migrate("migrate-incoming", stream_in(directory))?;
        self.plug()
    }

    fn plug(&mut self) -> Result<()> {
        self.unplugged
            .take()
            .map_or(Ok(()), |registers| vsock_slot::plug(&mut self.monitor, &registers))
    }

    fn resume(&mut self) -> Result<()> {
        self.plug()?;
        self.devices.send(&VmCommand::Resume)?;
        self.monitor.execute("cont", json!({})).map(drop)
    }
}

//! QEMU cannot save or load a guest that has a vhost-user vsock device. So that device is in a
//! hotplug slot, and is unplugged while the guest is paused. Its replacement gets the same register
//! values, so the guest's driver keeps its streams.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::monitor::Monitor;
use super::monitor::Width::{self, Byte, Long, Word};

/// This keeps Linux from reacting to the slot's hotplug events.
pub const KERNEL_ARGUMENTS: &str = " pcie_ports=compat";
/// Where the `microvm` board has PCI's configuration space.
const ECAM: u64 = 0xe000_0000;
/// The root port is on the first bus, after all other devices.
const PORT_NUMBER: u64 = 0x1f;
const PORT: u64 = ECAM + (PORT_NUMBER << 15);

/// Offsets in a configuration space, and the IDs of two capabilities.
const COMMAND: u64 = 0x04;
const FIRST_BAR: u64 = 0x10;
const SECONDARY_BUS: u64 = 0x19;
const FIRST_CAPABILITY: u64 = 0x34;
const CONFIGURATION_END: u64 = 0x100;
const EXPRESS: u32 = 0x10;
const MSIX: u32 = 0x11;
/// The vendor's ID, and that of virtio's device type 19.
const VSOCK_IDS: u32 = 0x1053_1af4;

/// An offset in the port's PCI Express capability. QEMU removes a device once the slot's power and
/// its indicator are both off.
const SLOT_CONTROL: u64 = 0x18;
const SLOT_OFF: u32 = 0x0700;
const SLOT_ON: u32 = 0x0100;

/// The numbers of the BARs that begin with the MSI-X table and with virtio's common configuration.
const MSIX_TABLE_BAR: u64 = 1;
const COMMON_BAR: u64 = 4;
const MSIX_ENTRY_BYTES: u64 = 16;

/// Offsets in virtio's common configuration (virtio 1.2, 4.1.4.3).
const DRIVER_FEATURE_SELECT: u64 = 0x08;
const DRIVER_FEATURE: u64 = 0x0c;
const CONFIG_VECTOR: u64 = 0x10;
const STATUS: u64 = 0x14;
const QUEUE_SELECT: u64 = 0x16;
const QUEUE_ENABLE: u64 = 0x1c;
/// The size, the vector, and the halves of three addresses.
const QUEUE_FIELDS: [(u64, Width); 8] = [
    (0x18, Word),
    (0x1a, Word),
    (0x20, Long),
    (0x24, Long),
    (0x28, Long),
    (0x2c, Long),
    (0x30, Long),
    (0x34, Long),
];
const QUEUES: u32 = 3;
const DRIVER_OK: u32 = 4;

/// For QEMU's `-device`.
pub fn port() -> String {
    format!("pcie-root-port,id=vsock-port,chassis=1,addr={PORT_NUMBER:#x},io-reserve=0")
}

pub fn device() -> Value {
    json!({ "driver": "vhost-user-vsock-pci", "chardev": "vsock", "bus": "vsock-port" })
}

/// The register writes, in order, that give a new device the old one's state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Registers(Vec<(u64, Width, u32)>);

struct Recorder<'a> {
    monitor: &'a mut Monitor,
    registers: Registers,
}

impl Recorder<'_> {
    fn copy(&mut self, address: u64, width: Width) -> Result<u32> {
        let value = self.monitor.read(address, width)?;
        self.registers.0.push((address, width, value));
        Ok(value)
    }

    fn select(&mut self, address: u64, width: Width, value: u32) -> Result<()> {
        self.registers.0.push((address, width, value));
        self.monitor.write(address, width, value)
    }

    /// Records the virtio registers in the order in which a driver sets up a device.
    fn copy_virtio(&mut self, common: u64) -> Result<()> {
        for half in 0..2 {
            self.select(common + DRIVER_FEATURE_SELECT, Long, half)?;
            self.copy(common + DRIVER_FEATURE, Long)?;
        }
        let status = self.monitor.read(common + STATUS, Byte)?;
        ensure!(status & DRIVER_OK != 0, "the guest does not use its vsock device");
        self.registers.0.push((common + STATUS, Byte, status & !DRIVER_OK));
        self.copy(common + CONFIG_VECTOR, Word)?;
        for queue in 0..QUEUES {
            self.select(common + QUEUE_SELECT, Word, queue)?;
            for (offset, width) in QUEUE_FIELDS.into_iter().chain([(QUEUE_ENABLE, Word)]) {
                self.copy(common + offset, width)?;
            }
        }
        self.copy(common + STATUS, Byte).map(drop)
    }
}

/// The address of the capability `id` of the function whose configuration is at `function`.
fn capability(monitor: &mut Monitor, function: u64, id: u32) -> Result<u64> {
    let mut offset = monitor.read(function + FIRST_CAPABILITY, Byte)?;
    for _ in 0..CONFIGURATION_END {
        let head = monitor.read(function + u64::from(offset), Word)?;
        if head & 0xff == id {
            return Ok(function + u64::from(offset));
        }
        offset = head >> 8;
    }
    anyhow::bail!("QEMU's PCI device lacks the capability {id:#x}")
}

fn bar_address(monitor: &mut Monitor, function: u64, bar: u64) -> Result<u64> {
    let register = function + FIRST_BAR + 4 * bar;
    let low = monitor.read(register, Long)?;
    let is_wide = low & 4 != 0;
    let high = if is_wide { monitor.read(register + 4, Long)? } else { 0 };
    Ok(u64::from(high) << 32 | u64::from(low & !0xf))
}

fn set_slot(monitor: &mut Monitor, state: u32) -> Result<()> {
    let control = capability(monitor, PORT, EXPRESS)? + SLOT_CONTROL;
    let others = monitor.read(control, Word)? & !SLOT_OFF;
    monitor.write(control, Word, others | state)
}

fn read_registers(monitor: &mut Monitor) -> Result<Registers> {
    let function = ECAM + (u64::from(monitor.read(PORT + SECONDARY_BUS, Byte)?) << 20);
    ensure!(monitor.read(function, Long)? == VSOCK_IDS, "the guest has removed its vsock device");
    let msix = capability(monitor, function, MSIX)?;
    let vectors = u64::from(monitor.read(msix + 2, Word)? & 0x7ff) + 1;
    let table = bar_address(monitor, function, MSIX_TABLE_BAR)?;
    let common = bar_address(monitor, function, COMMON_BAR)?;
    let mut recorder = Recorder { monitor, registers: Registers::default() };
    for offset in (FIRST_BAR..CONFIGURATION_END).step_by(4) {
        recorder.copy(function + offset, Long)?;
    }
    recorder.copy(function + COMMAND, Word)?;
    for offset in (0..vectors * MSIX_ENTRY_BYTES).step_by(4) {
        recorder.copy(table + offset, Long)?;
    }
    recorder.copy_virtio(common)?;
    Ok(recorder.registers)
}

pub fn unplug(monitor: &mut Monitor) -> Result<Registers> {
    let registers = read_registers(monitor)?;
    set_slot(monitor, SLOT_ON)?;
    set_slot(monitor, SLOT_OFF)?;
    Ok(registers)
}

pub fn plug(monitor: &mut Monitor, registers: &Registers) -> Result<()> {
    // QEMU frees the old device's socket some time after the removal, and at the latest when it
    // has refused a new device.
    let mut add = || monitor.execute("device_add", device());
    add().or_else(|_| add())?;
    set_slot(monitor, SLOT_ON)?;
    registers.0.iter().try_for_each(|&(address, width, value)| monitor.write(address, width, value))
}

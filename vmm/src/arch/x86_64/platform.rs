//! The devices behind I/O ports: the UART, PCI configuration, power-off and reset.

use std::sync::atomic::{AtomicU32, Ordering};

use kvm_ioctls::{VcpuExit, VmFd};
use serde::{Deserialize, Serialize};

use super::acpi::{RESET_VALUE, SLEEP_TYPE_OFF};
use super::layout::{
    PCI_ADDRESS_PORT, PCI_DATA_PORT, RESET_PORT, SERIAL_INTERRUPT, SERIAL_PORT, SLEEP_PORT,
};
use crate::Exit;
use crate::arch::uart::{Uart, UartState};
use crate::bus::Bus;
use crate::console::Console;
use crate::error::{Error, Result};

const SERIAL_LAST_PORT: u16 = SERIAL_PORT + 7;
const PCI_LAST_PORT: u16 = PCI_DATA_PORT + 3;
const SLEEP_ENABLE: u8 = 1 << 5;

#[derive(Serialize, Deserialize)]
pub struct PlatformState {
    pci_address: u32,
    uart: UartState,
}

pub struct Platform {
    pub pci: Bus,
    pci_address: AtomicU32,
    uart: Uart,
}

impl Platform {
    pub fn new(
        vm: &VmFd,
        pci: Bus,
        console: Console,
        saved: Option<&PlatformState>,
    ) -> Result<Self> {
        let uart = Uart::new(vm, SERIAL_INTERRUPT, console, saved.map(|saved| saved.uart))?;
        Ok(Self { pci, pci_address: saved.map_or(0, |saved| saved.pci_address).into(), uart })
    }

    pub fn save(&self) -> PlatformState {
        PlatformState {
            pci_address: self.pci_address.load(Ordering::Relaxed),
            uart: self.uart.save(),
        }
    }

    /// Handles a vCPU exit.
    pub fn serve(&self, exit: VcpuExit) -> Result<Option<Exit>> {
        match exit {
            VcpuExit::MmioRead(address, data) => self.pci.read_memory(address, data),
            VcpuExit::MmioWrite(address, data) => self.pci.write_memory(address, data),
            VcpuExit::IoIn(port, data) => self.read_port(port, data),
            VcpuExit::IoOut(port, data) => return Ok(self.write_port(port, data)),
            VcpuExit::Shutdown => return Ok(Some(Exit::Reboot)),
            other => return Err(Error::unexpected(&other)),
        }
        Ok(None)
    }

    /// The slot and register that a data port stands for. Only function 0 of bus 0 exists.
    fn pci_target(&self, port: u16) -> Option<(usize, usize)> {
        let address = self.pci_address.load(Ordering::Relaxed) as usize;
        (address & 0xffff_0700 == 0x8000_0000)
            .then(|| (address >> 11 & 0x1f, (address & 0xfc) + usize::from(port - PCI_DATA_PORT)))
    }

    fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, &mut *data) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, [byte]) => {
                *byte = self.uart.read((port - SERIAL_PORT) as u8)
            }
            (SLEEP_PORT, [byte]) => *byte = 0,
            (PCI_ADDRESS_PORT, [_, _, _, _]) => {
                data.copy_from_slice(&self.pci_address.load(Ordering::Relaxed).to_le_bytes())
            }
            (PCI_DATA_PORT..=PCI_LAST_PORT, _) => {
                if let Some((slot, register)) = self.pci_target(port) {
                    self.pci.read_config(slot, register, data);
                }
            }
            _ => {}
        }
    }

    fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        match (port, data) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, &[byte]) => {
                self.uart.write((port - SERIAL_PORT) as u8, byte)
            }
            (SLEEP_PORT, &[byte]) if byte == SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE => {
                return Some(Exit::PowerOff);
            }
            (RESET_PORT, [RESET_VALUE]) => return Some(Exit::Reboot),
            (PCI_ADDRESS_PORT, &[a, b, c, d]) => {
                self.pci_address.store(u32::from_le_bytes([a, b, c, d]), Ordering::Relaxed)
            }
            (PCI_DATA_PORT..=PCI_LAST_PORT, _) => {
                if let Some((slot, register)) = self.pci_target(port) {
                    self.pci.write_config(slot, register, data);
                }
            }
            _ => {}
        }
        None
    }
}

//! The devices behind I/O ports: the UART, PCI configuration, power-off and reset.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use kvm_ioctls::VmFd;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::acpi::{RESET_VALUE, SLEEP_TYPE_OFF};
use super::layout::{
    PCI_ADDRESS_PORT, PCI_DATA_PORT, RESET_PORT, SERIAL_INTERRUPT, SERIAL_PORT, SLEEP_PORT,
};
use crate::console::Console;
use crate::error::{During, Result};
use crate::pci::Bus;
use crate::{Exit, lock};

const SERIAL_LAST_PORT: u16 = SERIAL_PORT + 7;
const PCI_LAST_PORT: u16 = PCI_DATA_PORT + 3;
const SLEEP_ENABLE: u8 = 1 << 5;

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct Platform {
    pub pci: Bus,
    pci_address: AtomicU32,
    serial: Mutex<Serial<Line, NoEvents, Console>>,
}

impl Platform {
    pub fn new(vm: &VmFd, pci: Bus, console: Console) -> Result<Self> {
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).during("create the UART")?;
        vm.register_irqfd(&line, SERIAL_INTERRUPT).during("wire the UART")?;
        Ok(Self {
            pci,
            pci_address: AtomicU32::new(0),
            serial: Mutex::new(Serial::new(Line(line), console)),
        })
    }

    /// The slot and register that a data port stands for. Only function 0 of bus 0 exists.
    fn pci_target(&self, port: u16) -> Option<(usize, usize)> {
        let address = self.pci_address.load(Ordering::Relaxed) as usize;
        (address & 0xffff_0700 == 0x8000_0000)
            .then(|| (address >> 11 & 0x1f, (address & 0xfc) + usize::from(port - PCI_DATA_PORT)))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, &mut *data) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, [byte]) => {
                *byte = lock(&self.serial).read((port - SERIAL_PORT) as u8)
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

    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        match (port, data) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, &[byte]) => {
                // The console cannot fail, and a lost interrupt only delays output.
                let _ = lock(&self.serial).write((port - SERIAL_PORT) as u8, byte);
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

//! The devices outside RAM: the UART, the clock and PCI. KVM itself answers PSCI.

use std::ops::Range;
use std::sync::Mutex;

use kvm_bindings::{KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_SHUTDOWN};
use kvm_ioctls::{VcpuExit, VmFd};
use vm_superio::Rtc;
use vm_superio::rtc_pl031::NoEvents;

use super::layout::{CLOCK, PCI_CONFIGURATION, UART, UART_INTERRUPT};
use crate::arch::uart::{Uart, UartState};
use crate::bus::Bus;
use crate::console::Console;
use crate::error::{Error, Result};
use crate::{Exit, lock};

pub type PlatformState = UartState;

pub struct Platform {
    pub pci: Bus,
    uart: Uart,
    /// ARM has no kvm-clock to tell a guest the date.
    clock: Mutex<Rtc<NoEvents>>,
}

fn offset_in(range: Range<u64>, address: u64) -> Option<usize> {
    range.contains(&address).then(|| (address - range.start) as usize)
}

/// The slot and register that an address stands for. Only function 0 exists.
fn pci_target(address: u64) -> Option<(usize, usize)> {
    let offset = offset_in(PCI_CONFIGURATION, address)?;
    (offset & 0x7000 == 0).then_some((offset >> 15, offset & 0xfff))
}

impl Platform {
    pub fn new(
        vm: &VmFd,
        pci: Bus,
        console: Console,
        saved: Option<&PlatformState>,
    ) -> Result<Self> {
        Ok(Self {
            pci,
            uart: Uart::new(vm, UART_INTERRUPT, console, saved.copied())?,
            clock: Mutex::default(),
        })
    }

    pub fn save(&self) -> PlatformState {
        self.uart.save()
    }

    /// Handles a vCPU exit.
    pub fn serve(&self, exit: VcpuExit) -> Result<Option<Exit>> {
        match exit {
            VcpuExit::MmioRead(address, data) => self.read(address, data),
            VcpuExit::MmioWrite(address, data) => self.write(address, data),
            VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => return Ok(Some(Exit::PowerOff)),
            VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _) => return Ok(Some(Exit::Reboot)),
            other => return Err(Error::unexpected(&other)),
        }
        Ok(None)
    }

    fn read(&self, address: u64, data: &mut [u8]) {
        if let (Some(register), [byte]) = (offset_in(UART, address), &mut *data) {
            *byte = self.uart.read(register as u8);
        } else if let (Some(register), Ok(word)) =
            (offset_in(CLOCK, address), <&mut [u8; 4]>::try_from(&mut *data))
        {
            lock(&self.clock).read(register as u16, word);
        } else if let Some((slot, register)) = pci_target(address) {
            self.pci.read_config(slot, register, data);
        } else {
            self.pci.read_memory(address, data);
        }
    }

    /// The clock is the host's, and cannot be set.
    fn write(&self, address: u64, data: &[u8]) {
        if let (Some(register), &[byte]) = (offset_in(UART, address), data) {
            self.uart.write(register as u8, byte);
        } else if let Some((slot, register)) = pci_target(address) {
            self.pci.write_config(slot, register, data);
        } else {
            self.pci.write_memory(address, data);
        }
    }
}

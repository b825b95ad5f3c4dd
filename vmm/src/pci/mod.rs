//! PCI configuration space and MSI-X. Unlike a virtio-mmio interrupt, an MSI-X interrupt costs the
//! guest no exit to user space.

mod config_space;
mod msix;

use std::io;

use vmm_sys_util::eventfd::EventFd;

pub(crate) use self::config_space::{ConfigSpace, Identity};
pub(crate) use self::msix::{MsixState, MsixTable};

/// An MSI-X message, as the guest has programmed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub address: u64,
    pub data: u32,
}

/// What devices need of a hypervisor.
pub trait Wiring: Send + Sync {
    /// Makes the guest's writes to `address` signal `event`.
    fn attach_doorbell(&self, address: u64, event: &EventFd) -> io::Result<()>;
    fn detach_doorbell(&self, address: u64, event: &EventFd) -> io::Result<()>;
    /// Returns a new interrupt line, which `event` raises.
    fn add_interrupt(&self, event: &EventFd) -> io::Result<u32>;
    fn route_interrupt(&self, line: u32, message: Message) -> io::Result<()>;
}

/// Reads from a block of registers. What lies past its end reads as zero.
pub(crate) fn read_registers(registers: &[u8], offset: usize, data: &mut [u8]) {
    for (at, byte) in (offset..).zip(data) {
        *byte = registers.get(at).copied().unwrap_or(0);
    }
}

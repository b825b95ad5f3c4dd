//! The machine's one PCI bus, which routes the guest's accesses to its virtio devices.

use std::io;
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::lock;
use crate::pci::{ConfigSpace, Identity};
use crate::virtio::{VirtioPci, VirtioPciState};

const SLOTS: usize = 32;

/// Slot 0 is the host bridge, without which Linux ignores the bus.
pub(crate) struct Bus {
    bridge: ConfigSpace,
    devices: Vec<Mutex<VirtioPci>>,
}

impl Default for Bus {
    fn default() -> Self {
        // Red Hat's number for a generic host bridge.
        let bridge = ConfigSpace::new(&Identity { vendor: 0x1b36, device: 0x0008, class: 0x0600 });
        Self { bridge, devices: Vec::new() }
    }
}

impl Bus {
    pub fn next_slot(&self) -> usize {
        self.devices.len() + 1
    }

    pub fn add(&mut self, device: VirtioPci) -> Result<()> {
        if self.next_slot() == SLOTS {
            return Err(Error::new("add a device", "the PCI bus is full"));
        }
        self.devices.push(Mutex::new(device));
        Ok(())
    }

    /// Pauses every device, even if it fails, and makes their files durable.
    pub fn quiesce(&self) -> io::Result<()> {
        self.devices.iter().for_each(|device| lock(device).pause());
        self.devices.iter().try_for_each(|device| lock(device).sync())
    }

    /// Follows [`Bus::quiesce`].
    pub fn save(&self) -> Vec<VirtioPciState> {
        self.devices.iter().map(|device| lock(device).save()).collect()
    }

    /// Follows [`Bus::quiesce`].
    pub fn replace_disk(&self, mut files: Vec<std::fs::File>) -> io::Result<()> {
        self.devices.iter().try_for_each(|device| lock(device).replace_disk(&mut files))
    }

    pub fn resume(&self) {
        self.devices.iter().for_each(|device| lock(device).resume());
    }

    pub fn restore(&self, states: Vec<VirtioPciState>) -> io::Result<()> {
        if states.len() != self.devices.len() {
            return Err(io::Error::other("it was saved with different devices"));
        }
        self.devices.iter().zip(states).try_for_each(|(device, state)| lock(device).restore(state))
    }

    fn device_in(&self, slot: usize) -> Option<&Mutex<VirtioPci>> {
        self.devices.get(slot.checked_sub(1)?)
    }

    pub fn read_config(&self, slot: usize, register: usize, data: &mut [u8]) {
        match self.device_in(slot) {
            Some(device) => lock(device).read_config(register, data),
            None if slot == 0 => self.bridge.read(register, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_config(&self, slot: usize, register: usize, data: &[u8]) {
        if let Some(device) = self.device_in(slot) {
            lock(device).write_config(register, data);
        }
    }

    fn at_address(&self, address: u64, access: impl FnOnce(&mut VirtioPci, usize)) {
        for device in &self.devices {
            let mut device = lock(device);
            if let Some(offset) = device.offset_in_bar(address) {
                return access(&mut device, offset);
            }
        }
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        self.at_address(address, |device, offset| device.read_bar(offset, data));
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        self.at_address(address, |device, offset| device.write_bar(offset, data));
    }
}

//! A virtio-pci driver. It finds the registers as a guest does, from the capability list.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use slipway_vmm::Memory;
use slipway_vmm::pci::{Message, Wiring};
use slipway_vmm::virtio::{Device, VirtioPci, VirtioPciState};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

pub const MEMORY_BYTES: u64 = 64 << 20;
const BAR: u32 = 0xc000_0000;
const FIRST_BUFFER: u64 = 1 << 20;
pub const VERSION_1: u64 = 1 << 32;
pub const EVENT_IDX: u64 = 1 << 29;

/// Stands in for KVM.
#[derive(Default)]
pub struct Board {
    doorbells: Mutex<HashMap<u64, EventFd>>,
    lines: Mutex<Vec<EventFd>>,
}

impl Wiring for Board {
    fn attach_doorbell(&self, address: u64, event: &EventFd) -> io::Result<()> {
        self.doorbells.lock().unwrap().insert(address, event.try_clone()?);
        Ok(())
    }

    fn detach_doorbell(&self, address: u64, _: &EventFd) -> io::Result<()> {
        self.doorbells.lock().unwrap().remove(&address);
        Ok(())
    }

    fn add_interrupt(&self, event: &EventFd) -> io::Result<u32> {
        let mut lines = self.lines.lock().unwrap();
        lines.push(event.try_clone()?);
        Ok(lines.len() as u32 - 1)
    }

    fn route_interrupt(&self, _: u32, _: Message) -> io::Result<()> {
        Ok(())
    }
}

/// A descriptor: address, length, and whether the device may write it.
pub type Buffer = (u64, u32, bool);

#[derive(Default)]
struct Ring {
    base: u64,
    size: u16,
    next_descriptor: u16,
    available: u16,
    used: u16,
    chains: HashMap<u16, Vec<Buffer>>,
}

pub struct Driver {
    pub pci: VirtioPci,
    pub memory: Memory,
    board: Arc<Board>,
    /// The BAR's offset of each kind of virtio capability, and of the MSI-X table at 0.
    regions: [usize; 5],
    rings: Vec<Ring>,
    next_buffer: u64,
}

impl Driver {
    /// Starts the device with all of `features`, which it must offer.
    pub fn start(device: impl Device + 'static, features: u64) -> Self {
        Self::start_boxed(Box::new(device), features)
    }

    pub fn start_boxed(device: Box<dyn Device>, features: u64) -> Self {
        let memory = Memory::anonymous(&[(0, MEMORY_BYTES)]).unwrap();
        let board = Arc::<Board>::default();
        let pci = VirtioPci::new(device, BAR, memory.clone(), board.clone()).unwrap();
        let mut driver = Self {
            pci,
            memory,
            board,
            regions: [0; 5],
            rings: Vec::new(),
            next_buffer: FIRST_BUFFER,
        };
        driver.find_regions();
        for (word, bits) in [(0, features), (1, (features | VERSION_1) >> 32)] {
            driver.set(0x08, word, 4);
            driver.set(0x0c, bits, 4);
        }
        driver.set(0x14, 0x0b, 1);
        assert_eq!(driver.get(0x14, 1), 0x0b, "the features were refused");
        for index in 0..driver.get(0x12, 2) {
            driver.set(0x16, index, 2);
            let ring = Ring {
                base: 0x1_0000 * (index + 1),
                size: driver.get(0x18, 2) as u16,
                ..Ring::default()
            };
            for (register, offset) in [(0x20, 0), (0x28, 0x4000), (0x30, 0x8000)] {
                driver.set(register, ring.base + offset, 4);
            }
            driver.set(0x1a, index, 2);
            driver.set(0x1c, 1, 2);
            driver.mask(index as usize, false);
            driver.rings.push(ring);
        }
        driver.set(0x14, 0x0f, 1);
        driver
    }

    fn config(&self, at: usize, length: usize) -> usize {
        let mut bytes = [0; 8];
        self.pci.read_config(at, &mut bytes[..length]);
        usize::from_le_bytes(bytes)
    }

    fn find_regions(&mut self) {
        let mut at = self.config(0x34, 1);
        while at != 0 {
            if self.config(at, 1) == 0x11 {
                self.regions[0] = self.config(at + 4, 4);
                self.pci.write_config(at + 2, &0x8000_u16.to_le_bytes());
            } else {
                self.regions[self.config(at + 3, 1)] = self.config(at + 8, 4);
            }
            at = self.config(at + 1, 1);
        }
    }

    /// Writes a register of the common configuration.
    pub fn set(&mut self, register: usize, value: u64, length: usize) {
        self.pci.write_bar(self.regions[1] + register, &value.to_le_bytes()[..length]);
    }

    pub fn get(&self, register: usize, length: usize) -> u64 {
        let mut bytes = [0; 8];
        self.pci.read_bar(self.regions[1] + register, &mut bytes[..length]);
        u64::from_le_bytes(bytes)
    }

    pub fn device_config(&self) -> u64 {
        self.get(self.regions[4] - self.regions[1], 8)
    }

    pub fn mask(&mut self, vector: usize, masked: bool) {
        self.pci.write_bar(self.regions[0] + 16 * vector + 12, &u32::from(masked).to_le_bytes());
    }

    /// Moves the running machine to a new device, through the saved state's JSON.
    pub fn migrate(&mut self, device: impl FnOnce() -> Box<dyn Device>) {
        let saved = serde_json::to_string(&self.pci.save()).unwrap();
        self.replace(device(), serde_json::from_str(&saved).unwrap()).unwrap();
    }

    /// `change` gives the disk's new files.
    pub fn replace_disk(&mut self, change: impl FnOnce() -> Vec<std::fs::File>) {
        self.pci.pause();
        self.pci.sync().and_then(|()| self.pci.replace_disk(&mut change())).unwrap();
        self.pci.resume();
    }

    pub fn replace(&mut self, device: Box<dyn Device>, state: VirtioPciState) -> io::Result<()> {
        self.board = Arc::default();
        self.pci = VirtioPci::new(device, BAR, self.memory.clone(), self.board.clone()).unwrap();
        self.pci.restore(state).map(|()| self.pci.resume())
    }

    /// Page-aligned room for the device to write to.
    pub fn space(&mut self, length: usize) -> Buffer {
        let address = self.next_buffer;
        self.next_buffer += length.next_multiple_of(4096) as u64;
        (address, length as u32, true)
    }

    pub fn bytes(&mut self, contents: &[u8]) -> Buffer {
        let (address, length, _) = self.space(contents.len());
        self.memory.write_slice(contents, GuestAddress(address)).unwrap();
        (address, length, false)
    }

    pub fn read(&self, (address, length, _): Buffer) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    pub fn ring_base(&self, queue: usize) -> u64 {
        self.rings[queue].base
    }

    pub fn submit(&mut self, queue: usize, chain: &[Buffer]) {
        let ring = &mut self.rings[queue];
        let head = ring.next_descriptor;
        for (position, &(address, length, writable)) in chain.iter().enumerate() {
            let at = GuestAddress(ring.base + 16 * u64::from(ring.next_descriptor));
            ring.next_descriptor = (ring.next_descriptor + 1) % ring.size;
            let flags = u64::from(position + 1 < chain.len()) | u64::from(writable) << 1;
            self.memory
                .write_obj(
                    [
                        address,
                        u64::from(length) | flags << 32 | u64::from(ring.next_descriptor) << 48,
                    ],
                    at,
                )
                .unwrap();
        }
        ring.chains.insert(head, chain.to_vec());
        self.memory
            .write_obj(
                head,
                GuestAddress(ring.base + 0x4004 + 2 * u64::from(ring.available % ring.size)),
            )
            .unwrap();
        ring.available = ring.available.wrapping_add(1);
        self.memory
            .store(ring.available, GuestAddress(ring.base + 0x4002), Ordering::SeqCst)
            .unwrap();
        self.kick(queue);
    }

    pub fn kick(&self, queue: usize) {
        let address = u64::from(BAR) + (self.regions[2] + 4 * queue) as u64;
        if let Some(doorbell) = self.board.doorbells.lock().unwrap().get(&address) {
            doorbell.write(1).unwrap();
        }
    }

    /// Asks for an interrupt only once the entry `ahead` places past the next has been used.
    pub fn want_interrupt(&self, queue: usize, ahead: u16) {
        let ring = &self.rings[queue];
        let at = GuestAddress(ring.base + 0x4004 + 2 * u64::from(ring.size));
        self.memory.store(ring.used.wrapping_add(ahead), at, Ordering::SeqCst).unwrap();
        fence(Ordering::SeqCst);
    }

    pub fn take_interrupt(&self, queue: usize) -> bool {
        self.board.lines.lock().unwrap()[queue].read().is_ok()
    }

    /// The next used chain and how much was written to it, if there is one.
    pub fn poll(&mut self, queue: usize) -> Option<(Vec<Buffer>, u32)> {
        let ring = &mut self.rings[queue];
        if self.memory.load::<u16>(GuestAddress(ring.base + 0x8002), Ordering::SeqCst).unwrap()
            == ring.used
        {
            return None;
        }
        let [head, written]: [u32; 2] = self
            .memory
            .read_obj(GuestAddress(ring.base + 0x8004 + 8 * u64::from(ring.used % ring.size)))
            .unwrap();
        ring.used = ring.used.wrapping_add(1);
        Some((ring.chains.remove(&(head as u16)).unwrap(), written))
    }

    /// Sleeps until the device interrupts, as a guest does. So a lost interrupt fails the test.
    #[track_caller]
    pub fn wait(&mut self, queue: usize) -> (Vec<Buffer>, u32) {
        loop {
            self.want_interrupt(queue, 0);
            if let Some(used) = self.poll(queue) {
                return used;
            }
            let mut line = libc::pollfd {
                fd: self.board.lines.lock().unwrap()[queue].as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: `line` is one valid `pollfd`.
            assert_ne!(unsafe { libc::poll(&raw mut line, 1, 120_000) }, 0, "no interrupt came");
            self.take_interrupt(queue);
        }
    }
}

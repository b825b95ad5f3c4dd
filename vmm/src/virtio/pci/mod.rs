//! The virtio PCI transport.

mod common;

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use self::common::CommonConfig;
use super::worker::{Halt, SharedDevice, Worker};
use super::{Description, Device, Interrupt, Queue, has_feature};
use crate::pci::{self, ConfigSpace, Identity, MsixState, MsixTable, Wiring};
use crate::{Memory, lock};

/// The BAR has a page for each of these.
const PAGE: usize = 0x1000;
const COMMON: usize = 0;
const INTERRUPT_STATUS: usize = 1;
const DEVICE_CONFIG: usize = 2;
const DOORBELLS: usize = 3;
const MSIX_TABLE: usize = 4;
const MSIX_PENDING: usize = 5;
pub const BAR_BYTES: u32 = 8 * PAGE as u32;
const DOORBELL_SPACING: usize = 4;

const MSIX_ENABLED: u8 = 0x80;
const MSIX_MASKED: u8 = 0x40;

/// All of a device's state that is not in guest memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VirtioPciState {
    config_space: ConfigSpace,
    common: CommonConfig,
    msix: MsixState,
    #[serde(default)]
    device: serde_json::Value,
}

/// A virtio device as a PCI function. It interrupts by MSI-X only.
pub struct VirtioPci {
    description: Description,
    device: SharedDevice,
    memory: Memory,
    wiring: Arc<dyn Wiring>,
    config_space: ConfigSpace,
    /// Where the configuration has the byte that enables and masks MSI-X.
    msix_control: usize,
    msix: MsixTable,
    common: CommonConfig,
    doorbells: Vec<Arc<EventFd>>,
    /// The addresses at which the hypervisor rings `doorbells`.
    attached: Vec<u64>,
    worker: Option<Worker>,
}

fn config_space(description: &Description, bar_address: u32) -> (ConfigSpace, usize) {
    const VENDOR_SPECIFIC: u8 = 0x09;
    const MSIX: u8 = 0x11;
    let identity =
        Identity { vendor: 0x1af4, device: 0x1040 + description.kind as u16, class: 0xff00 };
    let mut space = ConfigSpace::new(&identity);
    space.add_bar(bar_address, BAR_BYTES);
    let address = |page: usize| ((page * PAGE) as u32).to_le_bytes();
    for (kind, page) in [(1, COMMON), (2, DOORBELLS), (3, INTERRUPT_STATUS), (4, DEVICE_CONFIG)] {
        // Length, kind, BAR, padding; then offset, size, and a spacing that only doorbells use.
        let spacing = (DOORBELL_SPACING as u32).to_le_bytes();
        space.add_capability(
            VENDOR_SPECIFIC,
            &[&[20, kind, 0, 0, 0, 0][..], &address(page), &address(1), &spacing].concat(),
        );
    }
    // One vector for each queue and one for configuration changes, written as the count less one.
    let last_vector = (description.queue_sizes.len() as u16).to_le_bytes();
    let control = space.add_capability(
        MSIX,
        &[&last_vector[..], &address(MSIX_TABLE), &address(MSIX_PENDING)].concat(),
    ) + 3;
    space.allow(control, &[MSIX_ENABLED | MSIX_MASKED]);
    (space, control)
}

impl VirtioPci {
    pub fn new(
        device: Box<dyn Device>,
        bar_address: u32,
        memory: Memory,
        wiring: Arc<dyn Wiring>,
    ) -> io::Result<Self> {
        let description = device.describe();
        let (config_space, msix_control) = config_space(&description, bar_address);
        let doorbell = |_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map(Arc::new);
        Ok(Self {
            device: Arc::new(Mutex::new(device)),
            memory,
            config_space,
            msix_control,
            msix: MsixTable::new(description.queue_sizes.len() + 1, Arc::clone(&wiring))?,
            common: CommonConfig::new(&description),
            doorbells: description.queue_sizes.iter().map(doorbell).collect::<io::Result<_>>()?,
            attached: Vec::new(),
            worker: None,
            wiring,
            description,
        })
    }

    pub fn read_config(&self, register: usize, data: &mut [u8]) {
        self.config_space.read(register, data);
    }

    pub fn write_config(&mut self, register: usize, data: &[u8]) {
        self.config_space.write(register, data);
        self.refresh_msix();
    }

    fn refresh_msix(&mut self) {
        let mut control = [0];
        self.config_space.read(self.msix_control, &mut control);
        self.msix.set_live(control[0] & (MSIX_ENABLED | MSIX_MASKED) == MSIX_ENABLED);
    }

    pub(crate) fn offset_in_bar(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.config_space.bar()?)?;
        (offset < BAR_BYTES.into()).then_some(offset as usize)
    }

    pub fn read_bar(&self, offset: usize, data: &mut [u8]) {
        let within = offset % PAGE;
        match offset / PAGE {
            COMMON => pci::read_registers(&self.common.registers(&self.description), within, data),
            DEVICE_CONFIG => pci::read_registers(&self.description.config, within, data),
            MSIX_TABLE => self.msix.read(within, data),
            MSIX_PENDING => {
                pci::read_registers(&self.msix.pending_bits().to_le_bytes(), within, data)
            }
            _ => data.fill(0),
        }
    }

    pub fn write_bar(&mut self, offset: usize, data: &[u8]) {
        let within = offset % PAGE;
        match offset / PAGE {
            COMMON => {
                self.common.write(&self.description, within, data);
                if within == common::STATUS {
                    self.follow_status();
                }
            }
            // Reached only where the hypervisor does not ring the doorbell itself.
            DOORBELLS => {
                if let Some(doorbell) = self.doorbells.get(within / DOORBELL_SPACING) {
                    let _ = doorbell.write(1);
                }
            }
            MSIX_TABLE => self.msix.write(within, data),
            _ => {}
        }
    }

    fn follow_status(&mut self) {
        const READY: u8 = (VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK) as u8;
        if self.common.status == 0 {
            self.halt(Halt::Stop);
            self.common = CommonConfig::new(&self.description);
        } else if self.common.status & READY == READY
            && self.worker.is_none()
            && self.launch().is_err()
        {
            self.common.status |= VIRTIO_CONFIG_S_NEEDS_RESET as u8;
        }
    }

    fn launch(&mut self) -> io::Result<()> {
        let features = self.common.driver_features;
        let mut queues = Vec::new();
        for (registers, doorbell) in self.common.queues.iter().zip(&self.doorbells) {
            let ring = registers
                .ring(has_feature(features, VIRTIO_RING_F_EVENT_IDX))
                .map_err(io::Error::other)?;
            let interrupt = self
                .msix
                .vector(registers.vector)
                .map(|vector| Arc::clone(vector) as Arc<dyn Interrupt>);
            queues.push(Queue::new(ring, self.memory.clone(), Arc::clone(doorbell), interrupt));
        }
        self.worker = Some(Worker::start(&self.device, features, queues)?);
        let first = self.config_space.bar().ok_or(io::ErrorKind::AddrNotAvailable)?
            + (DOORBELLS * PAGE) as u64;
        for (address, doorbell) in (first..).step_by(DOORBELL_SPACING).zip(&self.doorbells) {
            self.wiring.attach_doorbell(address, doorbell)?;
            self.attached.push(address);
        }
        Ok(())
    }

    fn halt(&mut self, how: Halt) {
        for (address, doorbell) in self.attached.drain(..).zip(&self.doorbells) {
            let _ = self.wiring.detach_doorbell(address, doorbell);
        }
        let queues = self.worker.take().map(|mut worker| worker.halt(how)).unwrap_or_default();
        for (registers, queue) in self.common.queues.iter_mut().zip(queues) {
            (registers.next_available, registers.next_used) =
                (queue.ring.next_avail(), queue.ring.next_used());
        }
    }

    pub fn pause(&mut self) {
        self.halt(Halt::Pause);
    }

    /// The device must be paused.
    pub fn replace_disk(&mut self, files: &mut Vec<std::fs::File>) -> io::Result<()> {
        lock(&self.device).replace_disk(files)
    }

    /// Pauses the device and returns its state.
    pub fn save(&mut self) -> VirtioPciState {
        self.pause();
        VirtioPciState {
            config_space: self.config_space.clone(),
            common: self.common.clone(),
            msix: self.msix.save(),
            device: lock(&self.device).save(),
        }
    }

    /// Call after a save that must outlast the process.
    pub fn sync(&mut self) -> io::Result<()> {
        lock(&self.device).sync()
    }

    /// Resumes the device after a save or a restore.
    pub fn resume(&mut self) {
        self.follow_status();
    }

    /// Takes the state of a device like this one, over the same memory contents, and stays paused.
    pub fn restore(&mut self, state: VirtioPciState) -> io::Result<()> {
        if state.common.queues.len() != self.doorbells.len() {
            return Err(io::Error::other(format!(
                "the saved state does not match the {} device",
                self.description.name
            )));
        }
        self.halt(Halt::Stop);
        lock(&self.device).restore(state.device)?;
        self.msix.restore(&state.msix);
        self.config_space = state.config_space;
        self.common = state.common;
        self.refresh_msix();
        // Raise every vector, because an interrupt in flight through the hypervisor is in no saved
        // state.
        let vectors = self.common.queues.iter().filter_map(|queue| self.msix.vector(queue.vector));
        vectors.for_each(|vector| vector.raise());
        Ok(())
    }
}

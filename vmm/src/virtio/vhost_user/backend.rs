//! One device, driven by vhost-user requests.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserProtocolFeatures, VhostUserShMemConfig,
    VhostUserSharedMsg, VhostUserSingleMemoryRegion, VhostUserVirtioFeatures,
    VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_bindings::virtio_ids::{VIRTIO_ID_FS, VIRTIO_ID_NET};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueState;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::worker::{Halt, SharedDevice, Worker};
use crate::virtio::{Description, Device, Interrupt, Queue, has_feature};
use crate::{Memory, lock};

/// The front end keeps vsock's third queue, for events, to itself. A device with one queue is saved
/// with two.
fn ring_count(description: &Description) -> usize {
    if description.kind == VIRTIO_ID_FS { description.queue_sizes.len() } else { 2 }
}

/// The eventfd that interrupts the guest. The front end may replace it while the device runs.
#[derive(Default)]
struct Call(Mutex<Option<EventFd>>);

impl Interrupt for Call {
    fn raise(&self) {
        let _ = lock(&self.0).as_ref().map(|event| event.write(1));
    }
}

#[derive(Default)]
struct Ring {
    state: QueueState,
    kick: Option<Arc<EventFd>>,
    call: Arc<Call>,
    /// The ring was stopped for a save, so the next base from the front end is ignored. That base
    /// counts no request that is still waiting, and is zero if the front end has recreated the
    /// device.
    keeps_position: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedDevice {
    name: String,
    /// Of each ring, the next available entry and the next used one.
    positions: Vec<(u16, u16)>,
    device: serde_json::Value,
}

pub(super) struct Backend {
    description: Description,
    pub device: SharedDevice,
    features: u64,
    memory: Option<Memory>,
    layout: Vec<VhostUserMemoryRegion>,
    rings: Vec<Ring>,
    worker: Option<Worker>,
    is_paused: bool,
}

fn event(file: File) -> EventFd {
    // SAFETY: the descriptor is open, and `into_raw_fd` gives up its only owner.
    unsafe { EventFd::from_raw_fd(file.into_raw_fd()) }
}

impl Backend {
    pub fn new(device: Box<dyn Device>) -> Self {
        let description = device.describe();
        Self {
            rings: (0..ring_count(&description)).map(|_| Ring::default()).collect(),
            description,
            device: Arc::new(Mutex::new(device)),
            features: 0,
            memory: None,
            layout: Vec::new(),
            worker: None,
            is_paused: false,
        }
    }

    pub fn pause(&mut self) {
        self.halt(Halt::Pause);
        self.is_paused = true;
    }

    pub fn resume(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_paused) { self.relaunch() } else { Ok(()) }
    }

    /// The device must be paused.
    pub fn save(&self) -> SavedDevice {
        SavedDevice {
            name: self.description.name.into(),
            positions: self
                .rings
                .iter()
                .map(|ring| (ring.state.next_avail, ring.state.next_used))
                .collect(),
            device: lock(&self.device).save(),
        }
    }

    pub fn restore(&mut self, saved: SavedDevice) -> io::Result<()> {
        if saved.name != self.description.name || saved.positions.len() != self.rings.len() {
            return Err(io::Error::other("it was saved with different devices"));
        }
        self.pause();
        for (ring, position) in self.rings.iter_mut().zip(saved.positions) {
            (ring.state.next_avail, ring.state.next_used) = position;
            ring.keeps_position = true;
        }
        lock(&self.device).restore(saved.device)
    }

    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        self.rings.get_mut(index.into() as usize).ok_or(Error::InvalidParam)
    }

    /// Translates a ring address from the front end's address space to a guest-physical address.
    fn guest_address(&self, address: u64) -> Result<u64> {
        let within = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| region.guest_phys_addr + offset)
        };
        self.layout.iter().find_map(within).ok_or(Error::InvalidParam)
    }

    /// The file behind the guest's RAM. QEMU keeps all RAM in one file.
    pub fn ram(&self) -> Option<&File> {
        Some(self.memory.as_ref()?.iter().next()?.file_offset()?.file())
    }

    fn halt(&mut self, how: Halt) {
        let queues = self.worker.take().map(|mut worker| worker.halt(how)).unwrap_or_default();
        for (ring, queue) in self.rings.iter_mut().zip(queues) {
            ring.state = queue.ring.state();
        }
    }

    /// Runs the device if every ring is ready.
    fn relaunch(&mut self) -> Result<()> {
        if self.is_paused {
            return Ok(());
        }
        self.halt(Halt::Stop);
        let mut queues = Vec::new();
        for ring in self.rings.iter().take(self.description.queue_sizes.len()) {
            let (Some(memory), Some(kick)) = (&self.memory, &ring.kick) else { return Ok(()) };
            let event_idx_enabled = has_feature(self.features, VIRTIO_RING_F_EVENT_IDX);
            let state = QueueState {
                ready: true,
                max_size: ring.state.size,
                event_idx_enabled,
                ..ring.state
            };
            let queue = state.try_into().map_err(|_| Error::InvalidParam)?;
            queues.push(Queue::new(
                queue,
                memory.clone(),
                Arc::clone(kick),
                Some(ring.call.clone()),
            ));
        }
        self.worker = Some(
            Worker::start(&self.device, self.features, queues).map_err(Error::ReqHandlerError)?,
        );
        Ok(())
    }
}

/// Requests that belong to protocol features which are not offered.
macro_rules! not_offered {
    ($($name:ident($($argument:ty),*) -> $output:ty;)*) => {
        $(fn $name(&mut self, $(_: $argument),*) -> Result<$output> {
            Err(Error::InvalidOperation("not offered"))
        })*
    };
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.halt(Halt::Stop);
        self.rings.fill_with(Ring::default);
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        let of_protocol =
            VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        Ok(self.description.offered_features() | of_protocol.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU saves no guest without these and `LOG_ALL`. Nothing is logged, since the guest is
        // stopped for a save, and the devices' state is kept apart from QEMU's.
        let mut features =
            VhostUserProtocolFeatures::LOG_SHMFD | VhostUserProtocolFeatures::DEVICE_STATE;
        // QEMU keeps a network card's configuration itself, and warns if it is offered one.
        features.set(VhostUserProtocolFeatures::CONFIG, self.description.kind != VIRTIO_ID_NET);
        Ok(features)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size as usize];
        crate::pci::read_registers(&self.description.config, offset as usize, &mut bytes);
        Ok(bytes)
    }

    fn set_mem_table(
        &mut self,
        layout: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        let mut regions = Vec::new();
        for (region, file) in layout.iter().zip(files) {
            let mapped = GuestRegionMmap::new(
                region.mmap_region(file)?,
                GuestAddress(region.guest_phys_addr),
            );
            regions.push(mapped.ok_or(Error::InvalidParam)?);
        }
        self.memory = Some(Memory::shared(regions).map_err(Error::ReqHandlerError)?);
        self.layout = layout.to_vec();
        self.relaunch().map(|()| None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.ring(index)?.state.size = size.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let addresses = (
            self.guest_address(descriptors)?,
            self.guest_address(used)?,
            self.guest_address(available)?,
        );
        let state = &mut self.ring(index)?.state;
        (state.desc_table, state.used_ring, state.avail_ring) = addresses;
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let ring = self.ring(index)?;
        if !std::mem::take(&mut ring.keeps_position) {
            (ring.state.next_avail, ring.state.next_used) = (base as u16, base as u16);
        }
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.halt(Halt::Stop);
        let is_paused = self.is_paused;
        let ring = self.ring(index)?;
        (ring.kick, ring.keeps_position) = (None, is_paused);
        Ok(VhostUserVringState::new(index, ring.state.next_avail.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.ring(index)?.kick = file.map(event).map(Arc::new);
        self.relaunch()
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let call = &self.ring(index)?.call;
        *lock(&call.0) = file.map(event);
        // Raise an interrupt, in case one went to the eventfd that was replaced.
        call.raise();
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, _: u32, _: bool) -> Result<()> {
        Ok(())
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        Ok(())
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        Ok(None)
    }

    fn check_device_state(&mut self) -> Result<()> {
        Ok(())
    }

    not_offered! {
        reset_device() -> ();
        get_queue_num() -> u64;
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<u64>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        get_shmem_config() -> VhostUserShMemConfig;
    }
}

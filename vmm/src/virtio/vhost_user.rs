//! Serves a device to another VMM, so that QEMU's guests get the same disk, network, streams and files.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};

use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserProtocolFeatures, VhostUserShMemConfig,
    VhostUserSharedMsg, VhostUserSingleMemoryRegion, VhostUserVirtioFeatures,
    VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::QueueState;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::eventfd::EventFd;

use super::worker::{Halt, SharedDevice, Worker};
use super::{Description, Device, Interrupt, Queue, has_feature, warn};
use crate::memory::paging::PagedOut;
use crate::{Memory, lock};

/// The front end keeps any further queue, such as vsock's for events, to itself.
const RINGS: usize = 2;
/// A message's flags.
const VERSION_1: u32 = 1;
const REPLY: u32 = 4;
const NEEDS_REPLY: u32 = 8;

/// The devices of one guest.
#[derive(Clone, Default)]
pub struct Backends(Arc<Mutex<Vec<Weak<Mutex<Backend>>>>>);

impl Backends {
    /// Serves `device` to the front end at the other end of `socket`, until that goes away.
    pub fn serve(&self, device: Box<dyn Device>, socket: UnixStream) -> io::Result<()> {
        let backend = Arc::new(Mutex::new(Backend {
            description: device.describe(),
            device: Arc::new(Mutex::new(device)),
            features: 0,
            memory: None,
            layout: Vec::new(),
            rings: Default::default(),
            worker: None,
        }));
        lock(&self.0).push(Arc::downgrade(&backend));
        answer_requests(backend, socket)
    }

    /// Keeps the guest's RAM in `swap` while `wait` runs, if there is room and the guest is not wanted
    /// first. The front end must stand still meanwhile, and must never go on if this fails.
    pub fn page_out_during(
        &self,
        swap: File,
        is_wanted: impl Fn() -> bool,
        wait: impl FnOnce(),
    ) -> io::Result<()> {
        let all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        let mut all: Vec<_> = all.iter().map(|backend| lock(backend)).collect();
        all.iter_mut().for_each(|backend| backend.halt(Halt::Pause));
        let ram = all.iter().find_map(|backend| backend.ram());
        let paged = ram.map_or(Ok(None), |ram| PagedOut::new(ram.try_clone()?, swap, is_wanted));
        let paged =
            paged.inspect_err(|cause| warn(&format!("the guest keeps its memory: {cause}")));
        wait();
        paged.ok().flatten().map(PagedOut::page_in).transpose()?;
        all.iter_mut().try_for_each(|backend| backend.relaunch().map_err(io::Error::other))
    }
}

fn answer_requests(backend: Arc<Mutex<Backend>>, socket: UnixStream) -> io::Result<()> {
    let mut handler = BackendReqHandler::from_stream(socket.try_clone()?, backend);
    loop {
        let [request, flags] = peek_header(&socket);
        match handler.handle_request() {
            Ok(()) => {}
            // QEMU enables a network card's rings before it has set any feature. The library then
            // drops the request, without the acknowledgement that QEMU may be waiting for.
            Err(Error::InactiveFeature(_)) if flags & NEEDS_REPLY == 0 => {}
            Err(Error::InactiveFeature(_)) => {
                (&socket).write_all(
                    [request, VERSION_1 | REPLY, 8, 0, 0].map(u32::to_ne_bytes).as_flattened(),
                )?;
            }
            Err(Error::Disconnected | Error::PartialMessage | Error::SocketBroken(_)) => {
                return Ok(());
            }
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// The next message's request and flags, left in the socket. Zeros if there is none.
fn peek_header(socket: &UnixStream) -> [u32; 2] {
    let mut header = [0_u32; 2];
    // SAFETY: the kernel writes at most the size of `header`, in which any bits are valid.
    unsafe {
        libc::recv(
            socket.as_raw_fd(),
            header.as_mut_ptr().cast(),
            size_of_val(&header),
            libc::MSG_PEEK,
        )
    };
    header
}

/// The front end may replace it while the device runs.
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
}

struct Backend {
    description: Description,
    device: SharedDevice,
    features: u64,
    memory: Option<Memory>,
    layout: Vec<VhostUserMemoryRegion>,
    rings: [Ring; RINGS],
    worker: Option<Worker>,
}

fn event(file: File) -> EventFd {
    // SAFETY: the descriptor is open, and `into_raw_fd` gives up its only owner.
    unsafe { EventFd::from_raw_fd(file.into_raw_fd()) }
}

impl Backend {
    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        self.rings.get_mut(index.into() as usize).ok_or(Error::InvalidParam)
    }

    /// Ring addresses come as the front end's own.
    fn guest_address(&self, address: u64) -> Result<u64> {
        let within = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| region.guest_phys_addr + offset)
        };
        self.layout.iter().find_map(within).ok_or(Error::InvalidParam)
    }

    /// QEMU has all of it in one file.
    fn ram(&self) -> Option<&File> {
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
        self.rings = Default::default();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.description.offered_features() | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        // QEMU keeps a network card's configuration itself, and warns if it is offered one.
        let is_net = self.description.kind == VIRTIO_ID_NET;
        Ok(if is_net {
            VhostUserProtocolFeatures::empty()
        } else {
            VhostUserProtocolFeatures::CONFIG
        })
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
        let state = &mut self.ring(index)?.state;
        state.next_avail = base as u16;
        state.next_used = base as u16;
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.halt(Halt::Stop);
        let ring = self.ring(index)?;
        ring.kick = None;
        Ok(VhostUserVringState::new(index, ring.state.next_avail.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.ring(index)?.kick = file.map(event).map(Arc::new);
        self.relaunch()
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let call = &self.ring(index)?.call;
        *lock(&call.0) = file.map(event);
        // In case an interrupt went to the one that was replaced.
        call.raise();
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, _: u32, _: bool) -> Result<()> {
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
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}

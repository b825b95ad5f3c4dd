//! The guest's side of split virtqueues, by vhost-user. Each request has a slot, with descriptors of its own.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use slipway_tests::Sandbox;
use vhost::vhost_user::Frontend;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{ByteValued, Bytes, FileOffset, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::{MIB, TIME};

pub const SLOTS: usize = 64;
const DESCRIPTORS_OF_A_SLOT: usize = 4;
const QUEUE_SIZE: u16 = (SLOTS * DESCRIPTORS_OF_A_SLOT) as u16;
/// Each queue has the room of its slots, and that of one more for its rings.
const SLOT_BYTES: usize = 2 * MIB;
const QUEUE_BYTES: usize = (SLOTS + 1) * SLOT_BYTES;
const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x4000;
const VERSION_1: u64 = 1 << 32;
pub const EVENT_INDEX: u64 = 1 << 29;
const ANSWER_TIMEOUT_MS: u16 = 60_000;

/// An address, a length, and whether the device writes it.
pub type Buffer = (u64, usize, bool);

struct Queue {
    kick: EventFd,
    call: EventFd,
    available: u16,
    used: u16,
}

pub struct Device {
    _connection: Frontend,
    memory: GuestMemoryMmap,
    queues: Vec<Queue>,
}

/// Where a slot's buffers may be.
pub fn room(queue: usize, slot: usize) -> u64 {
    (queue * QUEUE_BYTES + slot * SLOT_BYTES) as u64
}

fn rings(queue: usize) -> u64 {
    room(queue, SLOTS)
}

impl Device {
    /// Negotiates those of `features` that the device offers.
    pub fn connect(home: &Sandbox, socket: &str, queues: usize, features: u64) -> Result<Self> {
        // The home's own path may be too long for a socket.
        let directory = File::open(home.path(""))?;
        let path = format!("/proc/self/fd/{}/{socket}", directory.as_raw_fd());
        let connection = Frontend::from_stream(UnixStream::connect(path)?, queues as u64);
        let file = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC)?);
        let memory_size = (queues * QUEUE_BYTES) as u64;
        file.set_len(memory_size)?;
        connection.set_owner()?;
        connection.set_features(connection.get_features()? & (features | VERSION_1))?;
        connection.set_mem_table(&[VhostUserMemoryRegionInfo {
            memory_size,
            mmap_handle: file.as_raw_fd(),
            ..Default::default()
        }])?;
        let start = |index: usize| -> Result<Queue> {
            let (kick, call) = (EventFd::new(EFD_NONBLOCK)?, EventFd::new(EFD_NONBLOCK)?);
            let places = VringConfigData {
                queue_max_size: QUEUE_SIZE,
                queue_size: QUEUE_SIZE,
                desc_table_addr: rings(index),
                avail_ring_addr: rings(index) + AVAILABLE,
                used_ring_addr: rings(index) + USED,
                ..Default::default()
            };
            connection.set_vring_num(index, QUEUE_SIZE)?;
            connection.set_vring_base(index, 0)?;
            connection.set_vring_addr(index, &places)?;
            connection.set_vring_call(index, &call)?;
            connection.set_vring_kick(index, &kick)?;
            Ok(Queue { kick, call, available: 0, used: 0 })
        };
        let queues = (0..queues).map(start).collect::<Result<_>>()?;
        // The reply to this request proves that the earlier ones have been handled.
        connection.get_features()?;
        let region = (GuestAddress(0), memory_size as usize, Some(FileOffset::new(file, 0)));
        let memory = GuestMemoryMmap::from_ranges_with_files([region])?;
        Ok(Self { _connection: connection, memory, queues })
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).expect("an address in memory");
    }

    pub fn get<T: ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).expect("an address in memory")
    }

    /// The device may not notice the request until the next [`wait`](Self::wait).
    pub fn submit(&mut self, queue: usize, slot: usize, chain: &[Buffer]) {
        let head = slot * DESCRIPTORS_OF_A_SLOT;
        for (index, &(address, length, is_written)) in (head as u64..).zip(chain) {
            let has_next = index + 1 < (head + chain.len()) as u64;
            let flags = u64::from(has_next) | u64::from(is_written) << 1;
            let words = [address, length as u64 | flags << 32 | (index + 1) << 48];
            self.put(rings(queue) + 16 * index, words.map(u64::to_le_bytes).as_flattened());
        }
        self.submit_again(queue, slot);
    }

    /// Submits the slot's last request once more.
    pub fn submit_again(&mut self, queue: usize, slot: usize) {
        let head = slot * DESCRIPTORS_OF_A_SLOT;
        let position = self.queues[queue].available;
        self.queues[queue].available = position.wrapping_add(1);
        let ring = rings(queue) + AVAILABLE;
        self.put(ring + 4 + 2 * u64::from(position % QUEUE_SIZE), &(head as u16).to_le_bytes());
        fence(Ordering::SeqCst);
        self.put(ring + 2, &position.wrapping_add(1).to_le_bytes());
    }

    /// With `EVENT_INDEX`, asks for no interrupt until `count` more requests are done.
    pub fn interrupt_after(&self, queue: usize, count: u16) {
        let event = self.queues[queue].used.wrapping_add(count - 1);
        self.put(rings(queue) + AVAILABLE + 4 + 2 * u64::from(QUEUE_SIZE), &event.to_le_bytes());
        fence(Ordering::SeqCst);
    }

    pub fn kick(&self, queue: usize) {
        fence(Ordering::SeqCst);
        if self.get::<u16>(rings(queue) + USED) == 0 {
            self.queues[queue].kick.write(1).expect("a doorbell");
        }
    }

    /// The slot of a request that is done, and how much the device has written.
    pub fn take(&mut self, queue: usize) -> Option<(usize, usize)> {
        let (ring, position) = (rings(queue) + USED, self.queues[queue].used);
        if self.get::<u16>(ring + 2) == position {
            return None;
        }
        fence(Ordering::SeqCst);
        self.queues[queue].used = position.wrapping_add(1);
        let [head, written]: [u32; 2] = self.get(ring + 4 + 8 * u64::from(position % QUEUE_SIZE));
        Some((head as usize / DESCRIPTORS_OF_A_SLOT, written as usize))
    }

    /// Sleeps until the device interrupts, as a guest does.
    pub fn wait(&mut self, queue: usize, timeout_ms: u16) -> Option<(usize, usize)> {
        loop {
            if let Some(done) = self.take(queue) {
                return Some(done);
            }
            self.kick(queue);
            let call = &self.queues[queue].call;
            // SAFETY: `call` outlives the borrow.
            let descriptor = unsafe { BorrowedFd::borrow_raw(call.as_raw_fd()) };
            poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], timeout_ms).ok()?;
            call.read().ok()?;
        }
    }

    pub fn answer(&mut self, queue: usize) -> Result<(usize, usize)> {
        self.wait(queue, ANSWER_TIMEOUT_MS).context("the device does not answer")
    }

    /// Requests in a second, with `depth` of them at once. `submit` gets a slot and the request's number.
    pub fn rate(
        &mut self,
        queue: usize,
        depth: usize,
        submit: impl Fn(&mut Self, usize, usize),
        has_worked: impl Fn(&Self, usize) -> bool,
    ) -> f64 {
        let (start, mut submitted, mut done) = (Instant::now(), depth, 0);
        (0..depth).for_each(|slot| submit(self, slot, slot));
        while done < submitted {
            let (slot, _) = self.answer(queue).expect("an answer");
            assert!(has_worked(self, slot), "a request has failed");
            done += 1;
            if start.elapsed() < TIME {
                submit(self, slot, submitted);
                submitted += 1;
            }
        }
        done as f64 / start.elapsed().as_secs_f64()
    }
}

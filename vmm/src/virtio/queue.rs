use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

use super::buffers::Buffers;
use crate::Memory;
use crate::interrupt::Interrupt;

/// One request, with every address in it checked.
pub(super) struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// A running virtqueue. Nothing that a driver writes into it can make a method fail or spin.
pub struct Queue {
    pub(super) ring: virtio_queue::Queue,
    pub(super) doorbell: Arc<EventFd>,
    memory: Memory,
    interrupt: Option<Arc<dyn Interrupt>>,
    /// How many requests have completed since the last announcement.
    news: u16,
}

impl Queue {
    pub(super) fn new(
        mut ring: virtio_queue::Queue,
        memory: Memory,
        doorbell: Arc<EventFd>,
        interrupt: Option<Arc<dyn Interrupt>>,
    ) -> Self {
        if ring.ready() && !ring.is_valid(&*memory) {
            ring.set_ready(false);
        }
        Self { ring, doorbell, memory, interrupt, news: 0 }
    }

    /// The same queue for another thread. Only one of the two may be used afterwards.
    pub(super) fn duplicate(&self) -> io::Result<Self> {
        let ring = self.ring.state().try_into().map_err(io::Error::other)?;
        Ok(Self::new(ring, self.memory.clone(), Arc::clone(&self.doorbell), self.interrupt.clone()))
    }

    /// Whether there is a request. If there is none, the driver is asked to ring when there is.
    pub(super) fn has_request_or_asks_to_ring(&mut self) -> bool {
        self.ring.ready() && self.ring.enable_notification(&*self.memory).unwrap_or(false)
    }

    /// The next request. If there is none, the driver is asked to ring when there is.
    ///
    /// A chain that points outside RAM comes back with no buffers, which every device refuses.
    pub(super) fn pop(&mut self) -> Option<Chain> {
        let memory = &*self.memory;
        if !self.ring.ready() {
            return None;
        }
        let mut descriptors = match self.ring.pop_descriptor_chain(memory) {
            Some(descriptors) => descriptors,
            None if self.ring.enable_notification(memory).ok()? => {
                self.ring.pop_descriptor_chain(memory)?
            }
            None => return None,
        };
        let head = descriptors.head_index();
        let empty = || Chain {
            head,
            readable: Buffers::new(self.memory.clone()),
            writable: Buffers::new(self.memory.clone()),
        };
        let mut chain = empty();
        let gathered = descriptors.try_for_each(|descriptor| {
            let side =
                if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            side.push(descriptor.addr(), descriptor.len() as usize)
        });
        Some(if gathered.is_some() { chain } else { empty() })
    }

    /// Completes a request that was taken long ago, with `reply` in as much of `ranges` as is RAM.
    pub(super) fn complete_at(&mut self, head: u16, ranges: &[(u64, usize)], reply: &[u8]) {
        let mut buffers = Buffers::new(self.memory.clone());
        let _ = ranges.iter().try_for_each(|(at, length)| buffers.push(GuestAddress(*at), *length));
        self.complete(head, buffers.write_at(0, reply));
    }

    pub(super) fn size(&self) -> usize {
        self.ring.size().into()
    }

    /// Unlike `pop`, this does not ask the driver for a notification.
    pub(super) fn is_empty(&self) -> bool {
        let available = self.ring.avail_idx(&*self.memory, Ordering::Acquire);
        !(self.ring.ready() && available.is_ok_and(|index| index.0 != self.ring.next_avail()))
    }

    /// Takes the requests that are there now, but no more than one ring's worth: a driver that
    /// refills the queue as fast as it empties must not keep the device from its other work.
    pub(super) fn drain(&mut self, mut serve: impl FnMut(&Chain) -> usize) {
        for _ in 0..self.ring.size() {
            let Some(chain) = self.pop() else { return };
            let written = serve(&chain);
            self.complete(chain.head, written);
        }
        self.ring_again();
    }

    /// Schedules another call of the device, after its other work.
    pub(super) fn ring_again(&self) {
        let _ = self.doorbell.write(1);
    }

    /// Gives back the last `count` chains, unused.
    pub(super) fn unpop(&mut self, count: usize) {
        (0..count).for_each(|_| self.ring.go_to_previous_position());
    }

    pub(super) fn complete(&mut self, head: u16, written: usize) {
        let is_added = self.ring.add_used(&*self.memory, head, written as u32).is_ok();
        self.news = self.news.saturating_add(is_added.into());
    }

    /// Completes several chains atomically. virtio-queue would publish each one as it is added.
    pub(super) fn complete_together(&mut self, chains: &[(u16, usize)]) {
        let Some((last, others)) = chains.split_last() else { return };
        for (head, written) in others {
            let index = self.ring.next_used();
            let place = self.ring.used_ring() + 4 + 8 * u64::from(index % self.ring.size());
            let element = [u32::from(*head), *written as u32].map(u32::to_le_bytes);
            let _ = self.memory.write_slice(element.as_flattened(), GuestAddress(place));
            self.ring.set_next_used(index.wrapping_add(1));
            self.news = self.news.saturating_add(1);
        }
        self.complete(last.0, last.1);
    }

    /// Whether the driver's `used_event` is among the last `count` entries. virtio-queue counts
    /// only the entries that it added itself.
    fn is_awaited(&self, count: u16) -> bool {
        fence(Ordering::SeqCst);
        let place = GuestAddress(self.ring.avail_ring().saturating_add(4 + 2 * self.size() as u64));
        let is_among = |event: u16| {
            self.ring.next_used().wrapping_sub(u16::from_le(event)).wrapping_sub(1) < count
        };
        !self.ring.event_idx_enabled()
            || self.memory.load(place, Ordering::Relaxed).map_or(true, is_among)
    }

    /// Interrupts the driver if requests have completed and it has asked to hear of them.
    pub(super) fn announce(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.news)
            && self.is_awaited(count)
            && let Some(interrupt) = &self.interrupt
        {
            interrupt.raise();
        }
    }
}

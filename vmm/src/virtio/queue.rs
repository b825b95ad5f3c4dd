use std::sync::Arc;
use std::sync::atomic::Ordering;

use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::GuestAddress;
use vmm_sys_util::eventfd::EventFd;

use super::buffers::Buffers;
use crate::Memory;

/// Tells the driver that a queue has used buffers.
pub trait Interrupt: Send + Sync {
    fn raise(&self);
}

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
    has_news: bool,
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
        Self { ring, doorbell, memory, interrupt, has_news: false }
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

    /// Asks the driver for nothing.
    pub(super) fn is_empty(&self) -> bool {
        let available = self.ring.avail_idx(&*self.memory, Ordering::Acquire);
        !available.is_ok_and(|index| index.0 != self.ring.next_avail())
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

    /// Has the device called again after its other work.
    pub(super) fn ring_again(&self) {
        let _ = self.doorbell.write(1);
    }

    /// Gives back the last `count` chains, unused.
    pub(super) fn unpop(&mut self, count: usize) {
        (0..count).for_each(|_| self.ring.go_to_previous_position());
    }

    pub(super) fn complete(&mut self, head: u16, written: usize) {
        self.has_news |= self.ring.add_used(&*self.memory, head, written as u32).is_ok();
    }

    /// Interrupts the driver if requests have completed and it has asked to hear of them.
    pub(super) fn announce(&mut self) {
        if std::mem::take(&mut self.has_news)
            && self.ring.needs_notification(&*self.memory).unwrap_or(true)
            && let Some(interrupt) = &self.interrupt
        {
            interrupt.raise();
        }
    }
}

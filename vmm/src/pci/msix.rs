//! MSI-X vectors. Masking is kept here, since unhooking an irqfd from KVM takes milliseconds.

use std::io;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{Message, Wiring};
use crate::interrupt::Interrupt;
use crate::lock;

/// Address (two words), data, and control.
type Entry = [u32; 4];
const ENTRY_BYTES: usize = 16;
const MASKED: u32 = 1;

#[derive(Default)]
struct Gate {
    open: bool,
    pending: bool,
}

pub struct Vector {
    event: EventFd,
    line: u32,
    gate: Mutex<Gate>,
}

impl Interrupt for Vector {
    fn raise(&self) {
        let mut gate = lock(&self.gate);
        gate.pending = !gate.open;
        if gate.open {
            // Fails only when the counter is full, and then the interrupt is on its way.
            let _ = self.event.write(1);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MsixState {
    entries: Vec<Entry>,
    pending: u64,
}

pub struct MsixTable {
    wiring: Arc<dyn Wiring>,
    vectors: Vec<Arc<Vector>>,
    entries: Vec<Entry>,
    routed: Vec<Option<Message>>,
    /// MSI-X is enabled, and the function is not masked.
    live: bool,
}

impl MsixTable {
    pub fn new(count: usize, wiring: Arc<dyn Wiring>) -> io::Result<Self> {
        let vector = |_| {
            let event = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
            Ok(Arc::new(Vector {
                line: wiring.add_interrupt(&event)?,
                event,
                gate: Mutex::default(),
            }))
        };
        let vectors = (0..count).map(vector).collect::<io::Result<_>>()?;
        Ok(Self {
            wiring,
            vectors,
            entries: vec![[0, 0, 0, MASKED]; count],
            routed: vec![None; count],
            live: false,
        })
    }

    pub fn vector(&self, index: u16) -> Option<&Arc<Vector>> {
        self.vectors.get(usize::from(index))
    }

    pub fn set_live(&mut self, live: bool) {
        self.live = live;
        (0..self.vectors.len()).for_each(|index| self.refresh(index));
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        let bytes: Vec<u8> =
            self.entries.iter().flatten().flat_map(|word| word.to_le_bytes()).collect();
        super::read_registers(&bytes, offset, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for (at, word) in (offset..).step_by(4).zip(data.as_chunks().0) {
            if let Some(entry) = self.entries.get_mut(at / ENTRY_BYTES) {
                entry[at % ENTRY_BYTES / 4] = u32::from_le_bytes(*word);
                self.refresh(at / ENTRY_BYTES);
            }
        }
    }

    pub fn pending_bits(&self) -> u64 {
        (0..)
            .zip(&self.vectors)
            .map(|(bit, vector)| u64::from(lock(&vector.gate).pending) << bit)
            .sum()
    }

    fn refresh(&mut self, index: usize) {
        let [low, high, data, control] = self.entries[index];
        let vector = &self.vectors[index];
        let message = Message { address: u64::from(high) << 32 | u64::from(low), data };
        let mut open = self.live && control & MASKED == 0;
        if open && self.routed[index] != Some(message) {
            // A message that the hypervisor refuses leaves the vector masked.
            open = self.wiring.route_interrupt(vector.line, message).is_ok();
            self.routed[index] = open.then_some(message);
        }
        let mut gate = lock(&vector.gate);
        gate.open = open;
        if open && std::mem::take(&mut gate.pending) {
            let _ = vector.event.write(1);
        }
    }

    pub fn save(&self) -> MsixState {
        MsixState { entries: self.entries.clone(), pending: self.pending_bits() }
    }

    /// Takes effect with the next [`MsixTable::set_live`].
    pub fn restore(&mut self, state: &MsixState) {
        for (index, (entry, saved)) in self.entries.iter_mut().zip(&state.entries).enumerate() {
            *entry = *saved;
            lock(&self.vectors[index].gate).pending = state.pending >> index & 1 != 0;
        }
    }
}

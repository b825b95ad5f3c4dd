//! `struct virtio_pci_common_cfg`: how a driver chooses features and sets up queues.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1};
use virtio_queue::QueueState;

use crate::virtio::{Description, has_feature};

pub const STATUS: usize = 0x14;
const NO_VECTOR: u16 = 0xffff;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueRegisters {
    size: u16,
    pub vector: u16,
    enabled: bool,
    /// The addresses of the descriptor table, the available ring and the used ring.
    addresses: [u64; 3],
    pub next_available: u16,
    pub next_used: u16,
}

impl QueueRegisters {
    pub fn ring(
        &self,
        event_idx_enabled: bool,
    ) -> Result<virtio_queue::Queue, virtio_queue::Error> {
        let [desc_table, avail_ring, used_ring] = self.addresses;
        virtio_queue::Queue::try_from(QueueState {
            max_size: self.size,
            size: self.size,
            ready: self.enabled,
            next_avail: self.next_available,
            next_used: self.next_used,
            event_idx_enabled,
            desc_table,
            avail_ring,
            used_ring,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommonConfig {
    device_feature_word: u32,
    driver_feature_word: u32,
    pub driver_features: u64,
    config_vector: u16,
    pub status: u8,
    selected_queue: u16,
    pub queues: Vec<QueueRegisters>,
}

fn word_of(value: u64, word: u32) -> u32 {
    if word < 2 { (value >> (32 * word)) as u32 } else { 0 }
}

fn set_word(target: &mut u64, word: u32, value: u32) {
    if word < 2 {
        *target = *target & !(0xffff_ffff << (32 * word)) | u64::from(value) << (32 * word);
    }
}

impl CommonConfig {
    pub fn new(device: &Description) -> Self {
        let queue =
            |&size: &u16| QueueRegisters { size, vector: NO_VECTOR, ..QueueRegisters::default() };
        Self {
            config_vector: NO_VECTOR,
            queues: device.queue_sizes.iter().map(queue).collect(),
            ..Self::default()
        }
    }

    /// The structure as the driver reads it.
    pub fn registers(&self, device: &Description) -> Vec<u8> {
        let queue = self.queues.get(usize::from(self.selected_queue)).cloned().unwrap_or_default();
        let features = [
            self.device_feature_word,
            word_of(device.offered_features(), self.device_feature_word),
            self.driver_feature_word,
            word_of(self.driver_features, self.driver_feature_word),
        ];
        let halves = [
            self.config_vector,
            self.queues.len() as u16,
            // The upper byte counts configuration changes, of which there are none.
            self.status.into(),
            self.selected_queue,
            queue.size,
            queue.vector,
            queue.enabled.into(),
            // The number of the queue's doorbell.
            self.selected_queue,
        ];
        let bytes = features
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .chain(halves.into_iter().flat_map(u16::to_le_bytes));
        bytes.chain(queue.addresses.into_iter().flat_map(u64::to_le_bytes)).collect()
    }

    pub fn write(&mut self, device: &Description, offset: usize, data: &[u8]) {
        let mut bytes = [0; 4];
        crate::pci::read_registers(data, 0, &mut bytes);
        let value = u32::from_le_bytes(bytes);
        let vector = if value as usize <= self.queues.len() { value as u16 } else { NO_VECTOR };
        let selected = usize::from(self.selected_queue);
        match (offset, self.queues.get_mut(selected).filter(|queue| !queue.enabled)) {
            (0x00, _) => self.device_feature_word = value,
            (0x08, _) => self.driver_feature_word = value,
            (0x0c, _) if self.status & FEATURES_OK == 0 => {
                set_word(&mut self.driver_features, self.driver_feature_word, value)
            }
            (0x10, _) => self.config_vector = vector,
            (STATUS, _) => {
                let acceptable = self.driver_features & !device.offered_features() == 0
                    && has_feature(self.driver_features, VIRTIO_F_VERSION_1);
                self.status = if acceptable { bytes[0] } else { bytes[0] & !FEATURES_OK };
            }
            (0x16, _) => self.selected_queue = value as u16,
            (0x18, Some(queue))
                if value.is_power_of_two() && value <= device.queue_sizes[selected].into() =>
            {
                queue.size = value as u16;
            }
            (0x1a, Some(queue)) => queue.vector = vector,
            (0x1c, Some(queue)) => queue.enabled = value == 1,
            (0x20..0x38, Some(queue)) => {
                set_word(&mut queue.addresses[(offset - 0x20) / 8], offset as u32 / 4 % 2, value)
            }
            _ => {}
        }
    }
}

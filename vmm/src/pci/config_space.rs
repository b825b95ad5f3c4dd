use serde::{Deserialize, Serialize};

const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const BAR: usize = 0x10;
const FIRST_CAPABILITY: usize = 0x34;
const MEMORY_ENABLED: u8 = 1 << 1;
const HAS_CAPABILITIES: u8 = 1 << 4;

pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    /// Class and subclass.
    pub class: u16,
}

/// A function's 256 bytes of configuration, and which of their bits the guest may change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfigSpace {
    bytes: Vec<u8>,
    writable: Vec<u8>,
    /// Where the pointer to the next capability goes, and where that capability does.
    capability_link: usize,
    capability_end: usize,
}

impl ConfigSpace {
    pub fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: vec![0; 256],
            writable: vec![0; 256],
            capability_link: FIRST_CAPABILITY,
            capability_end: 0x40,
        };
        // The device's and the subsystem's identity.
        for at in [0x00, 0x2c] {
            space.set(at, &identity.vendor.to_le_bytes());
            space.set(at + 2, &identity.device.to_le_bytes());
        }
        // Revision 1, which is what marks a virtio device as modern.
        space.set(0x08, &[1, 0]);
        space.set(0x0a, &identity.class.to_le_bytes());
        // Memory decoding, bus mastering, and "no INTx".
        space.allow(COMMAND, &[0x06, 0x04]);
        space
    }

    fn set(&mut self, at: usize, bytes: &[u8]) {
        self.bytes[at..at + bytes.len()].copy_from_slice(bytes);
    }

    pub fn allow(&mut self, at: usize, mask: &[u8]) {
        self.writable[at..at + mask.len()].copy_from_slice(mask);
    }

    /// Gives the function its one 32-bit memory BAR, placed and enabled as firmware would leave it.
    pub fn add_bar(&mut self, address: u32, size: u32) {
        self.set(BAR, &address.to_le_bytes());
        self.allow(BAR, &(!(size - 1)).to_le_bytes());
        self.bytes[COMMAND] |= MEMORY_ENABLED;
    }

    /// The BAR's address, unless the guest has turned it off.
    pub fn bar(&self) -> Option<u64> {
        let mut address = [0; 4];
        let mut command = [0];
        self.read(BAR, &mut address);
        self.read(COMMAND, &mut command);
        (command[0] & MEMORY_ENABLED != 0).then_some(u32::from_le_bytes(address).into())
    }

    /// Returns the capability's offset. `body` starts at its third byte.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let at = self.capability_end;
        self.bytes[STATUS] |= HAS_CAPABILITIES;
        self.bytes[self.capability_link] = at as u8;
        self.set(at, &[&[id, 0], body].concat());
        (self.capability_link, self.capability_end) =
            (at + 1, (at + 2 + body.len()).next_multiple_of(4));
        at
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        super::read_registers(&self.bytes, offset, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(&self.writable).skip(offset).zip(data)
        {
            *byte = *byte & !mask | new & mask;
        }
    }
}

//! `struct virtio_vsock_hdr`.

pub const HEADER_BYTES: usize = 44;
pub const GUEST_CID: u64 = 3;
const HOST_CID: u64 = 2;
const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown: what its sender will no longer do.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub host_port: u32,
    pub guest_port: u32,
    pub length: u32,
    pub operation: u16,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub buffer_bytes: u32,
    /// How many bytes the sender has taken out of that buffer, ever.
    pub forwarded: u32,
}

impl Header {
    pub fn reset(host_port: u32, guest_port: u32) -> Self {
        Self { host_port, guest_port, operation: RESET, ..Self::default() }
    }

    /// Reads a header from the guest, if it is of a stream to the host.
    pub fn from_guest(bytes: [u8; HEADER_BYTES]) -> Option<Self> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let is_for_us = (word(2), word(3), word(7) as u16) == (HOST_CID as u32, 0, STREAM);
        is_for_us.then(|| Self {
            guest_port: word(4),
            host_port: word(5),
            length: word(6),
            operation: (word(7) >> 16) as u16,
            flags: word(8),
            buffer_bytes: word(9),
            forwarded: word(10),
        })
    }

    pub fn to_guest(self) -> [u8; HEADER_BYTES] {
        let kind = u32::from(STREAM) | u32::from(self.operation) << 16;
        let Self { host_port, guest_port, length, flags, buffer_bytes, forwarded, .. } = self;
        let words = [
            HOST_CID as u32,
            0,
            GUEST_CID as u32,
            0,
            host_port,
            guest_port,
            length,
            kind,
            flags,
            buffer_bytes,
            forwarded,
        ];
        let mut bytes = [0; HEADER_BYTES];
        bytes.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        bytes
    }
}

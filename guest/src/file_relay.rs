//! Carries a share's FUSE messages over vsock, for a backend that has no virtio-fs device of ours.
//!
//! The host opens one stream for each share, and sends the share's tag as a
//! [protocol](crate::protocol) message. After that, the stream carries FUSE messages unchanged.
//!
//! A stream breaks when the machine is restored. On the next one, the guest repeats each request
//! that has no reply yet. The host keeps each reply until the guest has acknowledged it, so that no
//! request is carried out twice.

use std::io::{self, ErrorKind, Read};

pub const VSOCK_PORT: u32 = 1025;
/// The limit for the data of one read or write, and for a whole message.
pub const MAX_DATA_BYTES: usize = 1 << 20;
pub const MAX_MESSAGE_BYTES: usize = MAX_DATA_BYTES + 4096;
/// The opcode of a message that acknowledges the reply with its ID. FUSE does not use it.
pub const ACKNOWLEDGEMENT: u32 = u32::MAX;
/// The agent's message when the host does not connect.
pub const NO_HOST: &str = "the host has not connected to the relay of the shared files";

/// Every FUSE message starts with its length, an opcode or error, and an ID.
const HEAD_BYTES: usize = 16;

pub fn opcode(message: &[u8]) -> u32 {
    message.get(4..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_le_bytes(*bytes))
}

pub fn id(message: &[u8]) -> u64 {
    message.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

pub fn acknowledge(id: u64, stream: &mut Vec<u8>) {
    stream.extend((HEAD_BYTES as u32).to_le_bytes());
    stream.extend(ACKNOWLEDGEMENT.to_le_bytes());
    stream.extend(id.to_le_bytes());
}

/// Replaces the contents of `message` with the next one.
pub fn read(stream: &mut impl Read, message: &mut Vec<u8>) -> io::Result<()> {
    let mut length_bytes = [0; 4];
    stream.read_exact(&mut length_bytes)?;
    let length = u32::from_le_bytes(length_bytes) as usize;
    if !(HEAD_BYTES..=MAX_MESSAGE_BYTES).contains(&length) {
        return Err(ErrorKind::InvalidData.into());
    }
    message.resize(length, 0);
    message[..4].copy_from_slice(&length_bytes);
    stream.read_exact(&mut message[4..])
}

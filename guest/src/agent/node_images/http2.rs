//! The frames of HTTP/2 (RFC 9113), as far as gRPC's calls must be relayed, made and refused.

use std::io::{self, Read, Write};

pub const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;

pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

/// Seven bits in each byte, the lowest first, as both HPACK and Protocol Buffers have it.
pub fn push_varint(bytes: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn push_string(block: &mut Vec<u8>, text: &str) {
    block.push(text.len().min(0x7f) as u8);
    if let Some(rest) = text.len().checked_sub(0x7f) {
        push_varint(block, rest);
    }
    block.extend(text.as_bytes());
}

impl Frame {
    /// The fields are literals without indexing, so they leave the peers' HPACK tables unchanged.
    pub fn headers(stream: u32, flags: u8, fields: &[(&str, &str)]) -> Self {
        let mut payload = Vec::new();
        for (name, value) in fields {
            payload.push(0);
            push_string(&mut payload, name);
            push_string(&mut payload, value);
        }
        Self { kind: HEADERS, flags: flags | END_HEADERS, stream, payload }
    }

    pub fn cancel(stream: u32) -> Self {
        Self { kind: RST_STREAM, flags: 0, stream, payload: CANCEL.to_be_bytes().into() }
    }

    pub fn ends_stream(&self) -> bool {
        matches!(self.kind, DATA | HEADERS) && self.flags & END_STREAM != 0
    }

    pub fn read(mut peer: impl Read) -> io::Result<Self> {
        let mut head = [0; 9];
        peer.read_exact(&mut head)?;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        let stream = u32::from_be_bytes([head[5], head[6], head[7], head[8]]);
        let mut payload = vec![0; length as usize];
        peer.read_exact(&mut payload)?;
        Ok(Self { kind: head[3], flags: head[4], stream, payload })
    }

    pub fn write(&self, mut peer: impl Write) -> io::Result<()> {
        let length = (self.payload.len() as u32).to_be_bytes();
        let mut bytes = length[1..].to_vec();
        bytes.extend([self.kind, self.flags]);
        bytes.extend(self.stream.to_be_bytes());
        bytes.extend(&self.payload);
        peer.write_all(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_written_as_plain_literals() {
        let mut bytes = Vec::new();
        Frame::headers(3, END_STREAM, &[("te", "x")]).write(&mut bytes).unwrap();
        assert_eq!(bytes, b"\0\0\x06\x01\x05\0\0\0\x03\0\x02te\x01x");
        let long = Frame::headers(1, 0, &[("a", &"x".repeat(300))]);
        assert_eq!(long.payload[..7], [0, 1, b'a', 0x7f, 0xad, 1, b'x']);
    }
}

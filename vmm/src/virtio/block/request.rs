//! Checks what the driver asks of the disk.

use std::mem::offset_of;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
    VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP, virtio_blk_discard_write_zeroes as Range,
    virtio_blk_outhdr,
};

use crate::virtio::Queue;
use crate::virtio::buffers::Buffers;
use crate::virtio::queue::Chain;

pub const SECTOR: u64 = 512;
const HEADER_BYTES: usize = size_of::<virtio_blk_outhdr>();

#[derive(Clone, Copy)]
pub struct Geometry {
    pub bytes: u64,
    pub read_only: bool,
}

impl Geometry {
    /// The byte offset of `sector`, if `length` bytes from there are whole sectors of the disk.
    fn locate(self, sector: u64, length: u64) -> Option<u64> {
        let offset = sector.checked_mul(SECTOR)?;
        (length.is_multiple_of(SECTOR) && offset.checked_add(length)? <= self.bytes)
            .then_some(offset)
    }
}

pub struct Transfer {
    pub offset: u64,
    /// What is still to be done.
    pub buffers: Buffers,
    /// The first part of `buffers`, if the rest of a read lies in another layer.
    step: Option<Buffers>,
}

impl Transfer {
    pub fn advance(&mut self, done: usize) {
        self.offset += done as u64;
        self.buffers = self.buffers.part(done, usize::MAX);
    }

    pub fn shorten_step(&mut self, length: usize) {
        self.step = (length < self.buffers.len()).then(|| self.buffers.part(0, length));
    }

    pub fn next_step(&self) -> &Buffers {
        self.step.as_ref().unwrap_or(&self.buffers)
    }
}

pub enum Operation {
    Read(Transfer),
    Write(Transfer),
    Flush,
    /// Makes a hole. A discard is a hint, and a write of zeros is not.
    Punch {
        bytes: std::ops::Range<u64>,
        is_hint: bool,
    },
}

/// Where a request's outcome goes.
pub struct Reply {
    head: u16,
    /// Ends with the status byte.
    writable: Buffers,
}

impl Reply {
    pub fn send(self, status: u32, queue: &mut Queue) {
        let length = self.writable.len();
        let status_length = self.writable.write_at(length.saturating_sub(1), &[status as u8]);
        queue.complete(self.head, if status == VIRTIO_BLK_S_OK { length } else { status_length });
    }
}

pub struct Request {
    pub operation: Operation,
    pub reply: Reply,
}

impl Request {
    /// A request that cannot be carried out comes back with its status.
    pub fn parse(chain: &Chain, geometry: Geometry) -> Result<Self, (Reply, u32)> {
        let reply = Reply { head: chain.head, writable: chain.writable.clone() };
        match operation(chain, geometry) {
            Some(Ok(operation)) => Ok(Self { operation, reply }),
            Some(Err(status)) => Err((reply, status)),
            None => Err((reply, VIRTIO_BLK_S_IOERR)),
        }
    }
}

/// `None` for a malformed request, or one past the disk's end.
fn operation(chain: &Chain, geometry: Geometry) -> Option<Result<Operation, u32>> {
    let word = |at: usize| chain.readable.read_array(at).map(u32::from_le_bytes);
    let sector = |at: usize| chain.readable.read_array(at).map(u64::from_le_bytes);
    let transfer = |buffers: Buffers| {
        Some(Transfer {
            offset: geometry
                .locate(sector(offset_of!(virtio_blk_outhdr, sector))?, buffers.len() as u64)?,
            buffers,
            step: None,
        })
    };
    let room = chain.writable.len().checked_sub(1)?;
    let kind = word(offset_of!(virtio_blk_outhdr, type_))?;
    let is_hint = kind == VIRTIO_BLK_T_DISCARD;
    let known_flags = if is_hint { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
    Some(Ok(match kind {
        VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
            if geometry.read_only =>
        {
            return None;
        }
        VIRTIO_BLK_T_IN => Operation::Read(transfer(chain.writable.part(0, room))?),
        VIRTIO_BLK_T_OUT => {
            Operation::Write(transfer(chain.readable.part(HEADER_BYTES, usize::MAX))?)
        }
        VIRTIO_BLK_T_FLUSH => Operation::Flush,
        // A request may hold only one range.
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
            if chain.readable.len() == HEADER_BYTES + size_of::<Range>()
                && word(HEADER_BYTES + offset_of!(Range, flags))? & !known_flags == 0 =>
        {
            let length = u64::from(word(HEADER_BYTES + offset_of!(Range, num_sectors))?) * SECTOR;
            let first = sector(HEADER_BYTES + offset_of!(Range, sector))?;
            let offset = geometry.locate(first, length)?;
            Operation::Punch { bytes: offset..offset + length, is_hint }
        }
        _ => return Some(Err(VIRTIO_BLK_S_UNSUPP)),
    }))
}

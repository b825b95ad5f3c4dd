//! The requests that move a file's data. The owner can make their system calls itself: straight on
//! the guest's buffers, and on another thread if they would block.

use std::fs::File;
use std::io;
use std::mem::offset_of;

use fuse_backend_rs::abi::fuse_abi::{
    FSYNC_FDATASYNC, FsyncIn, InHeader, Opcode, OutHeader, ReadIn, WRITE_CACHE, WRITE_KILL_PRIV,
    WriteIn, WriteOut,
};
use fuse_backend_rs::api::server::MAX_BUFFER_SIZE;
use rustix::fs::OFlags;

use crate::tree::Tree;

/// No request or reply is longer.
pub const MAX_MESSAGE_BYTES: usize = MAX_BUFFER_SIZE as usize + 4096;
const BODY: usize = size_of::<InHeader>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// The data goes to [`Transfer::REPLY_DATA`] of the reply. A short read tells of the file's
    /// end.
    Read {
        offset: u64,
        length: usize,
    },
    /// The data is at [`Transfer::REQUEST_DATA`] of the request.
    Write {
        offset: u64,
        length: usize,
    },
    Sync {
        only_data: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub operation: Operation,
    unique: u64,
    node: u64,
    handle: u64,
    caller: (u32, u32),
    drops_privileges: bool,
}

impl Transfer {
    /// The offset of a write's data, which is also the most that [`Transfer::parse`] reads.
    pub const REQUEST_DATA: usize = BODY + size_of::<WriteIn>();
    pub const REPLY_DATA: usize = size_of::<OutHeader>();

    /// Parses a read, write or sync. Returns `None` for any other request, and for an append, which
    /// must not be split.
    pub fn parse(head: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*head.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_le_bytes(*head.get(at..)?.first_chunk()?));
        // `WriteIn` has these fields at the same offsets as `ReadIn`.
        let extent = || {
            let length = word(BODY + offset_of!(ReadIn, size))? as usize;
            let offset = long(BODY + offset_of!(ReadIn, offset))?;
            (length <= MAX_MESSAGE_BYTES && i64::try_from(offset).is_ok())
                .then_some((offset, length))
        };
        let opcode = word(offset_of!(InHeader, opcode))?;
        let mut drops_privileges = false;
        let operation = if opcode == Opcode::Read as u32 {
            extent().map(|(offset, length)| Operation::Read { offset, length })?
        } else if opcode == Opcode::Write as u32 {
            let of_fuse = word(BODY + offset_of!(WriteIn, fuse_flags))?;
            let is_append = word(BODY + offset_of!(WriteIn, flags))? & OFlags::APPEND.bits() != 0;
            drops_privileges = of_fuse & WRITE_KILL_PRIV != 0;
            let (offset, length) = extent().filter(|_| !is_append || of_fuse & WRITE_CACHE != 0)?;
            Operation::Write { offset, length }
        } else if opcode == Opcode::Fsync as u32 || opcode == Opcode::Fsyncdir as u32 {
            let flags = word(BODY + offset_of!(FsyncIn, fsync_flags))?;
            Operation::Sync { only_data: flags & FSYNC_FDATASYNC != 0 }
        } else {
            return None;
        };
        Some(Self {
            operation,
            unique: long(offset_of!(InHeader, unique))?,
            node: long(offset_of!(InHeader, nodeid))?,
            handle: long(BODY)?,
            caller: (word(offset_of!(InHeader, uid))?, word(offset_of!(InHeader, gid))?),
            drops_privileges,
        })
    }

    /// Returns the reply's header and its total length. `outcome` is the number of bytes
    /// transferred.
    pub fn reply(&self, outcome: io::Result<usize>) -> (Vec<u8>, usize) {
        let (error, body, data) = match (outcome, self.operation) {
            (Err(cause), _) => (-cause.raw_os_error().unwrap_or(libc::EIO), Vec::new(), 0),
            (Ok(count), Operation::Read { .. }) => (0, Vec::new(), count),
            (Ok(count), Operation::Write { .. }) => {
                let mut body = (count as u32).to_le_bytes().to_vec();
                body.resize(size_of::<WriteOut>(), 0);
                (0, body, 0)
            }
            (Ok(_), Operation::Sync { .. }) => (0, Vec::new(), 0),
        };
        let length = Self::REPLY_DATA + body.len() + data;
        let header = [(length as u32).to_le_bytes(), error.to_le_bytes()];
        ([header.as_flattened(), &self.unique.to_le_bytes(), &body].concat(), length)
    }
}

impl Tree {
    pub fn with_file_of<T>(
        &mut self,
        transfer: &Transfer,
        work: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        self.owners.caller = transfer.caller;
        let Operation::Write { .. } = transfer.operation else {
            return work(self.handle(transfer.handle)?);
        };
        self.for_the_guest(|tree| {
            if transfer.drops_privileges {
                let _ = tree.drop_privileges(transfer.node);
            }
            work(tree.writable_handle(transfer.handle)?)
        })
    }
}

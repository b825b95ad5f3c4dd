//! The requests that move a file's data. The transport makes their system calls, straight on its
//! own buffers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use fuse_abi::linux::{fuse_in_header, fuse_opcode, fuse_write_in, fuse_write_out};
use rustix::io::Result;

use crate::Share;
use crate::host::{self, Held, errno_of};
use crate::protocol::numbers::OpenFlags;
use crate::protocol::{self, Body, REPLY_HEADER_BYTES, bytes_of};
use crate::tree::Caller;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// The data goes to [`Transfer::REPLY_DATA`] of the reply.
    Read {
        offset: u64,
        length: usize,
    },
    /// The data is at [`Transfer::REQUEST_DATA`] of the request. An append has no offset, and must
    /// be made in one call.
    Write {
        offset: Option<u64>,
        length: usize,
    },
    Sync,
}

/// Which of a file's changes a request makes durable.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    None,
    Data,
    All,
}

impl Durability {
    pub fn of_write(flags: OpenFlags) -> Self {
        match (flags.syncs_data(), flags.syncs_metadata()) {
            (false, _) => Self::None,
            (true, false) => Self::Data,
            (true, true) => Self::All,
        }
    }
}

pub struct Transfer<'a> {
    pub operation: Operation,
    pub(crate) share: &'a Share,
    pub(crate) header: fuse_in_header,
    pub(crate) handle: u64,
    pub(crate) drops_privileges: bool,
    pub(crate) durability: Durability,
}

impl Transfer<'_> {
    pub const REQUEST_DATA: usize = size_of::<fuse_in_header>() + size_of::<fuse_write_in>();
    pub const REPLY_DATA: usize = REPLY_HEADER_BYTES;

    /// Whether the request that starts with `head` is a write. [`Share::dispatch`] then needs only
    /// its first [`Transfer::REQUEST_DATA`] bytes.
    pub fn is_write(head: &[u8]) -> bool {
        let header: Result<fuse_in_header> = Body(head).take();
        header.is_ok_and(|header| header.opcode == u32::from(fuse_opcode::FUSE_WRITE))
    }

    /// Whether this waits for the host's disk.
    pub fn syncs(&self) -> bool {
        self.durability != Durability::None
    }

    /// The ID by which the guest knows the file.
    pub fn node(&self) -> u64 {
        self.header.nodeid
    }

    /// Has `move_data` read or write the file once, and return the number of bytes. It is given
    /// the number of bytes that earlier calls have read. Returns the reply without a read's data,
    /// and the length of that data.
    pub fn run(
        self,
        move_data: impl FnMut(BorrowedFd, usize) -> io::Result<usize>,
    ) -> (Vec<u8>, usize) {
        let count = self.transfer(move_data);
        self.share.note_request();
        let (body, data_bytes) = match (count, self.operation) {
            (Ok(count), Operation::Read { .. }) => (Ok(Vec::new()), count),
            (Ok(count), Operation::Write { .. }) => {
                (Ok(bytes_of(&fuse_write_out { size: count as u32, padding: 0 })), 0)
            }
            (outcome, _) => (outcome.map(|_| Vec::new()), 0),
        };
        (protocol::reply(self.header.unique, body, data_bytes), data_bytes)
    }

    fn transfer(
        &self,
        mut move_data: impl FnMut(BorrowedFd, usize) -> io::Result<usize>,
    ) -> Result<usize> {
        let mut tree = self.share.tree(Caller::of(&self.header));
        let (file, count): (Held, usize) = match self.operation {
            Operation::Write { offset, .. } => tree.for_the_guest(|tree| {
                let file = tree.writable_handle(self.handle, self.drops_privileges)?;
                let write_all = |file: BorrowedFd| move_data(file, 0);
                let write =
                    || file.descriptor()?.write_with(offset.is_none(), write_all).map_err(errno_of);
                tree.on_host(write).map(|count| (file, count))
            })?,
            Operation::Read { length, .. } => {
                let file = tree.readable_handle(self.handle)?;
                drop(tree);
                // The guest takes a short read for the end of the file.
                let mut done = 0;
                while done < length {
                    match move_data(file.descriptor()?.as_fd(), done).map_err(errno_of)? {
                        0 => break,
                        count => done += count,
                    }
                }
                return Ok(done);
            }
            Operation::Sync => (tree.handle(self.handle)?, 0),
        };
        drop(tree);
        if self.syncs() {
            let only_data = self.durability == Durability::Data;
            host::sync(file.descriptor()?, only_data, self.share.common.config.full_sync)?;
        }
        Ok(count)
    }
}

//! Reads and writes a share's files straight on the guest's buffers. A sync, a read that must wait
//! for the host's disk, and a large one among others go to other threads, so that they hold up no
//! other request.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use slipway_share::{Operation, Share, Transfer};

use crate::virtio::Queue;
use crate::virtio::buffers::Buffers;
use crate::virtio::pool::Pool;
use crate::virtio::queue::Chain;

const THREADS: usize = 8;
/// Each job holds a descriptor. Requests beyond this limit run on the device's thread.
const MAX_JOBS: usize = 32;
/// Copying this many bytes takes longer than handing the request to another thread.
const LARGE_BYTES: usize = 256 << 10;

/// Where a request's outcome goes.
struct Reply {
    transfer: Transfer,
    head: u16,
    writable: Buffers,
}

impl Reply {
    fn send(self, outcome: io::Result<usize>, queue: &mut Queue) {
        let (start, length) = self.transfer.reply(outcome);
        self.writable.write_at(0, &start);
        queue.complete(self.head, length.min(self.writable.len()));
    }
}

/// Reads until `buffers` are full or the file has ended, because the guest treats a short read as
/// end of file.
fn fill(
    buffers: &Buffers,
    offset: u64,
    read: impl Fn(&Buffers, u64) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut done = 0;
    while done < buffers.len() {
        match read(&buffers.part(done, usize::MAX), offset + done as u64)? {
            0 => break,
            count => done += count,
        }
    }
    Ok(done)
}

/// The pool lasts until the next pause.
#[derive(Default)]
pub struct Transfers(Option<Pool<(Reply, io::Result<usize>)>>);

impl Transfers {
    /// Returns whether it has taken the request.
    pub fn take(&mut self, chain: &Chain, share: &mut Share, queue: &mut Queue) -> bool {
        let mut head = [0; Transfer::REQUEST_DATA];
        let length = chain.readable.read_at(0, &mut head);
        let Some(transfer) = Transfer::parse(&head[..length]) else { return false };
        let reply = Reply { transfer, head: chain.head, writable: chain.writable.clone() };
        let mut target = chain.writable.part(0, 0);
        let outcome =
            match transfer.operation {
                Operation::Write { offset, length } => {
                    let data = chain.readable.part(Transfer::REQUEST_DATA, length);
                    Some(share.with_file_of(&transfer, |file| {
                        data.write_to_file(file.as_raw_fd(), offset)
                    }))
                }
                Operation::Read { offset, length } => {
                    target = chain.writable.part(Transfer::REPLY_DATA, length);
                    let is_busy = !queue.is_empty()
                        || self.0.as_ref().is_some_and(|pool| pool.unfinished() > 0);
                    let from_cache = |file: &File| {
                        fill(&target, offset, |part, at| part.fill_from_cache(file.as_raw_fd(), at))
                    };
                    match length >= LARGE_BYTES && is_busy {
                        true => None,
                        false => share.with_file_of(&transfer, from_cache).ok().map(Ok),
                    }
                }
                Operation::Sync { .. } => None,
            };
        if let Some(outcome) = outcome {
            reply.send(outcome, queue);
            return true;
        }

        let doorbell = &queue.doorbell;
        let pool = self.0.get_or_insert_with(|| Pool::new("fs-io", THREADS, Arc::clone(doorbell)));
        if pool.unfinished() >= MAX_JOBS {
            return false;
        }
        let Ok(file) = share.with_file_of(&transfer, |file| file.try_clone()) else { return false };
        pool.push(move || {
            let outcome = match transfer.operation {
                Operation::Read { offset, .. } => {
                    fill(&target, offset, |part, at| part.fill_from(file.as_raw_fd(), Some(at)))
                }
                Operation::Sync { only_data: true } => file.sync_data().map(|()| 0),
                _ => file.sync_all().map(|()| 0),
            };
            (reply, outcome)
        });
        true
    }

    /// Answers the requests that have finished.
    pub fn collect(&mut self, queue: &mut Queue) {
        while let Some((reply, outcome)) = self.0.as_mut().and_then(|pool| pool.next_result(false))
        {
            reply.send(outcome, queue);
        }
    }

    /// Waits for every request and answers it, which releases the guest's memory.
    pub fn finish(&mut self, queue: &mut Queue) {
        let Some(mut pool) = self.0.take() else { return };
        while let Some((reply, outcome)) = pool.next_result(true) {
            reply.send(outcome, queue);
        }
    }
}

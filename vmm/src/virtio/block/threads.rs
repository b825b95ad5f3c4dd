//! Blocking calls on a few threads, for hosts that forbid io_uring.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Engine;
use super::request::{Operation, Request};
use crate::disk::punch_hole;
use crate::virtio::pool::Pool;

const THREADS: usize = 4;

pub struct Threads {
    pool: Pool<(Request, io::Result<usize>)>,
    finished: Arc<EventFd>,
}

impl Threads {
    pub fn new() -> io::Result<Self> {
        let finished = Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?);
        let pool = Pool::new("block-io", THREADS, Arc::clone(&finished));
        Ok(Self { pool, finished })
    }
}

fn perform(file: &File, operation: &Operation) -> io::Result<usize> {
    match operation {
        Operation::Read(transfer) => {
            transfer.next_step().fill_from(file.as_raw_fd(), Some(transfer.offset))
        }
        Operation::Write(transfer) => {
            transfer.buffers.write_to_file(file.as_raw_fd(), transfer.offset)
        }
        Operation::Flush => file.sync_data().map(|()| 0),
        Operation::Punch { bytes, .. } => punch_hole(file, bytes.clone()).map(|()| 0),
    }
}

impl Engine for Threads {
    fn descriptor(&self) -> RawFd {
        self.finished.as_raw_fd()
    }

    fn push(&mut self, request: Request, file: &Arc<File>) {
        let file = Arc::clone(file);
        self.pool.push(move || {
            let result = perform(&file, &request.operation);
            (request, result)
        });
    }

    fn exchange(
        &mut self,
        wait: bool,
        results: &mut Vec<(Request, io::Result<usize>)>,
    ) -> io::Result<()> {
        let _ = self.finished.read();
        results.extend(self.pool.next_result(wait));
        results.extend(std::iter::from_fn(|| self.pool.next_result(false)));
        Ok(())
    }
}

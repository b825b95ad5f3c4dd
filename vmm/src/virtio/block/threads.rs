//! Blocking calls on a few threads, for hosts that forbid io_uring.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::request::{Operation, PUNCH_HOLE, Request};
use super::{Engine, Files};
use crate::virtio::pool::Pool;

const THREADS: usize = 4;

pub struct Threads {
    files: Arc<Files>,
    pool: Pool<(Request, io::Result<usize>)>,
    finished: Arc<EventFd>,
}

impl Threads {
    pub fn new(files: &Arc<Files>) -> io::Result<Self> {
        let finished = Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?);
        let pool = Pool::new("block-io", THREADS, Arc::clone(&finished));
        Ok(Self { files: Arc::clone(files), pool, finished })
    }
}

fn perform(files: &Files, operation: &Operation) -> io::Result<usize> {
    let file = &files.top;
    match operation {
        Operation::Read(transfer) => {
            let (buffers, file) = transfer.next_read(files);
            buffers.fill_from(file.as_raw_fd(), Some(transfer.offset))
        }
        Operation::Write(transfer) => {
            transfer.buffers.write_to_file(file.as_raw_fd(), transfer.offset)
        }
        Operation::Flush => file.sync_data().map(|()| 0),
        Operation::Discard { offset, length } => {
            // SAFETY: `fallocate` touches no memory.
            match unsafe {
                libc::fallocate(
                    file.as_raw_fd(),
                    PUNCH_HOLE,
                    *offset as libc::off_t,
                    *length as libc::off_t,
                )
            } {
                0 => Ok(0),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

impl Engine for Threads {
    fn descriptor(&self) -> RawFd {
        self.finished.as_raw_fd()
    }

    fn push(&mut self, request: Request) {
        let files = Arc::clone(&self.files);
        self.pool.push(move || {
            let result = perform(&files, &request.operation);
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

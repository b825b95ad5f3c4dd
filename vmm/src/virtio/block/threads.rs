//! Blocking calls on a few threads, for hosts that forbid io_uring.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::request::{Operation, PUNCH_HOLE, Request};
use super::{Engine, Files};
use crate::lock;

const THREADS: usize = 4;

pub struct Threads {
    requests: Sender<Request>,
    results: Receiver<(Request, io::Result<usize>)>,
    finished: Arc<EventFd>,
}

impl Threads {
    /// The threads end when the engine is dropped.
    pub fn new(files: &Arc<Files>) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel::<Request>();
        let (outbox, results) = mpsc::channel();
        let inbox = Arc::new(Mutex::new(inbox));
        let finished = Arc::new(EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?);
        for _ in 0..THREADS {
            let inbox = Arc::clone(&inbox);
            let outbox = outbox.clone();
            let files = Arc::downgrade(files);
            let finished = Arc::clone(&finished);
            let next = move || lock(&inbox).recv().ok();
            thread::Builder::new().name("block-io".into()).spawn(move || {
                // An idle thread must not keep the disk's lock after the device has gone.
                while let Some(request) = next()
                    && let Some(result) =
                        files.upgrade().map(|files| perform(&files, &request.operation))
                {
                    let _ = outbox.send((request, result));
                    let _ = finished.write(1);
                }
            })?;
        }
        Ok(Self { requests, results, finished })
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
        // The threads outlive this sender.
        let _ = self.requests.send(request);
    }

    fn exchange(
        &mut self,
        wait: bool,
        results: &mut Vec<(Request, io::Result<usize>)>,
    ) -> io::Result<()> {
        let _ = self.finished.read();
        if wait {
            results.push(self.results.recv().map_err(io::Error::other)?);
        }
        results.extend(self.results.try_iter());
        Ok(())
    }
}

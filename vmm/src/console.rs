//! Takes the guest's console output off the vCPU threads, which must never wait for a reader.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::lock;

/// Output past this is dropped until the reader has caught up.
const BACKLOG_BYTES: usize = 256 << 10;
/// A UART sends a byte at a time; a line that is left open is written after this long.
const LINE_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Backlog {
    bytes: Vec<u8>,
    closed: bool,
}

pub struct Console {
    shared: Arc<(Mutex<Backlog>, Condvar)>,
    writer: Option<JoinHandle<()>>,
}

impl Console {
    pub fn new(mut output: impl Write + Send + 'static) -> io::Result<Self> {
        let shared = Arc::new((Mutex::new(Backlog::default()), Condvar::new()));
        let theirs = Arc::clone(&shared);
        let writer = thread::Builder::new().name("console".into()).spawn(move || {
            let (backlog, changed) = &*theirs;
            loop {
                let pending = changed
                    .wait_while(lock(backlog), |state| state.bytes.is_empty() && !state.closed);
                let pending = pending.unwrap_or_else(PoisonError::into_inner);
                let pending = changed.wait_timeout_while(pending, LINE_TIMEOUT, |state| {
                    !state.bytes.contains(&b'\n') && !state.closed
                });
                let mut pending = pending.unwrap_or_else(PoisonError::into_inner).0;
                let bytes = std::mem::take(&mut pending.bytes);
                let closed = pending.closed;
                drop(pending);
                // The machine keeps running if its log cannot be written.
                let _ = output.write_all(&bytes).and_then(|()| output.flush());
                if closed {
                    return;
                }
            }
        })?;
        Ok(Self { shared, writer: Some(writer) })
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut backlog = lock(&self.shared.0);
        if backlog.bytes.is_empty() || bytes.contains(&b'\n') {
            self.shared.1.notify_one();
        }
        if backlog.bytes.len() < BACKLOG_BYTES {
            backlog.bytes.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until the guest's remaining output is written.
impl Drop for Console {
    fn drop(&mut self) {
        lock(&self.shared.0).closed = true;
        self.shared.1.notify_one();
        let _ = self.writer.take().map(JoinHandle::join);
    }
}

//! Queues changes for the client that replays them in the guest.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use slipway_guest::replay::{Change, Kind};

/// The pause between batches, so that a file that is being written is not reported for every block.
pub const PAUSE: Duration = Duration::from_millis(10);
/// Above this backlog, the guest is only told to drop all its caches.
const MAX_WAITING_BYTES: usize = 1 << 20;

pub struct Outbox {
    listener: UnixListener,
    reader: Option<UnixStream>,
    /// What the next reader is told first.
    missed: Vec<Change>,
    /// The next batch to send. `in_batch` holds its changes since the last change to a name.
    batch: Vec<u8>,
    in_batch: HashSet<Change>,
    sending: Vec<u8>,
    last_sent: Instant,
}

impl Outbox {
    pub fn listen(path: &Path) -> io::Result<Self> {
        let _ = std::fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            reader: None,
            missed: Vec::new(),
            batch: Vec::new(),
            in_batch: HashSet::new(),
            sending: Vec::new(),
            last_sent: Instant::now(),
        })
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    pub fn has_reader(&self) -> bool {
        self.reader.is_some()
    }

    pub fn keep_for_the_first_reader(&mut self, changes: Vec<Change>) {
        self.missed = changes;
    }

    pub fn add(&mut self, mut change: Change) {
        if self.batch.len() > MAX_WAITING_BYTES {
            self.batch.clear();
            change = Change::lost();
        }
        if !matches!(change.kind, Kind::Written | Kind::Closed | Kind::Attributes) {
            self.in_batch.clear();
        }
        if self.has_reader() && !self.in_batch.contains(&change) {
            change.encode(&mut self.batch);
            self.in_batch.insert(change);
        }
    }

    /// Prompts the agent to make its queries, ahead of the batch.
    pub fn prompt(&mut self) {
        self.prompt_to_list(PathBuf::new());
    }

    /// Asks the agent to list a directory, ahead of the batch.
    pub fn prompt_to_list(&mut self, path: PathBuf) {
        if self.has_reader() && self.sending.len() < MAX_WAITING_BYTES {
            Change { kind: Kind::Prompt, path, ..Change::lost() }.encode(&mut self.sending);
            self.write();
        }
    }

    fn write(&mut self) {
        let Some(mut reader) = self.reader.as_ref().filter(|_| !self.sending.is_empty()) else {
            return;
        };
        match reader.write(&self.sending) {
            Ok(count) => drop(self.sending.drain(..count)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => (self.reader, self.batch, self.sending) = Default::default(),
        }
    }

    /// Sends what is due, and returns how soon it must be called again.
    pub fn send(&mut self) -> Option<Duration> {
        if let Ok((reader, _)) = self.listener.accept() {
            self.reader = reader.set_nonblocking(true).is_ok().then_some(reader);
            (self.batch, self.sending) = Default::default();
            self.in_batch.clear();
            for change in std::mem::replace(&mut self.missed, vec![Change::lost()]) {
                self.add(change);
            }
        }
        if self.sending.is_empty() && !self.batch.is_empty() && self.last_sent.elapsed() >= PAUSE {
            self.sending = std::mem::take(&mut self.batch);
            self.in_batch.clear();
            self.last_sent = Instant::now();
        }
        self.write();
        (!self.sending.is_empty() || !self.batch.is_empty()).then_some(PAUSE)
    }
}

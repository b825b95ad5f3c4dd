//! Has the guest write numbers to its disk, and knows which of them it has synced.

use std::collections::BTreeSet;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use slipway_guest::protocol::{self, Command, Hello, Reply, Request};

/// Each script gets a number: the first to write, or one past the last that may have been written.
/// The writer stays in the directory, which a shutdown would otherwise unmount from under it.
pub const WRITE: &str = "cd /srv; for ((n = $0; ; n++)); do printf '\\n%s\\n' $n >>ledger; sync ledger .; echo $n; done";
pub const READ: &str = "touch /srv/ledger; tr -d '\\0' </srv/ledger";
/// More numbers than a guest can write between its last report and its death.
const GAP: u64 = 64;

pub struct Ledger {
    agent: PathBuf,
    /// A number that no writer has reached yet.
    pub next: u64,
    pub synced: BTreeSet<u64>,
    writer: Option<(UnixStream, Receiver<u64>)>,
}

impl Ledger {
    pub fn new(agent: PathBuf) -> Self {
        Self { agent, next: 1, synced: BTreeSet::new(), writer: None }
    }

    fn run(&self, script: &str) -> io::Result<(UnixStream, Receiver<u64>)> {
        let argv = ["bash", "-ec", script, &self.next.to_string()].map(String::from).into();
        let stream = UnixStream::connect(&self.agent)?;
        let (sender, numbers) = mpsc::channel();
        let request = Request::Exec(Command { argv, ..Command::default() });
        protocol::write(&stream, &Hello { version: protocol::VERSION, request })?;
        let replies = stream.try_clone()?;
        std::thread::spawn(move || {
            while let Ok(Reply::Stdout(line) | Reply::Stderr(line)) = protocol::read(&replies) {
                let _ = line.parse().map(|number| sender.send(number));
            }
        });
        Ok((stream, numbers))
    }

    /// Returns once a write has been synced, which also shows that the guest is not left frozen.
    pub fn keep_writing(&mut self) {
        self.stop();
        self.writer = Some(self.run(WRITE).expect("the agent answers"));
        assert!(self.gets_further(Duration::from_secs(300)), "the guest cannot write");
    }

    /// Whether the guest syncs anything from now on, within `time`.
    pub fn gets_further(&mut self, time: Duration) -> bool {
        let Some((_, numbers)) = &self.writer else { return false };
        self.synced.extend(numbers.try_iter());
        numbers.recv_timeout(time).map(|number| self.synced.insert(number)).is_ok()
    }

    pub fn stop(&mut self) {
        if let Some((stream, numbers)) = self.writer.take() {
            let _ = stream.shutdown(Shutdown::Both);
            self.synced.extend(numbers);
            self.next = self.next.max(self.synced.last().map_or(0, |last| last + GAP));
        }
    }

    pub fn stored(&mut self) -> BTreeSet<u64> {
        self.stop();
        let (_stream, stored) = self.run(READ).expect("the agent answers");
        stored.into_iter().collect()
    }

    pub fn check(&mut self) {
        let stored = self.stored();
        let lost: Vec<_> = self.synced.difference(&stored).collect();
        assert!(
            lost.is_empty(),
            "of {} synced writes, these are lost: {lost:?}",
            self.synced.len()
        );
    }
}

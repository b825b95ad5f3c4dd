//! Serves one share over a stream, and carries out no request twice when the stream is replaced.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use fuse_abi::linux::fuse_opcode::{
    FUSE_GETLK, FUSE_READ, FUSE_READDIR, FUSE_READDIRPLUS, FUSE_RELEASE, FUSE_RMDIR, FUSE_SETLK,
};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use slipway_guest::file_relay::{self, ACKNOWLEDGEMENT};
use slipway_guest::protocol;

use crate::{Config, Follower, MAX_MESSAGE_BYTES, Operation, Outcome, Share, Transfer};

/// Each request that waits, for a lock or for a hung mount, occupies a thread.
const MAX_THREADS: usize = 512;
/// Further threads end when they find nothing to do.
const MAX_IDLE_THREADS: usize = 4;
/// A guest that acknowledges its replies never reaches this limit.
const MAX_KEPT_BYTES: usize = 32 << 20;
/// What a kept reply counts for, apart from its length.
const ENTRY_BYTES: usize = 512;
/// No further request is read while those in progress, with their replies, may take this much memory.
const MAX_BUSY_BYTES: usize = 128 << 20;
/// A release that takes longer is on a mount that hangs.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Saved {
    share: crate::Saved,
    replies: BTreeMap<u64, Vec<u8>>,
}

#[derive(Default)]
struct Progress {
    /// The requests that have been read and not yet answered, each with its opcode.
    unanswered: BTreeMap<u64, u32>,
    /// The replies that the guest has not acknowledged.
    replies: BTreeMap<u64, Vec<u8>>,
    kept_bytes: usize,
    busy_bytes: usize,
    /// How many requests are being carried out.
    running: usize,
    is_paused: bool,
}

impl Progress {
    fn keep(&mut self, id: u64, reply: Vec<u8>) {
        self.forget(id);
        self.kept_bytes += ENTRY_BYTES + reply.len();
        self.replies.insert(id, reply);
        while self.kept_bytes > MAX_KEPT_BYTES
            && let Some(oldest) = self.replies.keys().next()
        {
            self.forget(*oldest);
        }
    }

    fn has_release_before(&self, id: u64) -> bool {
        self.unanswered.range(..id).any(|(_, opcode)| *opcode == u32::from(FUSE_RELEASE))
    }

    fn forget(&mut self, id: u64) {
        self.kept_bytes -= self.replies.remove(&id).map_or(0, |reply| ENTRY_BYTES + reply.len());
    }
}

/// One stream, whose threads take turns to read a request.
struct Stream {
    requests: Mutex<BufReader<UnixStream>>,
    idle_threads: AtomicUsize,
    has_ended: (Mutex<bool>, Condvar),
}

enum Next {
    New,
    /// The request has been carried out before.
    Answered(Vec<u8>),
}

pub struct Server {
    share: Arc<Share>,
    progress: Mutex<Progress>,
    progressed: Condvar,
    /// The latest stream. It also gets the replies to requests from an earlier one.
    guest: Mutex<Option<UnixStream>>,
    threads: AtomicUsize,
    follower: Mutex<Option<Follower>>,
}

impl Server {
    pub fn open(config: &Config) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            share: Arc::new(Share::open(config)?),
            progress: Mutex::default(),
            progressed: Condvar::new(),
            guest: Mutex::default(),
            threads: AtomicUsize::new(0),
            follower: Mutex::default(),
        }))
    }

    /// Serves a new stream to the guest's relay, until it ends.
    pub fn serve(self: &Arc<Self>, socket: UnixStream) -> io::Result<()> {
        if let follower @ None = &mut *self.follower.lock() {
            *follower = Some(self.share.follow()?);
        }
        protocol::write(&socket, &self.share.tag())?;
        *self.guest.lock() = Some(socket.try_clone()?);
        let stream = Arc::new(Stream {
            requests: Mutex::new(BufReader::with_capacity(64 << 10, socket.try_clone()?)),
            idle_threads: AtomicUsize::new(0),
            has_ended: Default::default(),
        });
        self.add_thread(&stream)?;
        let (has_ended, ended) = &stream.has_ended;
        ended.wait_while(&mut has_ended.lock(), |has_ended| !*has_ended);
        socket.shutdown(Shutdown::Both)
    }

    /// Waits for the requests in progress, and starts no more until [`Server::resume`].
    pub fn save(&self) -> Saved {
        let mut progress = self.progress.lock();
        progress.is_paused = true;
        self.progressed.wait_while(&mut progress, |progress| progress.running > 0);
        Saved { share: self.share.save(), replies: progress.replies.clone() }
    }

    pub fn resume(&self) {
        self.progress.lock().is_paused = false;
        self.progressed.notify_all();
    }

    /// Call before the first stream is served.
    pub fn restore(&self, saved: Saved) {
        self.share.restore(saved.share);
        let mut progress = self.progress.lock();
        saved.replies.into_iter().for_each(|(id, reply)| progress.keep(id, reply));
    }

    fn add_thread(self: &Arc<Self>, stream: &Arc<Stream>) -> io::Result<()> {
        let (server, shared) = (Arc::clone(self), Arc::clone(stream));
        self.threads.fetch_add(1, Ordering::Relaxed);
        stream.idle_threads.fetch_add(1, Ordering::Relaxed);
        let spawned = thread::Builder::new().name("fs".into()).spawn(move || {
            server.work(&shared);
            server.threads.fetch_sub(1, Ordering::Relaxed);
        });
        spawned.map(drop).inspect_err(|_| {
            self.threads.fetch_sub(1, Ordering::Relaxed);
            stream.idle_threads.fetch_sub(1, Ordering::Relaxed);
        })
    }

    fn work(self: &Arc<Self>, stream: &Arc<Stream>) {
        let mut request = Vec::new();
        while let Ok(next) = self.read_next(stream, &mut request) {
            let was_last = stream.idle_threads.fetch_sub(1, Ordering::Relaxed) == 1;
            if was_last && self.threads.load(Ordering::Relaxed) < MAX_THREADS {
                // Without another thread, the next request only waits for this one.
                let _ = self.add_thread(stream);
            }
            let reply = match next {
                Next::New => self.carry_out(&request),
                Next::Answered(reply) => reply,
            };
            if let Some(guest) = &mut *self.guest.lock() {
                // If the stream has broken, the guest asks again on the next.
                let _ = guest.write_all(&reply);
            }
            self.progress.lock().busy_bytes -= memory_for(&request);
            self.progressed.notify_all();
            let stays = |idle: usize| (idle < MAX_IDLE_THREADS).then_some(idle + 1);
            if stream
                .idle_threads
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, stays)
                .is_err()
            {
                return;
            }
        }
        *stream.has_ended.0.lock() = true;
        stream.has_ended.1.notify_all();
    }

    /// Messages are classified in the order of the stream, since an acknowledgement may follow a
    /// repeated request.
    fn read_next(&self, stream: &Stream, request: &mut Vec<u8>) -> io::Result<Next> {
        let mut requests = stream.requests.lock();
        loop {
            file_relay::read(&mut *requests, request)?;
            let id = file_relay::id(request);
            let mut progress = self.progress.lock();
            let next = if file_relay::opcode(request) == ACKNOWLEDGEMENT {
                progress.forget(id);
                continue;
            } else if let Some(reply) = progress.replies.get(&id) {
                Next::Answered(reply.clone())
            } else if progress.unanswered.insert(id, file_relay::opcode(request)).is_none() {
                Next::New
            } else {
                continue;
            };
            self.progressed
                .wait_while(&mut progress, |progress| progress.busy_bytes > MAX_BUSY_BYTES);
            progress.busy_bytes += memory_for(request);
            return Ok(next);
        }
    }

    fn carry_out(&self, request: &[u8]) -> Vec<u8> {
        let id = file_relay::id(request);
        let may_be_repeated =
            [FUSE_READ, FUSE_READDIR].map(u32::from).contains(&file_relay::opcode(request));
        // The guest's `close` does not wait for its release, which ends the file's locks and
        // removes an unnamed file.
        if [FUSE_GETLK, FUSE_SETLK, FUSE_RMDIR]
            .map(u32::from)
            .contains(&file_relay::opcode(request))
        {
            let is_early = |progress: &mut Progress| progress.has_release_before(id);
            self.progressed.wait_while_for(&mut self.progress.lock(), is_early, RELEASE_TIMEOUT);
        }
        loop {
            let mut progress = self.progress.lock();
            self.progressed.wait_while(&mut progress, |progress| progress.is_paused);
            progress.running += 1;
            drop(progress);

            let news = self.share.lock_news();
            let reply = answer(&self.share, request);

            let mut progress = self.progress.lock();
            progress.running -= 1;
            self.progressed.notify_all();
            if let Some(reply) = reply {
                progress.unanswered.remove(&id);
                if !reply.is_empty() && !may_be_repeated {
                    progress.keep(id, reply.clone());
                }
                return reply;
            }
            drop(progress);
            self.share.wait_for_lock_news(news);
        }
    }
}

/// An upper bound for a request and its reply.
fn memory_for(request: &[u8]) -> usize {
    let reads = [FUSE_READ, FUSE_READDIR, FUSE_READDIRPLUS]
        .map(u32::from)
        .contains(&file_relay::opcode(request));
    request.len() + if reads { MAX_MESSAGE_BYTES } else { 64 << 10 }
}

/// Carries out a request that is wholly in memory. Returns `None` if it is deferred.
pub fn answer(share: &Share, request: &[u8]) -> Option<Vec<u8>> {
    let transfer = match share.dispatch(request) {
        Outcome::Reply(reply) => return Some(reply),
        Outcome::Deferred => return None,
        Outcome::Transfer(transfer) => transfer,
    };
    let mut data = Vec::new();
    let operation = transfer.operation;
    let (mut reply, data_bytes) = transfer.run(|file, done| match operation {
        Operation::Read { offset, length } => {
            data.resize(length, 0);
            Ok(rustix::io::pread(file, &mut data[done..], offset + done as u64)?)
        }
        Operation::Write { offset, length } => {
            let rest = request.get(Transfer::REQUEST_DATA..).unwrap_or_default();
            let bytes = &rest[..length.min(rest.len())];
            Ok(offset.map_or_else(
                || rustix::io::write(file, bytes),
                |offset| rustix::io::pwrite(file, bytes, offset),
            )?)
        }
        Operation::Sync => Ok(0),
    });
    reply.extend(&data[..data_bytes]);
    Some(reply)
}

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{InHeader, Opcode};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use rustix::event::epoll;

use crate::fuse::Served;
use crate::tree::Tree;
use crate::{Config, Saved, Transfer};

const REPLY_HEADER_BYTES: usize = 16;

fn is(opcode: Opcode, request: &[u8]) -> bool {
    request.get(4..8) == Some(&(opcode as u32).to_le_bytes())
}

/// Sets `FUSE_INIT_EXT` and `FUSE_DIRECT_IO_ALLOW_MMAP` in a `fuse_init_out`, since the library
/// lacks the second. Without it a file that is open for appending could not be mapped.
fn allow_mapping_uncached_files(reply: &mut [u8]) {
    if let Some(init) = reply.get_mut(REPLY_HEADER_BYTES..REPLY_HEADER_BYTES + 36) {
        init[15] |= 1 << 6;
        init[32] |= 1 << 4;
    }
}

pub struct Share {
    server: Server<Arc<Served>>,
    served: Arc<Served>,
    /// The library writes each reply to a descriptor as well as to its buffer.
    discard: File,
    news: OwnedFd,
}

impl Share {
    pub fn open(config: &Config) -> io::Result<Self> {
        let tree = Tree::open(config)?;
        let news = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in tree.nodes.watcher().into_iter().chain([tree.changes.outbox.listener()]) {
            epoll::add(&news, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let served = Arc::new(Served::new(tree));
        let discard = File::options().write(true).open("/dev/null")?;
        Ok(Self { server: Server::new(Arc::clone(&served)), served, discard, news })
    }

    /// Carries out one request, and returns the length of the reply. Some requests have no reply. A
    /// request that waits for a lock returns `None`, and the caller must retry it until it is
    /// answered.
    pub fn serve(&mut self, request: &mut [u8], reply: &mut [u8]) -> Option<usize> {
        let Some(header) = reply.get_mut(..REPLY_HEADER_BYTES) else {
            let _ = self.handle(request, &mut []);
            self.served.tree().locks.is_deferred = false;
            return Some(0);
        };
        header.fill(0);
        self.served.tree().locks.may_wait = is(Opcode::Setlkw, request);
        let _ = self.handle(request, reply);
        if std::mem::take(&mut self.served.tree().locks.is_deferred) {
            return None;
        }
        if reply[..4] == [0; 4] {
            // The library wrote no reply, and the guest would wait for ever.
            return Some(Self::fail(request, reply));
        }
        if is(Opcode::Init, request) {
            allow_mapping_uncached_files(reply);
        }
        Some((u32::from_le_bytes([0, 1, 2, 3].map(|at| reply[at])) as usize).min(reply.len()))
    }

    /// Gives `work` the file of a request. A write must be done before `work` returns, because the
    /// inotify events of that period are attributed to the guest.
    pub fn with_file_of<T>(
        &mut self,
        transfer: &Transfer,
        work: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        self.served.tree().with_file_of(transfer, work)
    }

    /// Answers a request with `EIO`, and returns the length of the reply.
    pub fn fail(request: &[u8], reply: &mut [u8]) -> usize {
        let (Some(unique), Some(header)) =
            (request.get(8..16), reply.get_mut(..REPLY_HEADER_BYTES))
        else {
            return 0;
        };
        header[..4].copy_from_slice(&(REPLY_HEADER_BYTES as u32).to_le_bytes());
        header[4..8].copy_from_slice(&(-libc::EIO).to_le_bytes());
        header[8..].copy_from_slice(unique);
        REPLY_HEADER_BYTES
    }

    /// Whether a waiting request may now succeed. An unlock on the host is not detected here.
    pub fn take_news_of_locks(&mut self) -> bool {
        std::mem::take(&mut self.served.tree().locks.has_news)
    }

    fn handle(&self, request: &mut [u8], reply: &mut [u8]) -> Option<usize> {
        let word = |at: usize| Some(u32::from_le_bytes(*request.get(at..)?.first_chunk()?));
        self.served.tree().owners.caller =
            word(offset_of!(InHeader, uid)).zip(word(offset_of!(InHeader, gid)))?;
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request)).ok()?;
        // Only a writer that has been split keeps what it is given.
        let writer = FuseDevWriter::new(self.discard.as_raw_fd(), reply).ok()?.split_at(0).ok()?;
        self.server.handle_message(reader, writer.into(), None, None).ok()
    }

    pub fn save(&self) -> Saved {
        self.served.tree().save()
    }

    /// Takes over the guest of an earlier server. The guest is told what has changed since.
    pub fn restore(&mut self, saved: Saved) {
        let mut tree = self.served.tree();
        // The guest may have listed the root.
        tree.changes.omits_unknown_names = false;
        tree.restore(saved);
    }

    /// Passes on the host's changes. Returns how soon it must be called again, should the share's
    /// descriptor not become readable before then.
    pub fn poll(&mut self) -> Option<Duration> {
        self.served.tree().pass_on_changes()
    }
}

/// Readable when the host has changed something.
impl AsRawFd for Share {
    fn as_raw_fd(&self) -> RawFd {
        self.news.as_raw_fd()
    }
}

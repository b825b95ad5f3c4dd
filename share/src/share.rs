//! A share, and the thread that passes the host's changes on to the guest.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::tree::locks::LockNews;
use crate::tree::outbox::PAUSE;
use crate::tree::{Caller, Common, Tree};
use crate::{Config, Saved};

/// The host sends no event when it releases a lock, so deferred requests are retried this often.
pub const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub struct Share {
    pub(crate) common: Common,
    lock_news: Arc<LockNews>,
    listener: OwnedFd,
    has_had_requests: AtomicBool,
    /// The follower waits for the second socket, and a byte in the first wakes it.
    alarm: (UnixStream, UnixStream),
}

/// The thread ends when this is dropped.
pub struct Follower {
    share: Arc<Share>,
    is_stopped: Arc<AtomicBool>,
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.share.wake_follower();
    }
}

impl Share {
    pub fn open(config: &Config) -> io::Result<Self> {
        let lock_news: Arc<LockNews> = Arc::default();
        let common = Common::open(config, Arc::clone(&lock_news))?;
        let alarm = UnixStream::pair()?;
        alarm.0.set_nonblocking(true)?;
        alarm.1.set_nonblocking(true)?;
        Ok(Self {
            listener: common.listener()?,
            common,
            lock_news,
            has_had_requests: AtomicBool::new(false),
            alarm,
        })
    }

    pub fn tag(&self) -> &str {
        &self.common.config.tag
    }

    pub(crate) fn tree(&self, caller: Caller) -> Tree<'_> {
        Tree::lock(&self.common, caller)
    }

    fn own_tree(&self) -> Tree<'_> {
        self.tree(Caller { ids: self.common.config.owner, thread: 0 })
    }

    /// This number changes when a deferred request may succeed. An unlock on the host does not
    /// change it.
    pub fn lock_news(&self) -> u64 {
        self.lock_news.count()
    }

    /// Returns when a deferred request should be tried again. `seen` is the news before its last
    /// attempt.
    pub(crate) fn wait_for_lock_news(&self, seen: u64) {
        self.lock_news.wait(seen, LOCK_RETRY_INTERVAL);
    }

    /// No request may be in progress.
    pub fn save(&self) -> Saved {
        self.own_tree().save()
    }

    /// Takes over the guest of an earlier server. The guest is told what has changed since.
    pub fn restore(&self, saved: Saved) {
        self.own_tree().restore(saved);
    }

    /// Passes on the host's changes. Returns how soon it must be called again, if anything is left.
    pub fn poll(&self) -> Option<Duration> {
        self.own_tree().pass_on_changes()
    }

    /// Starts a thread that calls [`Share::poll`] whenever that is needed.
    pub fn follow(self: &Arc<Self>) -> io::Result<Follower> {
        let follower = Follower { share: Arc::clone(self), is_stopped: Arc::default() };
        let (share, is_stopped) = (Arc::clone(self), Arc::clone(&follower.is_stopped));
        thread::Builder::new().name("fs-changes".into()).spawn(move || {
            while !is_stopped.load(Ordering::Relaxed) {
                // While the guest is busy, waiting for events would mean waking for each of its own.
                let is_busy = share.has_had_requests.swap(false, Ordering::SeqCst);
                let has_more = share.poll().is_some();
                if !is_busy && !has_more {
                    share.wait_for_news();
                    share.poll();
                }
                thread::sleep(PAUSE);
            }
        })?;
        Ok(follower)
    }

    fn wait_for_news(&self) {
        let sources = [self.alarm.1.as_fd(), self.listener.as_fd()]
            .into_iter()
            .chain(self.common.watcher.descriptor());
        let mut sources: Vec<PollFd> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        let _ = poll(&mut sources, None);
        let _ = (&self.alarm.1).read(&mut [0; 256]);
    }

    fn wake_follower(&self) {
        let _ = (&self.alarm.0).write(&[0]);
    }

    /// Call after each request, which may have read events that the follower must send.
    pub(crate) fn note_request(&self) {
        if !self.has_had_requests.load(Ordering::SeqCst)
            && !self.has_had_requests.swap(true, Ordering::SeqCst)
        {
            self.wake_follower();
        }
    }
}

//! What the guest knows of a share, and the operations on that.

mod attributes;
mod changes;
mod describe;
pub mod files;
mod handles;
mod hints;
mod listing;
pub mod locks;
mod lookup;
pub mod names;
mod nodes;
pub mod outbox;
mod permissions;
mod replay;
mod retries;
pub mod saved;
mod sockets;
mod stale;
mod unwatched;

use std::ffi::CStr;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use fuse_abi::linux::{FUSE_ROOT_ID as ROOT_ID, fuse_in_header};
use parking_lot::{Mutex, MutexGuard};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

use self::changes::Changes;
use self::handles::Handles;
use self::hints::OwnChanges;
use self::locks::{LockNews, Locks};
use self::nodes::Nodes;
use self::retries::Retries;
use self::stale::Stale;
use crate::owners::{Ids, Owners};
use crate::rules::Rules;
use crate::watch::{self, Watcher};
use crate::{Config, Use, UseLog};

pub struct State {
    nodes: Nodes,
    changes: Changes,
    own_changes: OwnChanges,
    stale: Stale,
    retries: Retries,
    locks: Locks,
    handles: Handles,
    /// The guest has negotiated `FUSE_SETXATTR_EXT`.
    pub has_long_setxattr: bool,
}

/// What all requests to a share have in common.
pub struct Common {
    pub config: Config,
    pub watcher: Arc<dyn Watcher>,
    rules: Rules,
    owners: Owners,
    use_log: Option<Mutex<UseLog>>,
    state: Mutex<State>,
    /// Held while events are read and applied, so that a request sees all earlier events.
    reading_events: Mutex<()>,
}

impl Common {
    pub fn open(config: &Config, lock_news: Arc<LockNews>) -> io::Result<Self> {
        let (rules, place) = Rules::new(config)?;
        let watcher = watch::start(config)?;
        // macOS may report no limit, and then allows at least this many.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(10_240) as usize;
        // The process also needs descriptors for other shares and the network.
        let max_held = (descriptors / 32).clamp(16, 1 << 16);
        let state = State {
            nodes: Nodes::new(config, place, max_held, Arc::clone(&watcher))?,
            changes: Changes::listen(&config.changes_socket, config.is_temporary)?,
            own_changes: OwnChanges::default(),
            stale: Stale::default(),
            retries: Retries::default(),
            locks: Locks::new(lock_news),
            handles: Handles::new(descriptors / 8),
            has_long_setxattr: false,
        };
        Ok(Self {
            config: config.clone(),
            watcher,
            rules,
            owners: Owners::open(config)?,
            use_log: config.use_log.as_deref().map(UseLog::open).transpose()?.map(Mutex::new),
            state: Mutex::new(state),
            reading_events: Mutex::default(),
        })
    }

    /// A duplicate of the socket at which the reader of the changes connects.
    pub fn listener(&self) -> io::Result<OwnedFd> {
        self.state.lock().changes.outbox.listener().try_clone_to_owned()
    }
}

#[derive(Clone, Copy)]
pub struct Caller {
    pub ids: Ids,
    pub thread: u32,
}

impl Caller {
    pub fn of(header: &fuse_in_header) -> Self {
        Self { ids: (header.uid, header.gid), thread: header.pid }
    }
}

/// One request's access to the [`State`].
///
/// The state is locked only between calls to the host, each of which goes through
/// [`Tree::on_host`]. Other requests run meanwhile, so a node or a handle may be gone afterwards.
/// The borrow checker lets no reference to one outlive such a call.
pub struct Tree<'a> {
    share: &'a Common,
    state: MutexGuard<'a, State>,
    pub caller: Caller,
    /// Identifies this request among those in progress.
    ticket: u64,
    /// The number of the host's changes that had been applied when this request last collected them.
    changes_seen: u64,
}

impl Deref for Tree<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Tree<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Tree<'_> {
    fn drop(&mut self) {
        if !self.nodes.to_close.is_empty() {
            self.on_host(|| ());
        }
    }
}

impl<'a> Tree<'a> {
    pub fn lock(share: &'a Common, caller: Caller) -> Self {
        let mut state = share.state.lock();
        let ticket = state.changes.next_ticket();
        let changes_seen = state.changes.applied;
        Self { share, state, caller, ticket, changes_seen }
    }

    /// Runs `work`, which may block, with the state unlocked.
    pub fn on_host<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let to_close = std::mem::take(&mut self.nodes.to_close);
        MutexGuard::unlocked(&mut self.state, || {
            drop(to_close);
            work()
        })
    }

    /// Drops all that belongs to the guest's mount.
    pub fn unmount(&mut self) {
        self.close_all();
        self.nodes.clear();
        self.locks.clear();
        self.stale = Stale::default();
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        self.nodes.forget(id, count);
    }

    /// Fails if the use cannot be logged, because the log would otherwise look complete.
    fn log_name(&mut self, kind: Use, parent: u64, name: &CStr) -> Result<()> {
        let Some(log) = &self.share.use_log else { return Ok(()) };
        let path = if parent == 0 { Some(PathBuf::new()) } else { self.nodes.path(parent, name) };
        let path = path.ok_or(Errno::STALE)?;
        self.on_host(|| log.lock().add(kind, path)).map_err(|_| Errno::IO)
    }

    fn log_file(&mut self, kind: Use, id: u64) -> Result<()> {
        if self.share.use_log.is_none() {
            return Ok(());
        }
        let (parent, name) = self.nodes.name_of(id)?;
        self.log_name(kind, parent, &name)
    }
}

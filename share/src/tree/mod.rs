//! A share's whole state, and how a name becomes a file that the guest knows.

mod changes;
pub mod handles;
pub mod locks;
pub mod stale;

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuse_backend_rs::api::filesystem::{Entry, ROOT_ID};
use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

use self::changes::Changes;
use self::handles::Handles;
use self::locks::Locks;
use self::stale::Stale;
use crate::host::{hold, identity, kind, stat_in};
use crate::nodes::{Nodes, Stamp};
use crate::owners::{Owners, privileged_bits};
use crate::retries::Retries;
use crate::rules::{Place, Rules};
use crate::{Access, Config, Use, UseLog};

/// The guest's cache timeouts: long if a change would be replayed to it, and short otherwise.
pub const TRUST_IF_FOLLOWED: Duration = Duration::from_secs(300);
const TRUST_OTHERWISE: Duration = Duration::from_secs(1);

pub struct Tree {
    pub nodes: Nodes,
    pub owners: Owners,
    pub changes: Changes,
    pub stale: Stale,
    pub retries: Retries,
    pub locks: Locks,
    pub handles: Handles,
    rules: Rules,
    use_log: Option<UseLog>,
    pub socket_receiver: Option<PathBuf>,
}

impl Tree {
    pub fn open(config: &Config) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::open(&config.root, flags, Mode::empty())?;
        let (rules, place) = Rules::new(config)?;
        // The process also needs descriptors for other shares and the network.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as usize;
        Ok(Self {
            nodes: Nodes::new(root, place, (descriptors / 32).clamp(16, 1 << 16))?,
            owners: Owners::new(config.owner),
            changes: Changes::listen(&config.changes_socket, config.is_temporary)?,
            stale: Stale::default(),
            retries: Retries::default(),
            locks: Locks::default(),
            handles: Handles::new(descriptors / 8),
            rules,
            socket_receiver: config.socket_receiver.clone(),
            use_log: config.use_log.as_deref().map(UseLog::open).transpose()?,
        })
    }

    /// Fails if the use cannot be logged, because the log would otherwise look complete.
    pub fn log_name(&mut self, kind: Use, parent: u64, name: &CStr) -> Result<()> {
        let Some(log) = &mut self.use_log else { return Ok(()) };
        let path = if parent == 0 { Some(PathBuf::new()) } else { self.nodes.path(parent, name) };
        log.add(kind, path.ok_or(Errno::STALE)?).map_err(|_| Errno::IO)
    }

    pub fn log_file(&mut self, kind: Use, id: u64) -> Result<()> {
        if self.use_log.is_none() {
            return Ok(());
        }
        let node = self.nodes.get(id)?;
        let (parent, name) = (node.parent, node.name.clone());
        self.log_name(kind, parent, &name)
    }

    /// The directory `parent`, and the place of `name` in it. Every name from the guest is
    /// validated here.
    pub fn locate(&mut self, parent: u64, name: &CStr) -> Result<(Arc<OwnedFd>, Place)> {
        if matches!(name.to_bytes(), b"" | b"." | b"..") || name.to_bytes().contains(&b'/') {
            return Err(Errno::INVAL);
        }
        let directory = self.nodes.file(parent)?;
        let node = self.nodes.get(parent)?;
        if node.kind != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        let identify = |name: &CStr| stat_in(&directory, name).ok().as_ref().map(identity);
        let is_alias =
            |other: &CStr| identify(name).is_some_and(|found| Some(found) == identify(other));
        let place = self.rules.descend(node.place, name, is_alias);
        Ok((directory, place))
    }

    pub fn look_up(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        let (directory, place) = self.locate(parent, name)?;
        if place.access == Access::Hidden {
            return Err(Errno::NOENT);
        }
        let file = hold(&directory, name).inspect_err(|_| {
            self.nodes.rename(parent, name, None);
        })?;
        self.enter(parent, name, file, place)
    }

    /// Lets the guest know `file` as `name`.
    pub fn enter(&mut self, parent: u64, name: &CStr, file: OwnedFd, at: Place) -> Result<Entry> {
        let stat = fs::fstat(&file)?;
        let id = match self.nodes.find(&stat, at.access) {
            Some(id) => id,
            None => self.nodes.add(parent, name, &stat, file, at)?,
        };
        self.nodes.relocate(id, parent, name);
        self.nodes.rename(parent, name, Some(id));
        let entry = self.nodes.file(id).and_then(|file| self.tell(id, &file, &stat))?;
        self.nodes.count_lookup(id);
        Ok(entry)
    }

    pub fn describe(&mut self, id: u64) -> Result<Entry> {
        let file = self.nodes.file(id)?;
        self.tell(id, &file, &fs::fstat(&file)?)
    }

    /// The guest sees one device, so files on other host devices get remapped inode numbers.
    pub fn inode_number(&self, device: u64, number: u64) -> u64 {
        let root = self.nodes.get(ROOT_ID).map_or(device, |root| root.identity.0);
        number ^ (device ^ root).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48 << 48
    }

    /// Whether each change of this file would reach the guest.
    pub fn is_followed(&self, id: u64, stat: &Stat) -> bool {
        let Ok(node) = self.nodes.get(id) else { return false };
        self.changes.outbox.has_reader()
            && (id == ROOT_ID || self.nodes.get(node.parent).is_ok_and(|parent| parent.is_followed))
            && match node.kind {
                FileType::Directory => node.is_followed,
                // A write is reported only to the directory through which it went.
                _ => stat.st_nlink == 1,
            }
    }

    /// Makes `thread` walk its path again if a name on the way to `id` is stale.
    pub fn check_path(&mut self, thread: i32, id: u64) -> Result<()> {
        self.collect_events();
        let cause = self.first_misnamed(id);
        self.retries.refuse_once(thread, id, cause)
    }

    fn tell(&mut self, id: u64, file: &OwnedFd, stat: &Stat) -> Result<Entry> {
        let is_followed = self.is_followed(id, stat);
        let place = self.nodes.get(id)?.place;
        let owner = self.owners.of(file, stat, place);
        let trust = if is_followed { TRUST_IF_FOLLOWED } else { TRUST_OTHERWISE };
        // Linux checks permissions against the owner that it has cached.
        let attr_timeout = if place.is_anyones { Duration::ZERO } else { trust };
        let mut entry = Entry { inode: id, attr_timeout, entry_timeout: trust, ..Entry::default() };
        let shown = &mut entry.attr;
        shown.st_ino = self.inode_number(stat.st_dev, stat.st_ino);
        shown.st_mode = stat.st_mode & libc::S_IFMT | owner.mode;
        shown.st_uid = owner.uid;
        shown.st_gid = owner.gid;
        shown.st_nlink = stat.st_nlink as _;
        shown.st_size = stat.st_size;
        shown.st_blocks = stat.st_blocks as _;
        shown.st_rdev = stat.st_rdev;
        shown.st_blksize = stat.st_blksize as _;
        shown.st_atime = stat.st_atime;
        shown.st_atime_nsec = stat.st_atime_nsec as _;
        shown.st_mtime = stat.st_mtime;
        shown.st_mtime_nsec = stat.st_mtime_nsec as _;
        shown.st_ctime = stat.st_ctime;
        shown.st_ctime_nsec = stat.st_ctime_nsec as _;

        let node = self.nodes.get_mut(id)?;
        node.told = Some(Stamp::of(stat));
        node.has_stale_attributes = false;
        node.briefly_trusted_at = (!is_followed).then(Instant::now);
        self.stale.last_brief_trust = self.stale.last_brief_trust.max(node.briefly_trusted_at);
        node.is_privileged = owner.mode & privileged_bits(kind(stat)) != 0;
        Ok(entry)
    }

    /// A file that the guest is about to change.
    pub fn writable(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let node = self.nodes.get_mut(id)?;
        if node.place.access != Access::Writable {
            return Err(Errno::ROFS);
        }
        node.told = None;
        self.changes.expect(node.parent, &node.name);
        self.nodes.file(id)
    }
}

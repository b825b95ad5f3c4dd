//! The files that the guest knows by FUSE node ID.
//!
//! A guest may know more files than a process can hold open, so only the latest are held. The
//! others are found again by name, and must then be the same file.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString, OsStr};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{self, FileType, Stat, inotify};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::Access;
use crate::host::{Identity, hold, identity, kind, path_of};
use crate::rules::Place;

const MAX_NODES: usize = 4 << 20;
/// The maximum depth of a path. It also breaks parent cycles, which renames on the host can leave
/// behind.
const MAX_DEPTH: usize = 2048;
/// ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, tmpfs and overlayfs: inotify reports all their changes.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
    0x0102_1994,
    0x794c_7630,
];

/// Changes whenever a file's contents do.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp([i64; 4]);

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        Self([stat.st_size, stat.st_ctime, stat.st_ctime_nsec as i64, stat.st_nlink as i64])
    }
}

/// Whether another change to the file would get a different timestamp from the last change.
pub fn is_settled(stat: &Stat) -> bool {
    const COARSEST_STAMP_SECONDS: u64 = 2;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    now.saturating_sub(stat.st_ctime as u64) > COARSEST_STAMP_SECONDS
}

pub struct Node {
    pub identity: Identity,
    pub kind: FileType,
    pub place: Place,
    /// The directory and name at which the file was last seen on the host.
    pub parent: u64,
    pub name: CString,
    /// The directory's entries, as the guest last knew them.
    pub children: HashMap<CString, u64>,
    /// inotify reports every change in this directory.
    pub is_followed: bool,
    pub is_privileged: bool,
    pub open_handles: u32,
    /// The stamp that the guest was last told, and the stamp of its cached contents.
    pub told: Option<Stamp>,
    pub cached: Option<Stamp>,
    /// An event has arrived since the guest last got the attributes.
    pub has_stale_attributes: bool,
    /// When the guest last got the attributes, for a file whose changes raise no events.
    pub briefly_trusted_at: Option<Instant>,
    pub lookups: u64,
    file: Option<Arc<OwnedFd>>,
    /// While the node is pinned, `file` stays open.
    pins: u32,
    /// The node was pinned when its descriptor was due for eviction.
    is_overdue: bool,
    watch: Option<i32>,
}

pub struct Nodes {
    all: HashMap<u64, Node>,
    by_identity: HashMap<(Identity, Access), u64>,
    by_watch: HashMap<i32, u64>,
    last_id: u64,
    /// The nodes that hold a descriptor, oldest first. Some may have been forgotten since.
    held: VecDeque<u64>,
    max_held: usize,
    watcher: Option<OwnedFd>,
    max_watches: usize,
    has_warned: bool,
}

impl Nodes {
    pub fn new(root: OwnedFd, place: Place, max_held: usize) -> Result<Self> {
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let allowed = allowed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(8192_usize);
        let mut nodes = Self {
            all: HashMap::new(),
            by_identity: HashMap::new(),
            by_watch: HashMap::new(),
            last_id: ROOT_ID - 1,
            held: VecDeque::new(),
            max_held,
            watcher: inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)
                .ok(),
            // Leave half of the inotify watches to the user's other programs, such as an editor.
            max_watches: allowed / 2,
            has_warned: false,
        };
        nodes.add(0, c"", &fs::fstat(&root)?, root, place)?;
        Ok(nodes)
    }

    pub fn watcher(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.as_ref().map(AsFd::as_fd)
    }

    pub fn watched(&self, watch: i32) -> Option<u64> {
        self.by_watch.get(&watch).copied()
    }

    /// Fails with `ESTALE` for an unknown ID, which makes the guest look the file up again.
    pub fn get(&self, id: u64) -> Result<&Node> {
        self.all.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE)
    }

    /// The file that the guest knows by this name.
    pub fn child(&self, parent: u64, name: &CStr) -> Option<u64> {
        self.all.get(&parent)?.children.get(name).copied().filter(|id| self.all.contains_key(id))
    }

    /// IDs are never reused.
    pub fn unused_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Skips the IDs up to `last`. The cap prevents an overflow if the snapshot is damaged.
    pub fn skip_ids(&mut self, last: u64) {
        self.last_id = self.last_id.max(last.min(u64::MAX / 2));
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.all.iter().map(|(id, node)| (*id, node))
    }

    pub fn find(&self, stat: &Stat, access: Access) -> Option<u64> {
        let id = *self.by_identity.get(&(identity(stat), access))?;
        (self.all.get(&id)?.kind == kind(stat)).then_some(id)
    }

    pub fn add(
        &mut self,
        parent: u64,
        name: &CStr,
        stat: &Stat,
        file: OwnedFd,
        place: Place,
    ) -> Result<u64> {
        let id = self.unused_id();
        self.add_as(id, (parent, name), stat, file, place).map(|()| id)
    }

    pub fn add_as(
        &mut self,
        id: u64,
        (parent, name): (u64, &CStr),
        stat: &Stat,
        file: OwnedFd,
        place: Place,
    ) -> Result<()> {
        if self.all.len() == MAX_NODES {
            return Err(Errno::NFILE);
        }
        let watch = if kind(stat) == FileType::Directory { self.watch(id, &file) } else { None };
        let is_local = |found: fs::StatFs| LOCAL_FILE_SYSTEMS.contains(&(found.f_type as u32));
        let node = Node {
            identity: identity(stat),
            kind: kind(stat),
            place,
            parent,
            name: name.into(),
            children: HashMap::new(),
            is_followed: watch.is_some() && fs::fstatfs(&file).is_ok_and(is_local),
            is_privileged: false,
            open_handles: 0,
            told: None,
            cached: None,
            has_stale_attributes: false,
            briefly_trusted_at: None,
            lookups: 0,
            file: None,
            pins: 0,
            is_overdue: false,
            watch,
        };
        self.by_identity.insert((node.identity, place.access), id);
        self.all.insert(id, node);
        self.keep(id, file).map(drop)
    }

    fn watch(&mut self, id: u64, directory: &OwnedFd) -> Option<i32> {
        use inotify::WatchFlags as Flags;
        let events = Flags::CREATE | Flags::DELETE | Flags::MOVE | Flags::EXCL_UNLINK;
        let events = events | Flags::MODIFY | Flags::CLOSE_WRITE | Flags::ATTRIB;
        let added = match &self.watcher {
            Some(watcher) if self.by_watch.len() < self.max_watches => {
                inotify::add_watch(watcher, path_of(directory), events)
            }
            _ => Err(Errno::NOSPC),
        };
        if added == Err(Errno::NOSPC) && !std::mem::replace(&mut self.has_warned, true) {
            let _ = writeln!(
                std::io::stderr(),
                "warning: cannot watch more shared directories, so the guest gets no file events \
                 for them; raise the host's fs.inotify.max_user_watches and max_user_instances"
            );
        }
        let watch = added.ok()?;
        (*self.by_watch.entry(watch).or_insert(id) == id).then_some(watch)
    }

    fn keep(&mut self, id: u64, file: OwnedFd) -> Result<Arc<OwnedFd>> {
        for _ in self.max_held..=self.held.len() {
            let Some(oldest) = self.held.pop_front() else { break };
            match self.all.get_mut(&oldest) {
                Some(_) if oldest == ROOT_ID => {}
                Some(node) if node.pins > 0 => node.is_overdue = true,
                Some(node) => node.file = None,
                None => {}
            }
        }
        self.held.push_back(id);
        Ok(Arc::clone(self.get_mut(id)?.file.insert(Arc::new(file))))
    }

    pub fn pin(&mut self, id: u64) -> Result<()> {
        self.file(id)?;
        self.get_mut(id)?.pins += 1;
        Ok(())
    }

    pub fn unpin(&mut self, id: u64) {
        let Some(node) = self.all.get_mut(&id) else { return };
        node.pins -= 1;
        if node.pins == 0 && std::mem::take(&mut node.is_overdue) {
            node.file = None;
        }
    }

    pub fn file(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let mut missing = Vec::new();
        let mut at = id;
        let mut file = loop {
            match self.get(at)? {
                Node { file: Some(file), .. } => break Arc::clone(file),
                _ if missing.len() == MAX_DEPTH => return Err(Errno::STALE),
                node => missing.push(std::mem::replace(&mut at, node.parent)),
            }
        };
        for id in missing.into_iter().rev() {
            let node = self.get(id)?;
            let found = hold(&file, &node.name).map_err(|_| Errno::STALE)?;
            let stat = fs::fstat(&found)?;
            if (identity(&stat), kind(&stat)) != (node.identity, node.kind) {
                return Err(Errno::STALE);
            }
            file = self.keep(id, found)?;
        }
        Ok(file)
    }

    /// Yields the file itself first, and the root last.
    pub fn ancestors(&self, id: u64) -> impl Iterator<Item = u64> {
        let parent = |id: &u64| self.all.get(id).filter(|_| *id != ROOT_ID).map(|node| node.parent);
        std::iter::successors(Some(id), parent).take(MAX_DEPTH)
    }

    /// The path of `name` in `parent`, relative to the root.
    pub fn path(&self, mut parent: u64, name: &CStr) -> Option<PathBuf> {
        let mut names = vec![name];
        while parent != ROOT_ID {
            let node = self.all.get(&parent).filter(|_| names.len() < MAX_DEPTH)?;
            names.push(&node.name);
            parent = node.parent;
        }
        Some(names.iter().rev().map(|name| OsStr::from_bytes(name.to_bytes())).collect())
    }

    pub fn relocate(&mut self, id: u64, parent: u64, name: &CStr) {
        if let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT_ID)
            && (node.parent, &*node.name) != (parent, name)
        {
            node.parent = parent;
            node.name = name.into();
        }
    }

    /// Notes that the guest now knows `id` by this name, or no file at all.
    pub fn rename(&mut self, parent: u64, name: &CStr, id: Option<u64>) -> Option<u64> {
        let children = &mut self.all.get_mut(&parent)?.children;
        match id {
            Some(id) => children.insert(name.into(), id),
            None => children.remove(name),
        }
    }

    pub fn count_lookup(&mut self, id: u64) {
        if let Some(node) = self.all.get_mut(&id) {
            node.lookups = node.lookups.saturating_add(1);
        }
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        let Some(node) = self.all.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0 {
            self.remove(id);
        }
    }

    /// Takes a directory and all that is in it away from the guest.
    pub fn revoke(&mut self, id: u64) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let children = self.remove(id).map(|node| node.children).unwrap_or_default();
            let is_still_there = |child: &u64| self.get(*child).is_ok_and(|node| node.parent == id);
            pending.extend(children.into_values().filter(is_still_there));
        }
    }

    /// Forgets every node but the root, for a new mount.
    pub fn clear(&mut self) {
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: u64) -> Option<Node> {
        if id == ROOT_ID {
            return None;
        }
        let node = self.all.remove(&id)?;
        let key = (node.identity, node.place.access);
        if self.by_identity.get(&key) == Some(&id) {
            self.by_identity.remove(&key);
        }
        if let Some(parent) = self.all.get_mut(&node.parent)
            && parent.children.get(&node.name) == Some(&id)
        {
            parent.children.remove(&node.name);
        }
        if let (Some(watch), Some(watcher)) = (node.watch, &self.watcher) {
            self.by_watch.remove(&watch);
            let _ = inotify::remove_watch(watcher, watch);
        }
        Some(node)
    }

    /// Handles the removal of a watched directory, whose inode number may now be reused.
    pub fn end_watch(&mut self, watch: i32) {
        if let Some(node) = self.by_watch.remove(&watch).and_then(|id| self.all.get_mut(&id)) {
            node.watch = None;
            node.is_followed = false;
            self.by_identity.remove(&(node.identity, node.place.access));
        }
    }
}

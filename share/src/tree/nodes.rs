//! The files that the guest knows by FUSE node ID.
//!
//! A guest may know more files than a process can hold open, so only the latest are held. The
//! others are found again by name, and must then be the same file.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, OsStr};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use foldhash::HashMap;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::ROOT_ID;
use crate::Config;
use crate::host::{self, Held, Identity, Status};
use crate::owners::Owner;
use crate::rules::Place;
use crate::watch::Watcher;

const MAX_NODES: usize = 4 << 20;
/// The maximum depth of a path. It also breaks parent cycles, which renames on the host can leave
/// behind.
pub const MAX_DEPTH: usize = 2048;

/// Changes whenever a file's contents do.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp([i64; 4]);

impl Stamp {
    pub fn of(status: &Status) -> Self {
        Self([
            status.size as i64,
            status.changed.tv_sec,
            status.changed.tv_nsec,
            status.links.into(),
        ])
    }
}

/// Whether another change to the file would get a different timestamp from the last change.
pub fn is_settled(status: &Status) -> bool {
    const COARSEST_STAMP_SECONDS: u64 = 2;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    now.saturating_sub(status.changed.tv_sec as u64) > COARSEST_STAMP_SECONDS
}

/// The guest's use of a directory.
#[derive(Default)]
pub struct Interest {
    pub cold_lookups: u8,
    pub listed_at: Option<Instant>,
}

impl Interest {
    pub fn note_listing(&mut self) {
        *self = Self { cold_lookups: 0, listed_at: Some(Instant::now()) };
    }
}

pub struct Node {
    pub identity: Identity,
    /// The type on the host, where a device node is a regular file.
    pub kind: FileType,
    pub place: Place,
    /// The directory and name at which the file was last seen on the host.
    pub parent: u64,
    pub name: CString,
    /// The directory's entries, as the guest last knew them.
    pub children: HashMap<CString, u64>,
    /// The directory is on a local file system.
    pub is_local: bool,
    /// Every change in this directory is reported at once.
    pub is_followed: bool,
    /// The directory is known to have no default ACL.
    pub lacks_default_acl: bool,
    pub interest: Interest,
    /// The owner that the guest was last told.
    pub owner: Owner,
    /// A request with this ticket or a lower one may have examined the file before the guest last
    /// changed its owner, mode or ACLs.
    pub permissions_changed_during: u64,
    pub open_handles: u32,
    /// The descriptors of those handles that have one.
    pub descriptors: Vec<Held>,
    /// The stamp that the guest was last told, and the stamp of its cached contents.
    pub told: Option<Stamp>,
    pub cached: Option<Stamp>,
    /// An event has arrived since the guest last got the attributes.
    pub has_stale_attributes: bool,
    /// When the guest last got the attributes, for a file that is not followed.
    pub briefly_trusted_at: Option<Instant>,
    pub lookups: u64,
    file: Option<Held>,
    /// The file is open and has no name, so `file` must stay.
    is_pinned: bool,
    is_known_by_name: bool,
    watch: Option<i32>,
}

impl Node {
    pub fn is(&self, status: &Status) -> bool {
        status.kind == self.kind && (self.is_known_by_name || status.identity == self.identity)
    }

    pub fn held(&self) -> Option<Held> {
        self.descriptors.last().or(self.file.as_ref()).cloned()
    }

    /// The file as the node itself holds it, apart from any handle.
    pub fn kept(&self) -> Option<Held> {
        self.file.clone()
    }
}

pub struct Nodes {
    all: HashMap<u64, Node>,
    by_identity: HashMap<(Identity, Place), u64>,
    by_watch: HashMap<i32, u64>,
    last_id: u64,
    /// The nodes that hold a descriptor, oldest first. Some may have been forgotten since.
    held: VecDeque<u64>,
    max_held: usize,
    /// Closing a deleted file frees its blocks, so that is done with the state unlocked.
    pub to_close: Vec<Held>,
    watcher: Arc<dyn Watcher>,
    has_warned: bool,
    /// A node stands for whatever has its name, and holds no descriptor that it can do without. An
    /// overlay renumbers directories, breaks hard links, and keeps what is held even if it is stale.
    are_known_by_name: bool,
}

impl Nodes {
    pub fn new(
        config: &Config,
        place: Place,
        max_held: usize,
        watcher: Arc<dyn Watcher>,
    ) -> Result<Self> {
        let mut nodes = Self {
            all: HashMap::default(),
            by_identity: HashMap::default(),
            by_watch: HashMap::default(),
            last_id: ROOT_ID,
            held: VecDeque::new(),
            max_held,
            to_close: Vec::new(),
            watcher,
            has_warned: false,
            are_known_by_name: config.is_overlay,
        };
        let root = host::open_root(config)?;
        let is_local = host::reports_changes(config, &root);
        nodes.add(ROOT_ID, (0, c""), place, (&root, &root.status()?), is_local)?;
        nodes.pin(ROOT_ID, root)?;
        Ok(nodes)
    }

    /// The directory and name at which a file was last seen.
    pub fn name_of(&self, id: u64) -> Result<(u64, CString)> {
        self.get(id).map(|node| (node.parent, node.name.clone()))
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

    /// The node of the file that was found as `name`.
    pub fn find(&self, (parent, name): (u64, &CStr), status: &Status, place: Place) -> Option<u64> {
        let id = match self.are_known_by_name {
            true => self.child(parent, name)?,
            false => *self.by_identity.get(&(status.identity, place))?,
        };
        self.all.get(&id)?.is(status).then_some(id)
    }

    /// Adds a node that holds no descriptor yet.
    pub fn add(
        &mut self,
        id: u64,
        (parent, name): (u64, &CStr),
        place: Place,
        (file, status): (&Held, &Status),
        is_local: bool,
    ) -> Result<()> {
        if self.all.len() == MAX_NODES {
            return Err(Errno::NFILE);
        }
        let watch = if status.kind == FileType::Directory { self.watch(id, file) } else { None };
        let node = Node {
            identity: status.identity,
            kind: status.kind,
            place,
            parent,
            name: name.into(),
            children: HashMap::default(),
            is_local,
            is_followed: watch.is_some() && is_local,
            lacks_default_acl: false,
            interest: Interest::default(),
            owner: Owner::default(),
            permissions_changed_during: 0,
            open_handles: 0,
            descriptors: Vec::new(),
            told: None,
            cached: None,
            has_stale_attributes: false,
            briefly_trusted_at: None,
            lookups: 0,
            file: None,
            is_pinned: false,
            is_known_by_name: self.are_known_by_name,
            watch,
        };
        self.by_identity.insert((node.identity, place), id);
        self.all.insert(id, node);
        Ok(())
    }

    /// This is done with the state locked, so that no event can come before its watch is known. The
    /// directory's file system has just answered, so the call does not block.
    fn watch(&mut self, id: u64, directory: &Held) -> Option<i32> {
        let added = self.watcher.add(directory.descriptor().ok()?.as_fd())?;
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

    /// Keeps `file` if the node has none, and it would save finding the file by name.
    pub fn offer(&mut self, id: u64, file: &Held) {
        if file.follows_renames()
            && !self.are_known_by_name
            && self.get(id).is_ok_and(|node| node.held().is_none())
        {
            self.keep(id, Arc::clone(file));
        }
    }

    pub fn keep(&mut self, id: u64, file: Held) {
        for _ in self.max_held..=self.held.len() {
            let oldest = self.held.pop_front().and_then(|oldest| self.all.get_mut(&oldest));
            self.to_close
                .extend(oldest.filter(|node| !node.is_pinned).and_then(|node| node.file.take()));
        }
        if let Some(node) = self.all.get_mut(&id).filter(|node| !node.is_pinned) {
            self.to_close.extend(node.file.replace(file));
            self.held.push_back(id);
        }
    }

    pub fn pin(&mut self, id: u64, file: Held) -> Result<()> {
        let node = self.get_mut(id)?;
        node.is_pinned = true;
        let replaced = node.file.replace(file);
        self.to_close.extend(replaced);
        Ok(())
    }

    pub fn unpin(&mut self, id: u64) {
        if let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT_ID) {
            node.is_pinned = false;
            self.to_close.extend(node.file.take());
        }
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
        let mut node = self.all.remove(&id)?;
        self.to_close.extend(node.file.take());
        let key = (node.identity, node.place);
        if self.by_identity.get(&key) == Some(&id) {
            self.by_identity.remove(&key);
        }
        if let Some(parent) = self.all.get_mut(&node.parent)
            && parent.children.get(&node.name) == Some(&id)
        {
            parent.children.remove(&node.name);
        }
        if let Some(watch) = node.watch {
            self.by_watch.remove(&watch);
            self.watcher.remove(watch);
        }
        Some(node)
    }

    /// Handles the removal of a watched directory, whose inode number may now be reused.
    pub fn end_watch(&mut self, watch: i32) {
        if let Some(node) = self.by_watch.remove(&watch).and_then(|id| self.all.get_mut(&id)) {
            node.watch = None;
            node.is_followed = false;
            self.by_identity.remove(&(node.identity, node.place));
        }
    }
}

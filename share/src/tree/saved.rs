//! What a saved guest knows of a share. The files themselves go on changing, so each is found again
//! by its name, under the current rules.

use std::collections::HashMap;
use std::ffi::CString;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use slipway_guest::replay::{Change, Kind};

use super::handles::Handle;
use super::locks::Lock;
use super::nodes::Stamp;
use super::{ROOT_ID, Tree};
use crate::Access;
use crate::host::locks::Mode;
use crate::host::{hold, reopen};
use crate::protocol::numbers::{OpenFlags, type_bits};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    last_id: u64,
    files: Vec<Known>,
    /// Each handle's number, node ID and open flags.
    handles: Vec<(u64, u64, u32)>,
    /// Keyed by handle. The first release did not save this field, so its writable handles are all
    /// stale after a restore.
    #[serde(default)]
    open_files: HashMap<u64, OpenFile>,
    #[serde(default)]
    has_long_setxattr: bool,
}

#[derive(Serialize, Deserialize)]
struct OpenFile {
    stamp: Stamp,
    flock: Mode,
    locks: Vec<Lock>,
}

#[derive(Serialize, Deserialize)]
struct Known {
    id: u64,
    parent: u64,
    name: CString,
    kind: u32,
    /// The inode number alone. The device number may change when the host restarts.
    inode: u64,
    lookups: u64,
    told: Option<Stamp>,
}

impl Tree<'_> {
    /// An overlay in the guest stores the IDs of the files that it has copied. After a reboot, they
    /// must not name other files.
    pub fn skip_ids_of_earlier_boots(&mut self) {
        let microseconds = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        self.nodes.skip_ids(microseconds as u64);
    }

    pub fn save(&mut self) -> Saved {
        let files = self.nodes.iter().map(|(id, node)| Known {
            id,
            parent: node.parent,
            name: node.name.clone(),
            kind: type_bits(node.kind),
            inode: node.identity.1,
            lookups: node.lookups,
            told: node.told,
        });
        let files = files.collect();
        let mut handles = Vec::new();
        let mut open_files = HashMap::new();
        for number in Vec::from_iter(self.handles.all.keys().copied()) {
            if let Ok((id, flags, open)) = self.save_handle(number) {
                handles.push((number, id, flags));
                open_files.insert(number, open);
            }
        }
        Saved {
            last_id: self.nodes.unused_id(),
            files,
            handles,
            open_files,
            has_long_setxattr: self.has_long_setxattr,
        }
    }

    /// Returns the handle's node ID, its open flags and the state of its file.
    fn save_handle(&mut self, number: u64) -> Result<(u64, u32, OpenFile)> {
        let file = self.handle(number)?;
        let stamp = Stamp::of(&self.on_host(|| file.status())?);
        let Handle { node, flock, access, .. } = *self.handle_entry(number)?;
        let locks = self.locks.held_on(node).iter().filter(|lock| lock.handle == number);
        Ok((node, access.0, OpenFile { stamp, flock, locks: locks.copied().collect() }))
    }

    /// Restores the saved nodes and handles. A file that cannot be found again is stale to the
    /// guest, as if it had been removed.
    pub fn restore(&mut self, mut saved: Saved) {
        // The guest may have listed the root.
        self.changes.omits_unknown_names = false;
        self.has_long_setxattr = saved.has_long_setxattr;
        self.nodes.skip_ids(saved.last_id);
        let _ = self.describe(ROOT_ID);
        let mut children: HashMap<u64, Vec<&Known>> = HashMap::new();
        saved.files.iter().for_each(|file| children.entry(file.parent).or_default().push(file));
        let mut directories = vec![ROOT_ID];
        let mut news = Vec::new();
        let mut found = 1;
        while let Some(directory) = directories.pop() {
            for file in children.remove(&directory).unwrap_or_default() {
                let Ok(has_changed) = self.find_again(file) else {
                    self.stale.add_dropped_name(directory, &file.name);
                    continue;
                };
                if has_changed {
                    self.mark_file_stale(file.id);
                }
                let path = if has_changed { self.nodes.path(directory, &file.name) } else { None };
                news.extend(path.map(|path| Change {
                    kind: Kind::Written,
                    path,
                    ..Change::lost()
                }));
                directories.push(file.id);
                found += 1;
            }
        }
        if found < saved.files.len() {
            news.push(Change::lost());
        }
        self.changes.outbox.keep_for_the_first_reader(news);
        self.mark_file_stale(ROOT_ID);
        // Reopen handles in their original order, which puts a database before its index.
        saved.handles.sort_unstable();
        for (number, id, flags) in saved.handles {
            if self.open_again(number, id, flags, saved.open_files.get(&number)).is_err() {
                self.release(number);
            }
        }
    }

    /// Finds a saved file again, and returns whether it has changed.
    fn find_again(&mut self, known: &Known) -> Result<bool> {
        let (directory, place) = self.locate(known.parent, &known.name)?;
        let (file, status) = self.on_host(|| hold(&directory, &known.name))?;
        let is_directory = status.kind == FileType::Directory;
        // The guest's mounts and working directories must outlast a fresh checkout.
        let is_same = is_directory || status.identity.1 == known.inode;
        if place.access == Access::Hidden || type_bits(status.kind) != known.kind || !is_same {
            return Err(Errno::STALE);
        }
        let is_local = is_directory && self.is_local(&file);
        self.nodes.add(known.id, (known.parent, &known.name), place, (&file, &status), is_local)?;
        self.nodes.offer(known.id, &file);
        self.nodes.rename(known.parent, &known.name, Some(known.id));
        // Called for its side effect: it records the file's owner.
        self.describe(known.id)?;
        let node = self.nodes.get_mut(known.id)?;
        node.lookups = known.lookups;
        node.told = known.told;
        Ok(known.told != Some(Stamp::of(&status)))
    }

    /// Reopens a saved handle. A program that writes or has locked a file assumes that the file is
    /// unchanged, and would write old pages into a newer file. So such a handle is restored, with
    /// its locks, only if the file is unchanged.
    fn open_again(
        &mut self,
        number: u64,
        id: u64,
        flags: u32,
        open: Option<&OpenFile>,
    ) -> Result<()> {
        let file = self.source(id)?;
        let flags = OpenFlags(flags).only_access();
        let node = self.nodes.get(id)?;
        let may_write = node.place.access == Access::Writable;
        if !matches!(node.kind, FileType::RegularFile | FileType::Directory)
            || flags.writes() && !may_write
        {
            return Err(Errno::ACCESS);
        }
        let (flock, locks) =
            open.map_or((Mode::Unlocked, &[][..]), |open| (open.flock, &open.locks));
        let only_reads = !flags.writes() && flock == Mode::Unlocked && locks.is_empty();
        if !only_reads
            && open.map(|open| open.stamp) != Some(Stamp::of(&self.on_host(|| file.status())?))
        {
            return Err(Errno::STALE);
        }
        self.make_room_for_a_handle()?;
        let opened = self.on_host(|| reopen(&file, flags.for_the_host()))?;
        self.add_handle_as(number, id, opened, flags)?;
        self.try_lock(Lock { handle: number, ..Lock::whole(flock) }, true)?;
        locks.iter().try_for_each(|lock| match lock.is_valid() {
            true => self.try_lock(Lock { handle: number, ..*lock }, false),
            false => Err(Errno::INVAL),
        })
    }
}

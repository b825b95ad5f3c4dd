//! Lists directories, and has the agent list those whose files a program looks up one by one.

use std::ffi::CStr;
use std::time::Duration;

use fuse_abi::linux::{FOPEN_CACHE_DIR, fuse_dirent, fuse_entry_out};
use rustix::fs::{FileType, OFlags};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::files::Opened;
use super::{ROOT_ID, Tree};
use crate::host::{Listed, reopen};
use crate::protocol::Entry;
use crate::protocol::numbers::{OpenFlags, TYPE_BITS, type_bits};
use crate::{Access, Use};

/// After this many lookups in a directory, one listing is likely to save many more.
const LOOKUPS_BEFORE_LISTING: u8 = 4;
/// A file that was looked up or listed longer ago than this counts as cold.
const WARM_TIME: Duration = Duration::from_secs(5);

fn record_bytes(name: &CStr, is_plus: bool) -> usize {
    let entry = if is_plus { size_of::<fuse_entry_out>() } else { 0 };
    (entry + size_of::<fuse_dirent>() + name.count_bytes()).next_multiple_of(8)
}

impl Tree<'_> {
    /// The agent's listing bypasses the guest's cached one, which would tell it no attributes.
    pub fn open_directory(&mut self, id: u64, is_agents: bool) -> Result<Opened> {
        self.changes.omits_unknown_names &= id != ROOT_ID;
        self.check_whole_path(id)?;
        self.make_room_for_a_handle()?;
        let directory = self.source(id)?;
        let opened = self.on_host(|| reopen(&directory, OFlags::RDONLY | OFlags::DIRECTORY))?;
        let status = self.on_host(|| opened.status())?;
        let keeps_cache = self.cache_option(id, &status)?;
        let options = FOPEN_CACHE_DIR | if is_agents { 0 } else { keeps_cache };
        Ok(Opened { handle: self.add_handle(id, opened, OpenFlags(0))?, options })
    }

    /// Returns the records of as many entries as fit in `room`. With `is_plus`, files are also
    /// looked up. Directories are not: each would take a watch, and may be a mount that hangs.
    pub fn list(
        &mut self,
        handle: u64,
        mut cookie: u64,
        room: usize,
        is_plus: bool,
    ) -> Result<Vec<u8>> {
        let directory = self.handle(handle)?;
        let id = self.handle_entry(handle)?.node;
        self.log_file(Use::Read, id)?;
        self.collect_events();
        let node = self.nodes.get_mut(id)?;
        node.interest.note_listing();
        let device = node.identity.0;
        let mut records = Vec::with_capacity(room);
        // An empty reply would end the listing, although only hidden entries were found so far.
        while records.is_empty() {
            let entries =
                self.on_host(|| directory.list(cookie, room / record_bytes(c"", is_plus)))?;
            let Some(last) = entries.last() else { break };
            cookie = last.cookie;
            for Listed { name, inode, kind, cookie } in &entries {
                let length = record_bytes(name, is_plus);
                if records.len() + length > room {
                    return Ok(records);
                } else if !matches!(name.to_bytes(), b"." | b"..")
                    && self.locate(id, name)?.1.access == Access::Hidden
                {
                    continue;
                }
                let end = records.len() + length;
                let mut mode = type_bits(*kind);
                if is_plus {
                    let found = (*kind != FileType::Directory)
                        .then(|| self.look_up(id, name).ok())
                        .flatten();
                    mode = found.map_or(mode, |entry| entry.attributes.mode & TYPE_BITS);
                    records.extend(found.unwrap_or_else(Entry::none).for_lookup());
                }
                // `fuse_dirent`, whose name has no fixed length.
                records.extend([self.inode_number((device, *inode)), *cookie].as_bytes());
                records.extend([name.count_bytes() as u32, mode >> 12].as_bytes());
                records.extend(name.to_bytes());
                records.resize(end, 0);
            }
        }
        Ok(records)
    }

    /// Whether the guest has nothing recent about a name.
    pub(super) fn is_cold(&self, parent: u64, name: &CStr) -> bool {
        let known = self.nodes.child(parent, name).and_then(|id| self.nodes.get(id).ok());
        known.is_none_or(|node| {
            node.briefly_trusted_at.is_some_and(|time| time.elapsed() > WARM_TIME)
        })
    }

    /// `git status` looks up each file before it lists the directory.
    pub(super) fn note_cold_lookup(&mut self, parent: u64, found: u64) {
        // A log of the files used must not gain the agent's, nor miss those served from the cache.
        let is_wanted = self.share.use_log.is_none()
            && self.nodes.get(found).is_ok_and(|node| node.kind != FileType::Directory);
        let Ok(directory) = self.nodes.get_mut(parent) else { return };
        let is_recent = directory.interest.listed_at.is_some_and(|time| time.elapsed() < WARM_TIME);
        if !is_wanted
            || is_recent
            || parent == ROOT_ID
            || directory.place.is_anyones
            || !directory.is_local
        {
            return;
        }
        directory.interest.cold_lookups += 1;
        if directory.interest.cold_lookups == LOOKUPS_BEFORE_LISTING {
            directory.interest.note_listing();
            if let Ok((above, name)) = self.nodes.name_of(parent)
                && let Some(path) = self.nodes.path(above, &name)
            {
                self.changes.outbox.prompt_to_list(path);
            }
        }
    }
}

//! Opens files and directories, and lists those.

use std::io::{self, IoSlice};

use fuse_backend_rs::api::filesystem::{DirEntry, Entry, OpenOptions, ROOT_ID, ZeroCopyReader};
use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom, Stat};
use rustix::io::{Errno, ReadWriteFlags, Result};

use crate::nodes::{Stamp, is_settled};
use crate::owners::{Owner, reopen};
use crate::tree::Tree;
use crate::{Access, MAX_MESSAGE_BYTES};

/// `FOPEN_NOFLUSH`, which the library lacks: closing the file needs no request of its own.
// SAFETY: the library only copies the bits into its reply.
pub const NO_FLUSH: OpenOptions = unsafe { OpenOptions::from_bits_unchecked(1 << 5) };

/// Of the guest's flags, those that the host's descriptor gets. Their values are the same everywhere.
pub fn host_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::ACCMODE | OFlags::TRUNC | OFlags::SYNC)
        | OFlags::CLOEXEC
}

/// The guest's cache would split a write at the end of a page, where another writer could get in.
pub fn append_option(flags: u32) -> OpenOptions {
    if flags & OFlags::APPEND.bits() == 0 { OpenOptions::empty() } else { OpenOptions::DIRECT_IO }
}

impl Tree {
    /// Whether the guest's cached contents of a file are still right.
    fn cache_option(&mut self, id: u64, stat: &Stat) -> Result<OpenOptions> {
        let is_settled = is_settled(stat);
        let stamp = is_settled.then(|| Stamp::of(stat));
        let before = std::mem::replace(&mut self.nodes.get_mut(id)?.cached, stamp);
        Ok(if is_settled && before == stamp {
            OpenOptions::KEEP_CACHE
        } else {
            OpenOptions::empty()
        })
    }

    pub fn open_file(
        &mut self,
        thread: i32,
        id: u64,
        asked: u32,
        disarms: bool,
    ) -> Result<(u64, OpenOptions)> {
        self.make_room_for_a_handle()?;
        let file = self.nodes.file(id)?;
        let flags = host_flags(asked);
        let stat = fs::fstat(&file)?;
        let node = self.nodes.get_mut(id)?;
        // A device or a pipe would be the host's.
        if node.kind != FileType::RegularFile {
            return Err(Errno::NXIO);
        }
        let is_stale =
            node.has_stale_attributes || node.told.is_some_and(|told| told != Stamp::of(&stat));
        let cause = self.first_misnamed(id).or(is_stale.then_some((id, 0)));
        self.retries.refuse_once(thread, id, cause)?;
        self.retries.end(thread);
        if flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
            self.writable(id)?;
            self.disarm(id)?;
            if disarms {
                self.drop_privileges(id)?;
            }
        }
        let opened = reopen(&file, flags)?;
        let mut options = self.cache_option(id, &stat)? | append_option(asked);
        // A file that is mounted by itself is not looked up again, so the guest has its old length.
        if is_stale {
            options |= OpenOptions::DIRECT_IO;
        }
        // The locks that are taken through it then end when it is released, a moment later.
        if !flags.intersects(OFlags::ACCMODE) && self.locks.held_on(id).is_empty() {
            options |= NO_FLUSH;
        }
        Ok((self.add_handle(id, opened)?, options))
    }

    pub fn drop_privileges(&mut self, id: u64) -> Result<()> {
        match std::mem::take(&mut self.nodes.get_mut(id)?.is_privileged) {
            true => self.change_owner(id, Owner::unprivileged),
            false => Ok(()),
        }
    }

    pub fn open_directory(&mut self, thread: i32, id: u64) -> Result<(u64, OpenOptions)> {
        self.changes.omits_unknown_names &= id != ROOT_ID;
        self.check_path(thread, id)?;
        self.retries.end(thread);
        self.make_room_for_a_handle()?;
        let file = self.nodes.file(id)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = reopen(&file, flags)?;
        let options = self.cache_option(id, &fs::fstat(&file)?)? | OpenOptions::CACHE_DIR;
        Ok((self.add_handle(id, opened)?, options))
    }

    /// At the end that the host knows, which another writer may have moved.
    pub fn append(
        &mut self,
        number: u64,
        data: &mut dyn ZeroCopyReader,
        size: usize,
    ) -> io::Result<usize> {
        let mut bytes = vec![0; size.min(MAX_MESSAGE_BYTES)];
        data.read_exact(&mut bytes)?;
        let file = self.writable_handle(number)?;
        Ok(rustix::io::pwritev2(file, &[IoSlice::new(&bytes)], 0, ReadWriteFlags::APPEND)?)
    }

    /// Offers entries to `add`, with `looks_up` each with its file, until that takes no more.
    pub fn list(
        &mut self,
        (number, offset): (u64, u64),
        looks_up: bool,
        add: &mut dyn FnMut(DirEntry, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        let directory = self.handle(number)?.try_clone()?;
        let id = self.handle_entry(number)?.node;
        let device = self.nodes.get(id)?.identity.0;
        fs::seek(&directory, SeekFrom::Start(offset))?;
        let mut buffer = Vec::with_capacity(8192);
        let mut entries = RawDir::new(&directory, buffer.spare_capacity_mut());
        while let Some(found) = entries.next().transpose()? {
            let name = found.file_name();
            if self.locate(id, name).is_ok_and(|(_, place)| place.access == Access::Hidden) {
                continue;
            }
            let entry = looks_up.then(|| self.look_up(id, name).ok()).flatten().unwrap_or_default();
            let listed = DirEntry {
                ino: self.inode_number(device, found.ino()),
                offset: found.next_entry_cookie(),
                type_: match found.file_type() {
                    FileType::Unknown => 0,
                    known => known.as_raw_mode() >> 12,
                },
                name: name.to_bytes(),
            };
            if !matches!(add(listed, entry), Ok(1..)) {
                self.nodes.forget(entry.inode, 1);
                break;
            }
        }
        Ok(())
    }
}

//! Opens regular files, and serves the requests on them that move no data through the guest.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::Arc;

use fuse_abi::linux::{
    FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, FOPEN_NOFLUSH, FUSE_OPEN_KILL_SUIDGID, fuse_attr,
    fuse_copy_file_range_in, fuse_create_in, fuse_fallocate_in, fuse_kstatfs, fuse_lseek_in,
};
use rustix::fs::{self, FileType, SeekFrom};
use rustix::io::{Errno, Result};
use zerocopy::FromZeros;

use super::names::NewFile;
use super::nodes::{Stamp, is_settled};
use super::{Caller, Tree};
use crate::Use;
use crate::host::{Held, Status, reopen};
use crate::protocol::Entry;
use crate::protocol::numbers::{OpenFlags, SEEK_DATA, SEEK_HOLE, kind_of};

/// Another attempt is needed only if the host creates and removes the file between two of the
/// server's calls.
const CREATE_ATTEMPTS: usize = 16;
/// The guest repeats a shorter copy, and can handle a signal in between.
const MAX_COPY_BYTES: u64 = 64 << 20;

pub struct Opened {
    pub handle: u64,
    /// `FOPEN_` flags.
    pub options: u32,
}

/// A file that is only written bypasses the guest's page cache, which saves a copy and a request
/// for each write. So does an append, which the cache would split at a page boundary, where another
/// writer could interleave.
fn direct_option(flags: OpenFlags) -> u32 {
    if flags.appends() || !flags.reads() { FOPEN_DIRECT_IO } else { 0 }
}

/// Checks permission by the mode alone, since a request carries neither capabilities nor
/// supplementary groups.
fn may_open(Caller { ids: (uid, gid), .. }: Caller, file: &fuse_attr, flags: OpenFlags) -> bool {
    let granted = match file {
        _ if uid == 0 => return true,
        file if file.uid == uid => file.mode >> 6,
        file if file.gid == gid => file.mode >> 3,
        file => file.mode,
    };
    let writes = flags.writes() || flags.truncates();
    (!flags.reads() || granted & 0o4 != 0) && (!writes || granted & 0o2 != 0)
}

impl Tree<'_> {
    /// Runs `open`, and notes whether the caller's kernel will retry it.
    pub fn open_for_caller<T>(&mut self, open: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let thread = self.caller.thread;
        let outcome = self.for_the_guest(open);
        self.retries.note_open(thread, &outcome);
        outcome
    }

    /// Whether the guest's cached contents of a file are still right.
    pub(super) fn cache_option(&mut self, id: u64, status: &Status) -> Result<u32> {
        // An overlay's directory has only the times of its upper layer.
        let is_merged = self.share.config.is_overlay && status.kind == FileType::Directory;
        let stamp = (is_settled(status) && !is_merged).then(|| Stamp::of(status));
        let before = std::mem::replace(&mut self.nodes.get_mut(id)?.cached, stamp);
        Ok(if stamp.is_some() && before == stamp { FOPEN_KEEP_CACHE } else { 0 })
    }

    pub fn open_file(&mut self, id: u64, flags: OpenFlags, disarms: bool) -> Result<Opened> {
        self.make_room_for_a_handle()?;
        let node = self.nodes.get(id)?;
        // Opening a device or a FIFO would give the guest access to the host's.
        if node.kind != FileType::RegularFile || node.owner.device.is_some() {
            return Err(Errno::NXIO);
        }
        self.check_unwatched_names(id);
        let file = self.source(id)?;
        let status = self.on_host(|| file.status())?;
        let node = self.nodes.get(id)?;
        let is_stale =
            node.has_stale_attributes || node.told.is_some_and(|told| told != Stamp::of(&status));
        let (thread, cause) =
            (self.caller.thread, self.first_misnamed(id).or(is_stale.then_some((id, 0))));
        self.retries.refuse_once(thread, id, cause)?;
        if flags.reads() && !flags.truncates() {
            self.log_file(Use::Read, id)?;
        }
        if flags.writes() || flags.truncates() {
            self.expect_change(id)?;
            self.log_file(if flags.truncates() { Use::Changed } else { Use::Edited }, id)?;
            self.disarm(id, &status)?;
            if disarms {
                self.drop_privileges(id)?;
            }
        }
        let opened = self.on_host(|| reopen(&file, flags.for_the_host()))?;
        let mut options = self.cache_option(id, &status)? | direct_option(flags);
        // A file that is mounted by itself is not looked up again, so the guest has its old length.
        if is_stale {
            options |= FOPEN_DIRECT_IO;
        }
        // Locks taken through this handle then end at its release.
        if !flags.writes() && self.locks.held_on(id).is_empty() {
            options |= FOPEN_NOFLUSH;
        }
        Ok(Opened { handle: self.add_handle(id, opened, flags)?, options })
    }

    fn create_and_open(
        &mut self,
        parent: u64,
        name: Option<&CStr>,
        asked: &fuse_create_in,
    ) -> Result<(Entry, Opened)> {
        let flags = OpenFlags(asked.flags);
        let new = NewFile::new(FileType::RegularFile, asked.mode, asked.umask);
        let open = |directory: &Held, mode: u32| {
            let file =
                Arc::clone(directory).create(name, flags.only_access().for_the_host(), mode)?;
            Ok((Arc::clone(&file), file))
        };
        let (entry, file) = self.create(parent, name, &new, open)?;
        // Such a file is filled and closed, as by `tar` or a package manager. Any lock on it ends
        // at the release.
        let is_only_filled = flags.is_exclusive() && !flags.reads();
        let options = direct_option(flags) | if is_only_filled { FOPEN_NOFLUSH } else { 0 };
        Ok((entry, Opened { handle: self.add_handle(entry.id, file, flags)?, options }))
    }

    pub fn create_unnamed_file(
        &mut self,
        parent: u64,
        asked: &fuse_create_in,
    ) -> Result<(Entry, Opened)> {
        self.make_room_for_a_handle()?;
        self.create_and_open(parent, None, asked)
    }

    /// Creates a file. The guest found no such name, but the host may have created it since.
    pub fn create_file(
        &mut self,
        (parent, name): (u64, &CStr),
        asked: &fuse_create_in,
    ) -> Result<(Entry, Opened)> {
        self.make_room_for_a_handle()?;
        for _ in 0..CREATE_ATTEMPTS {
            match self.create_and_open(parent, Some(name), asked) {
                Err(Errno::EXIST) if !OpenFlags(asked.flags).is_exclusive() => {}
                made => return made,
            }
            // `ESTALE` makes the guest repeat the lookup and check its user's permissions.
            if !self.retries.is_retrying(self.caller.thread) {
                break;
            }
            match self.look_up_to_open(parent, name) {
                Err(Errno::NOENT) => {}
                found => return self.open_in_place_of_a_new_file(found?, asked),
            }
        }
        Err(Errno::STALE)
    }

    /// Opens an existing file for a create request. Linux checks no permissions on a file that it
    /// believes is new, so they are checked here.
    fn open_in_place_of_a_new_file(
        &mut self,
        found: Entry,
        asked: &fuse_create_in,
    ) -> Result<(Entry, Opened)> {
        let flags = OpenFlags(asked.flags);
        let is_regular = kind_of(found.attributes.mode) == FileType::RegularFile;
        let opened = match is_regular && may_open(self.caller, &found.attributes, flags) {
            true => self.open_file(found.id, flags, asked.open_flags & FUSE_OPEN_KILL_SUIDGID != 0),
            false => Err(Errno::STALE),
        };
        let opened = opened.inspect_err(|_| self.nodes.forget(found.id, 1))?;
        // It may have been truncated.
        Ok((self.describe(found.id).unwrap_or(found), opened))
    }

    pub fn allocate(&mut self, asked: &fuse_fallocate_in) -> Result<()> {
        let file = self.writable_handle(asked.fh, false)?;
        self.on_host(|| file.allocate(asked.mode, asked.offset, asked.length))
    }

    /// Returns the number of bytes copied.
    pub fn copy(&mut self, asked: &fuse_copy_file_range_in) -> Result<usize> {
        let source = self.readable_handle(asked.fh_in)?;
        let target = self.writable_handle(asked.fh_out, false)?;
        let length = asked.len.min(MAX_COPY_BYTES) as usize;
        self.on_host(|| {
            source.copy_to(asked.off_in, target.descriptor()?.as_fd(), asked.off_out, length)
        })
    }

    pub fn seek(&mut self, asked: &fuse_lseek_in) -> Result<u64> {
        let position = match asked.whence {
            SEEK_DATA => SeekFrom::Data(asked.offset),
            SEEK_HOLE => SeekFrom::Hole(asked.offset),
            _ => return Err(Errno::INVAL),
        };
        let file = self.handle(asked.fh)?;
        self.on_host(|| fs::seek(file.descriptor()?, position))
    }

    pub fn free_space(&mut self, id: u64) -> Result<fuse_kstatfs> {
        let mut file = self.file(id)?;
        if file.descriptor().is_err() {
            file = self.file(self.nodes.get(id)?.parent)?;
        }
        // macOS's `fstatvfs` has only 32 bits for each count.
        let space = self.on_host(|| fs::fstatfs(file.descriptor()?))?;
        Ok(fuse_kstatfs {
            blocks: space.f_blocks,
            bfree: space.f_bfree,
            bavail: space.f_bavail,
            files: space.f_files,
            ffree: space.f_ffree,
            bsize: space.f_bsize as _,
            frsize: space.f_bsize as _,
            namelen: 255,
            ..FromZeros::new_zeroed()
        })
    }
}

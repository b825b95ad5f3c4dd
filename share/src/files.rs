//! Opens files and directories, and lists directories.

use std::ffi::CStr;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, FOPEN_IN_KILL_SUIDGID, stat64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, OpenOptions, ROOT_ID, ZeroCopyReader,
};
use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom, Stat};
use rustix::io::{Errno, ReadWriteFlags, Result};

use crate::host::{host_flags, reopen};
use crate::nodes::{Stamp, is_settled};
use crate::owners::Owner;
use crate::tree::Tree;
use crate::{Access, MAX_MESSAGE_BYTES, Use};

/// `FOPEN_NOFLUSH`, which the library lacks: closing the file needs no request of its own.
// SAFETY: the library only copies the bits into its reply.
pub const NO_FLUSH: OpenOptions = unsafe { OpenOptions::from_bits_unchecked(1 << 5) };
/// Another attempt is needed only if the host creates and removes the file between two of the
/// server's calls.
const CREATE_ATTEMPTS: usize = 16;

/// Appends bypass the guest's page cache, which would split a write at a page boundary and let
/// another writer interleave.
pub fn append_option(flags: u32) -> OpenOptions {
    if flags & OFlags::APPEND.bits() == 0 { OpenOptions::empty() } else { OpenOptions::DIRECT_IO }
}

/// Checks permission by the mode alone, since a request carries neither capabilities nor
/// supplementary groups.
fn may_open(caller: &Context, stat: &stat64, flags: OFlags) -> bool {
    let granted = match stat {
        _ if caller.uid == 0 => return true,
        stat if stat.st_uid == caller.uid => stat.st_mode >> 6,
        stat if stat.st_gid == caller.gid => stat.st_mode >> 3,
        stat => stat.st_mode,
    };
    let reads = flags & OFlags::ACCMODE != OFlags::WRONLY;
    let writes = flags.intersects(OFlags::ACCMODE | OFlags::TRUNC);
    (!reads || granted & libc::S_IROTH != 0) && (!writes || granted & libc::S_IWOTH != 0)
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
        // Opening a device or a FIFO would give the guest access to the host's.
        if node.kind != FileType::RegularFile {
            return Err(Errno::NXIO);
        }
        let is_stale =
            node.has_stale_attributes || node.told.is_some_and(|told| told != Stamp::of(&stat));
        let cause = self.first_misnamed(id).or(is_stale.then_some((id, 0)));
        self.retries.refuse_once(thread, id, cause)?;
        if flags & OFlags::ACCMODE != OFlags::WRONLY && !flags.contains(OFlags::TRUNC) {
            self.log_file(Use::Read, id)?;
        }
        if flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
            self.writable(id)?;
            let kind = if flags.contains(OFlags::TRUNC) { Use::Changed } else { Use::Edited };
            self.log_file(kind, id)?;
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
        // Locks taken through this handle then end at its release, a moment after the close.
        if !flags.intersects(OFlags::ACCMODE) && self.locks.held_on(id).is_empty() {
            options |= NO_FLUSH;
        }
        Ok((self.add_handle(id, opened)?, options))
    }

    /// Creates a file. The guest found no such name, but the host may have created it since.
    pub fn create_file(
        &mut self,
        caller: &Context,
        (parent, name): (u64, &CStr),
        asked: CreateIn,
    ) -> Result<(Entry, u64, OpenOptions)> {
        self.make_room_for_a_handle()?;
        let flags = host_flags(asked.flags) | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW;
        let open = |directory: &OwnedFd, mode| {
            let opened = fs::openat(directory, name, flags, mode)?;
            // The host may have removed its name already.
            Ok((reopen(&opened, OFlags::PATH | OFlags::CLOEXEC)?, opened))
        };
        let mode = libc::S_IFREG | asked.mode & 0o7777;
        for _ in 0..CREATE_ATTEMPTS {
            match self.create(caller, (parent, name), mode, open) {
                Err(Errno::EXIST) if asked.flags & OFlags::EXCL.bits() == 0 => {}
                made => {
                    let (entry, file) = made?;
                    let handle = self.add_handle(entry.inode, file)?;
                    return Ok((entry, handle, append_option(asked.flags)));
                }
            }
            // `ESTALE` makes the guest repeat the lookup and check its user's permissions.
            if !self.retries.is_retrying(caller.pid) {
                break;
            }
            match self.look_up(parent, name) {
                Err(Errno::NOENT) => {}
                found => return self.open_in_place_of_a_new_file(caller, found?, asked),
            }
        }
        Err(Errno::STALE)
    }

    /// Opens an existing file for a create request. Linux checks no permissions on a file that it
    /// believes is new, so they are checked here.
    fn open_in_place_of_a_new_file(
        &mut self,
        caller: &Context,
        found: Entry,
        asked: CreateIn,
    ) -> Result<(Entry, u64, OpenOptions)> {
        let (id, stat) = (found.inode, found.attr);
        self.retries.note_found(caller.pid, id);
        let is_regular = stat.st_mode & libc::S_IFMT == libc::S_IFREG;
        let disarms = asked.fuse_flags & FOPEN_IN_KILL_SUIDGID != 0;
        let opened = match is_regular && may_open(caller, &stat, host_flags(asked.flags)) {
            true => self.open_file(caller.pid, id, asked.flags, disarms),
            false => Err(Errno::STALE),
        };
        let (handle, options) = opened.inspect_err(|_| self.nodes.forget(id, 1))?;
        // It may have been truncated.
        Ok((self.describe(id).unwrap_or(found), handle, options))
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
        self.make_room_for_a_handle()?;
        let file = self.nodes.file(id)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = reopen(&file, flags)?;
        let options = self.cache_option(id, &fs::fstat(&file)?)? | OpenOptions::CACHE_DIR;
        Ok((self.add_handle(id, opened)?, options))
    }

    /// Appends at the file's end on the host, which another writer may have moved.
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

    /// Passes directory entries to `add` until it accepts no more. With `looks_up`, each entry is
    /// also looked up.
    pub fn list(
        &mut self,
        (number, offset): (u64, u64),
        looks_up: bool,
        add: &mut dyn FnMut(DirEntry, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        let directory = self.handle(number)?.try_clone()?;
        let id = self.handle_entry(number)?.node;
        self.log_file(Use::Read, id)?;
        let device = self.nodes.get(id)?.identity.0;
        fs::seek(&directory, SeekFrom::Start(offset))?;
        let mut buffer = Vec::with_capacity(8192);
        let mut entries = RawDir::new(&directory, buffer.spare_capacity_mut());
        while let Some(found) = entries.next().transpose()? {
            let name = found.file_name();
            if self.locate(id, name).is_ok_and(|(_, place)| place.access == Access::Hidden) {
                continue;
            }
            let entry = match looks_up {
                true => self.look_up(id, name).unwrap_or_default(),
                false => Entry::default(),
            };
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

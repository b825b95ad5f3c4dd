//! Implements the FUSE library's `FileSystem` trait for a tree.

use std::ffi::CStr;
use std::io::Result;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{
    CreateIn, FOPEN_IN_KILL_SUIDGID, LK_FLOCK, WRITE_KILL_PRIV, stat64, statvfs64,
};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileLock, FileSystem, FsOptions, GetxattrReply, ListxattrReply,
    OpenOptions, SetattrValid, ZeroCopyReader, ZeroCopyWriter,
};
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use slipway_guest::replay::{Intent, Query};

use crate::Use;
use crate::files::NO_FLUSH;
use crate::host::hold;
use crate::tree::Tree;
use crate::tree::handles::Handles;
use crate::tree::locks::{self, LAST_BYTE, Lock, Locks};
use crate::tree::stale::Stale;

pub struct Served(Mutex<Tree>);

fn intent(caller: &Context) -> Option<Intent> {
    Intent::of_group(caller.gid)
}

/// Replies with an attribute's bytes if they fit in `room`, or with their length if `room` is 0.
fn fitted<T>(bytes: Vec<u8>, room: u32, whole: fn(Vec<u8>) -> T, count: fn(u32) -> T) -> Result<T> {
    match room as usize {
        0 => Ok(count(bytes.len() as u32)),
        room if room < bytes.len() => Err(Errno::RANGE.into()),
        _ => Ok(whole(bytes)),
    }
}

fn checked(lock: FileLock, owner: u64, handle: u64) -> rustix::io::Result<Lock> {
    let FileLock { start: first, end: last, lock_type, pid } = lock;
    let lock = Lock { first, last, mode: locks::Mode::of_type(lock_type)?, owner, pid, handle };
    if first <= last && last <= LAST_BYTE { Ok(lock) } else { Err(Errno::INVAL) }
}

impl Served {
    pub fn new(tree: Tree) -> Self {
        Self(Mutex::new(tree))
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, work: impl FnOnce(&mut Tree) -> rustix::io::Result<T>) -> Result<T> {
        Ok(self.tree().for_the_guest(work)?)
    }

    fn open_for<T>(
        &self,
        caller: &Context,
        open: impl FnOnce(&mut Tree) -> rustix::io::Result<T>,
    ) -> Result<T> {
        self.change(|tree| {
            let outcome = open(tree);
            tree.retries.note_open(caller.pid, &outcome);
            outcome
        })
    }

    fn make(
        &self,
        caller: &Context,
        at: (u64, &CStr),
        mode: u32,
        make: impl Fn(&std::os::fd::OwnedFd, Mode) -> rustix::io::Result<()>,
    ) -> Result<Entry> {
        self.change(|tree| match intent(caller) {
            Some(Intent::Invalidate) => Err(Errno::PERM),
            Some(_) => tree.repeat_creation(at.0, at.1, mode),
            None => {
                let make_and_hold = |directory: &_, mode| {
                    make(directory, mode)?;
                    Ok((hold(directory, at.1)?, ()))
                };
                Ok(tree.create(caller, at, mode, make_and_hold)?.0)
            }
        })
    }

    fn remove(&self, caller: &Context, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        self.change(|tree| match intent(caller) {
            Some(_) => tree.repeat_removal(parent, name),
            None => tree.remove(parent, name, flags),
        })
    }
}

impl FileSystem for Served {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        self.destroy();
        Ok(FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::ATOMIC_O_TRUNC
            | FsOptions::AUTO_INVAL_DATA
            | FsOptions::BIG_WRITES
            | FsOptions::MAX_PAGES
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::POSIX_LOCKS
            | FsOptions::FLOCK_LOCKS
            | FsOptions::HANDLE_KILLPRIV_V2)
    }

    fn destroy(&self) {
        let mut tree = self.tree();
        tree.handles = Handles::new(tree.handles.max_descriptors);
        tree.nodes.clear();
        tree.locks = Locks::default();
        tree.stale = Stale::default();
    }

    fn lookup(&self, caller: &Context, parent: u64, name: &CStr) -> Result<Entry> {
        let mut tree = self.tree();
        if let Some(intent) = intent(caller) {
            return Ok(tree.look_back(intent, parent, name)?);
        }
        tree.check_path(caller.pid, parent)?;
        let found = tree.look_up(parent, name);
        if matches!(found, Ok(_) | Err(Errno::NOENT)) {
            tree.log_name(Use::LookedUp, parent, name)?;
        }
        let entry = found?;
        tree.retries.note_found(caller.pid, entry.inode);
        Ok(entry)
    }

    fn forget(&self, _: &Context, id: u64, count: u64) {
        self.tree().nodes.forget(id, count);
    }

    fn getattr(&self, _: &Context, id: u64, _: Option<u64>) -> Result<(stat64, Duration)> {
        Ok(self.tree().describe(id).map(|entry| (entry.attr, entry.attr_timeout))?)
    }

    fn setattr(
        &self,
        caller: &Context,
        id: u64,
        wanted: stat64,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        if intent(caller).is_none() {
            if let Some(handle) = handle {
                self.tree().handle(handle)?;
            }
            self.change(|tree| tree.set_attributes(id, &wanted, valid))?;
        }
        self.getattr(caller, id, None)
    }

    fn readlink(&self, caller: &Context, id: u64) -> Result<Vec<u8>> {
        self.tree().check_path(caller.pid, id)?;
        self.tree().log_file(Use::Read, id)?;
        Ok(fs::readlinkat(self.tree().nodes.file(id)?, c"", Vec::new())?.into_bytes())
    }

    fn symlink(&self, caller: &Context, target: &CStr, parent: u64, name: &CStr) -> Result<Entry> {
        self.make(caller, (parent, name), libc::S_IFLNK | 0o777, |directory, _| {
            fs::symlinkat(target, directory, name)
        })
    }

    fn mknod(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: u32,
    ) -> Result<Entry> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM.into());
        }
        if kind == FileType::Socket && intent(caller).is_none() {
            return self.change(|tree| tree.create_socket(caller, (parent, name), mode));
        }
        self.make(caller, (parent, name), mode, |directory, mode| {
            fs::mknodat(directory, name, kind, mode, 0)
        })
    }

    fn mkdir(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
    ) -> Result<Entry> {
        self.make(caller, (parent, name), libc::S_IFDIR | mode & 0o7777, |directory, mode| {
            fs::mkdirat(directory, name, mode)
        })
    }

    fn unlink(&self, caller: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.remove(caller, parent, name, AtFlags::empty())
    }

    fn rmdir(&self, caller: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.remove(caller, parent, name, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        new_parent: u64,
        new_name: &CStr,
        flags: u32,
    ) -> Result<()> {
        self.change(|tree| match intent(caller) {
            Some(_) => tree.repeat_rename((parent, name), (new_parent, new_name)),
            None => tree.rename((parent, name), (new_parent, new_name), flags),
        })
    }

    fn link(&self, _: &Context, id: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.change(|tree| tree.link(id, parent, name))
    }

    fn open(
        &self,
        caller: &Context,
        id: u64,
        flags: u32,
        fuse_flags: u32,
    ) -> Result<(Option<u64>, OpenOptions, Option<u32>)> {
        if intent(caller).is_some() {
            return Ok((None, NO_FLUSH, None));
        }
        let disarms = fuse_flags & FOPEN_IN_KILL_SUIDGID != 0;
        let (handle, options) =
            self.open_for(caller, |tree| tree.open_file(caller.pid, id, flags, disarms))?;
        Ok((Some(handle), options, None))
    }

    fn create(
        &self,
        caller: &Context,
        parent: u64,
        name: &CStr,
        asked: CreateIn,
    ) -> Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        let (entry, handle, options) =
            self.open_for(caller, |tree| tree.create_file(caller, (parent, name), asked))?;
        Ok((entry, Some(handle), options, None))
    }

    fn read(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        reply: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> Result<usize> {
        reply.write_from(self.tree().handle(handle)?, size as usize, offset)
    }

    fn write(
        &self,
        _: &Context,
        id: u64,
        handle: u64,
        data: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        is_from_a_mapping: bool,
        flags: u32,
        fuse_flags: u32,
    ) -> Result<usize> {
        self.tree().for_the_guest(|tree| {
            if fuse_flags & WRITE_KILL_PRIV != 0 {
                let _ = tree.drop_privileges(id);
            }
            match flags & OFlags::APPEND.bits() != 0 && !is_from_a_mapping {
                true => tree.append(handle, data, size as usize),
                false => data.read_to(tree.writable_handle(handle)?, size as usize, offset),
            }
        })
    }

    /// Closing any descriptor of a file ends the process's `fcntl` locks on it.
    fn flush(&self, _: &Context, id: u64, _: u64, owner: u64) -> Result<()> {
        self.tree().unlock_where(id, |lock| lock.owner == owner);
        Ok(())
    }

    fn getlk(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        owner: u64,
        lock: FileLock,
        _: u32,
    ) -> Result<FileLock> {
        let found = self.tree().test_lock(&checked(lock, owner, handle)?)?;
        let Lock { first, last, mode, pid, .. } =
            found.unwrap_or(Lock::whole(locks::Mode::Unlocked));
        Ok(FileLock { start: first, end: last, lock_type: mode.as_type(), pid })
    }

    fn setlk(
        &self,
        caller: &Context,
        _: u64,
        handle: u64,
        owner: u64,
        lock: FileLock,
        flags: u32,
    ) -> Result<()> {
        Ok(self.tree().lock(caller.pid, checked(lock, owner, handle)?, flags & LK_FLOCK != 0)?)
    }

    fn setlkw(
        &self,
        caller: &Context,
        id: u64,
        handle: u64,
        owner: u64,
        lock: FileLock,
        flags: u32,
    ) -> Result<()> {
        self.setlk(caller, id, handle, owner, lock, flags)
    }

    fn fsync(&self, _: &Context, _: u64, only_data: bool, handle: u64) -> Result<()> {
        let mut tree = self.tree();
        let file = tree.handle(handle)?;
        if only_data { file.sync_data() } else { file.sync_all() }
    }

    fn fallocate(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        self.change(|tree| fs::fallocate(tree.writable_handle(handle)?, mode, offset, length))
    }

    fn lseek(&self, _: &Context, _: u64, handle: u64, offset: u64, whence: u32) -> Result<u64> {
        let position = match whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL.into()),
        };
        Ok(fs::seek(self.tree().handle(handle)?, position)?)
    }

    fn release(
        &self,
        caller: &Context,
        id: u64,
        flags: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> Result<()> {
        self.releasedir(caller, id, flags, handle)
    }

    fn statfs(&self, _: &Context, id: u64) -> Result<statvfs64> {
        let file = self.tree().nodes.file(id)?;
        // SAFETY: all zeros is a valid value, and the call writes no more than that one value.
        let (result, space) = unsafe {
            let mut space: statvfs64 = std::mem::zeroed();
            (libc::fstatvfs64(file.as_raw_fd(), &raw mut space), space)
        };
        if result == 0 { Ok(space) } else { Err(std::io::Error::last_os_error()) }
    }

    fn setxattr(&self, _: &Context, id: u64, name: &CStr, value: &[u8], flags: u32) -> Result<()> {
        self.change(|tree| tree.set_extended_attribute(id, name, Some((value, flags))))
    }

    fn getxattr(&self, caller: &Context, id: u64, name: &CStr, room: u32) -> Result<GetxattrReply> {
        let value = match intent(caller).and_then(|_| Query::of_name(name.to_str().ok()?)) {
            Some(query) => self.tree().answer(query),
            None => self.tree().extended_attribute(id, name)?,
        };
        fitted(value, room, GetxattrReply::Value, GetxattrReply::Count)
    }

    fn listxattr(&self, _: &Context, id: u64, room: u32) -> Result<ListxattrReply> {
        let names = self.tree().extended_attribute_names(id)?;
        fitted(names, room, ListxattrReply::Names, ListxattrReply::Count)
    }

    fn removexattr(&self, _: &Context, id: u64, name: &CStr) -> Result<()> {
        self.change(|tree| tree.set_extended_attribute(id, name, None))
    }

    fn opendir(&self, caller: &Context, id: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        let mut tree = self.tree();
        let outcome = tree.open_directory(caller.pid, id);
        tree.retries.note_open(caller.pid, &outcome);
        let (handle, options) = outcome?;
        Ok((Some(handle), options))
    }

    fn readdir(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> Result<usize>,
    ) -> Result<()> {
        self.tree().list((handle, offset), false, &mut |listed, _| add(listed))
    }

    fn readdirplus(
        &self,
        _: &Context,
        _: u64,
        handle: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> Result<usize>,
    ) -> Result<()> {
        self.tree().list((handle, offset), true, add)
    }

    fn fsyncdir(&self, caller: &Context, id: u64, only_data: bool, handle: u64) -> Result<()> {
        self.fsync(caller, id, only_data, handle)
    }

    fn releasedir(&self, _: &Context, _: u64, _: u32, handle: u64) -> Result<()> {
        self.tree().for_the_guest(|tree| tree.close(handle));
        Ok(())
    }
}

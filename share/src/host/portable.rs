//! Any Unix, with only the calls that macOS has. A directory is held open. Any other file is held
//! by its directory and name, and is checked to be the same file whenever it is opened.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::stat::{FchmodatFlags, fchmodat};
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};
use sha2::{Digest, Sha256};

use super::system::status_at;
use super::{
    Descriptor, Held, HostFile, Identity, Listed, NO_ATTRIBUTE, Status, as_owner, host_mode,
};

/// macOS has no `O_TMPFILE`, so such a file has a name with this prefix until it is linked or closed.
const PLACEHOLDER_PREFIX: &str = ".slipway-unnamed-";
/// `FALLOC_FL_KEEP_SIZE`.
const KEEP_SIZE: u32 = 1;

pub fn is_placeholder_name(name: &CStr) -> bool {
    name.to_bytes().starts_with(PLACEHOLDER_PREFIX.as_bytes())
}

fn new_placeholder_name() -> String {
    format!("{PLACEHOLDER_PREFIX}{:08x}", fastrand::u32(..))
}

pub fn open_root(path: &Path) -> Result<Held> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = fs::open(path, flags, Mode::empty())?;
    let status = status_at(root.as_fd(), c"")?;
    Ok(Arc::new(File::new(&status, Some(root), None)))
}

/// A name in a directory.
struct Entry {
    directory: Arc<File>,
    name: CString,
    is_placeholder: AtomicBool,
}

impl Entry {
    fn directory(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.directory.descriptor()?.as_fd())
    }

    fn remove_if_placeholder(&self) {
        if self.is_placeholder.swap(false, Ordering::Relaxed) {
            let _ = <dyn HostFile>::remove(&*self.directory, &self.name, AtFlags::empty());
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.remove_if_placeholder();
    }
}

struct File {
    identity: Identity,
    kind: FileType,
    descriptor: Option<Descriptor>,
    /// Where the file was found. It may have been renamed since.
    entry: Option<Arc<Entry>>,
    /// An open directory's entries, in the order of their cookies.
    listing: Mutex<Option<Vec<Listed>>>,
}

impl File {
    fn new(status: &Status, descriptor: Option<OwnedFd>, entry: Option<Arc<Entry>>) -> Self {
        let descriptor = descriptor.map(Descriptor::new);
        Self {
            identity: status.identity,
            kind: status.kind,
            descriptor,
            entry,
            listing: Mutex::default(),
        }
    }

    fn with_descriptor(&self, descriptor: OwnedFd) -> Held {
        let mut descriptor = Descriptor::new(descriptor);
        // A duplicate shares the `O_APPEND` flag.
        if let Some(original) = &self.descriptor {
            descriptor.writing = Arc::clone(&original.writing);
        }
        Arc::new(Self {
            descriptor: Some(descriptor),
            entry: self.entry.clone().filter(|_| self.kind != FileType::Directory),
            listing: Mutex::default(),
            ..*self
        })
    }

    fn check_same(&self, found: Result<Status>) -> Result<Status> {
        match found {
            Ok(status) if (status.identity, status.kind) == (self.identity, self.kind) => {
                Ok(status)
            }
            Ok(_) | Err(Errno::NOENT) => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    /// The file's directory and name, if it still has that name.
    fn named(&self) -> Result<(BorrowedFd<'_>, &CStr)> {
        let entry = self.entry.as_ref().ok_or(Errno::STALE)?;
        self.check_same(<dyn HostFile>::status_of(&*entry.directory, &entry.name))?;
        Ok((entry.directory()?, &entry.name))
    }

    fn open_by_name(&self, flags: OFlags) -> Result<OwnedFd> {
        let entry = self.entry.as_ref().ok_or(Errno::STALE)?;
        // Opening a pipe or a device has effects of its own.
        if !matches!(self.kind, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::NOTSUP);
        }
        // The name may be another file's by now, so the open must neither truncate nor wait.
        let safe = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = match fs::openat(
            entry.directory()?,
            &*entry.name,
            (flags - OFlags::TRUNC) | safe,
            Mode::empty(),
        ) {
            Err(Errno::NOENT | Errno::LOOP) => return Err(Errno::STALE),
            opened => opened?,
        };
        self.check_same(status_at(opened.as_fd(), c""))?;
        Ok(opened)
    }

    /// Runs `work` on the file's descriptor, or on one that is opened for the purpose.
    fn while_open<T>(&self, work: impl FnOnce(BorrowedFd) -> Result<T>) -> Result<T> {
        match &self.descriptor {
            Some(descriptor) => work(descriptor.as_fd()),
            None => work(self.open_by_name(OFlags::RDONLY)?.as_fd()),
        }
    }

    /// A file that has lost its name can only be duplicated, with the access that it already has.
    fn duplicate(&self, flags: OFlags) -> Result<OwnedFd> {
        let descriptor = self.descriptor.as_ref().ok_or(Errno::STALE)?;
        let access = fs::fcntl_getfl(descriptor)? & OFlags::ACCMODE;
        if access != OFlags::RDWR && access != flags & OFlags::ACCMODE {
            return Err(Errno::STALE);
        }
        rustix::io::fcntl_dupfd_cloexec(descriptor, 0)
    }

    /// macOS has no cookies that are valid for another descriptor, so a name's hash serves as one.
    fn read_listing(&self) -> Result<Vec<Listed>> {
        let mut listing = Vec::new();
        for entry in Dir::read_from(self.descriptor()?)? {
            let entry = entry?;
            let name = entry.file_name();
            let cookie = match name.to_bytes() {
                b"." => 1,
                b".." => 2,
                bytes => {
                    3 + (Sha256::digest(bytes)
                        .first_chunk()
                        .map_or(0, |hash| u64::from_le_bytes(*hash))
                        >> 2)
                }
            };
            listing.push(Listed {
                name: name.into(),
                inode: entry.ino(),
                kind: entry.file_type(),
                cookie,
            });
        }
        listing.sort_unstable_by_key(|listed| listed.cookie);
        Ok(listing)
    }
}

impl HostFile for File {
    fn descriptor(&self) -> Result<&Descriptor> {
        self.descriptor.as_ref().ok_or(Errno::ACCESS)
    }

    fn follows_renames(&self) -> bool {
        self.kind == FileType::Directory && self.descriptor.is_some()
    }

    fn lasting(self: Arc<Self>, may_write: bool) -> Result<Held> {
        if self.follows_renames() {
            return Ok(self);
        } else if !may_write {
            return self.reopen(OFlags::RDONLY);
        }
        let open = |flags: OFlags| as_owner(&[&*self], || self.reopen(flags));
        open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)).or_else(|_| open(OFlags::WRONLY))
    }

    fn status(&self) -> Result<Status> {
        let mut status = match (&self.descriptor, &self.entry) {
            (Some(descriptor), _) => status_at(descriptor.as_fd(), c"")?,
            (None, Some(entry)) => {
                self.check_same(<dyn HostFile>::status_of(&*entry.directory, &entry.name))?
            }
            (None, None) => return Err(Errno::STALE),
        };
        if self.entry.as_ref().is_some_and(|entry| entry.is_placeholder.load(Ordering::Relaxed)) {
            status.links = status.links.saturating_sub(1);
        }
        Ok(status)
    }

    fn reopen(&self, flags: OFlags) -> Result<Held> {
        let opened = match self.kind {
            FileType::Directory => {
                fs::openat(self.descriptor()?, c".", flags | OFlags::CLOEXEC, Mode::empty())?
            }
            _ => match self.open_by_name(flags) {
                Err(Errno::STALE) => self.duplicate(flags)?,
                opened => opened?,
            },
        };
        if flags.contains(OFlags::TRUNC) {
            match flags & OFlags::ACCMODE == OFlags::RDONLY {
                true => fs::ftruncate(self.open_by_name(OFlags::WRONLY)?, 0)?,
                false => fs::ftruncate(&opened, 0)?,
            }
        }
        Ok(self.with_descriptor(opened))
    }

    fn set_mode(&self, mode: u32) -> Result<()> {
        if let Some(descriptor) = &self.descriptor {
            return fs::fchmod(descriptor, host_mode(mode));
        }
        let (directory, name) = self.named()?;
        let mode = nix::sys::stat::Mode::from_bits_retain(mode as _);
        fchmodat(directory, name, mode, FchmodatFlags::NoFollowSymlink)
            .map_err(|error| Errno::from_raw_os_error(error as i32))
    }

    fn set_times(&self, times: &Timestamps) -> Result<()> {
        if let Some(descriptor) = &self.descriptor {
            return fs::futimens(descriptor, times);
        }
        let (directory, name) = self.named()?;
        fs::utimensat(directory, name, times, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn read_link(&self) -> Result<CString> {
        let (directory, name) = self.named()?;
        fs::readlinkat(directory, name, Vec::new())
    }

    fn link_into(&self, new_directory: BorrowedFd, new_name: &CStr) -> Result<()> {
        let (directory, name) = self.named()?;
        fs::linkat(directory, name, new_directory, new_name, AtFlags::empty())?;
        self.entry.iter().for_each(|entry| entry.remove_if_placeholder());
        Ok(())
    }

    fn read_attribute(&self, name: &CStr, value: &mut [u8]) -> Result<usize> {
        // These are Linux's ACLs, which macOS does not have.
        if name.to_bytes().starts_with(b"system.") {
            return Err(NO_ATTRIBUTE);
        }
        self.while_open(|file| fs::fgetxattr(file, name, value))
    }

    fn list_attributes(&self, names: &mut [u8]) -> Result<usize> {
        match self.while_open(|file| fs::flistxattr(file, names)) {
            Err(Errno::NOTSUP) => Ok(0),
            length => length,
        }
    }

    fn write_attribute(&self, name: &CStr, value: Option<(&[u8], XattrFlags)>) -> Result<()> {
        self.while_open(|file| match value {
            Some((value, flags)) => fs::fsetxattr(file, name, value, flags),
            None => fs::fremovexattr(file, name),
        })
    }

    /// Reserves no space: APFS copies on write, so a later write could fail regardless.
    fn allocate(&self, mode: u32, offset: u64, length: u64) -> Result<()> {
        let end = offset.checked_add(length).ok_or(Errno::FBIG)?;
        match mode {
            0 if self.status()?.size < end => fs::ftruncate(self.descriptor()?, end),
            0 | KEEP_SIZE => Ok(()),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// The guest's kernel then reads and writes the data itself.
    fn copy_to(&self, _: u64, _: BorrowedFd, _: u64, _: usize) -> Result<usize> {
        Err(Errno::NOSYS)
    }

    fn child(self: Arc<Self>, name: &CStr) -> Result<(Held, Status)> {
        let status = status_at(self.descriptor()?.as_fd(), name)?;
        let entry = Entry { directory: self, name: name.into(), is_placeholder: false.into() };
        let child = Self::new(&status, None, Some(Arc::new(entry)));
        // A directory that cannot be opened still has attributes to show.
        if status.kind == FileType::Directory
            && let Ok(opened) = as_owner(&[&child], || child.open_by_name(OFlags::RDONLY))
        {
            return Ok((child.with_descriptor(opened), status));
        }
        Ok((Arc::new(child), status))
    }

    fn create(self: Arc<Self>, name: Option<&CStr>, flags: OFlags, mode: u32) -> Result<Held> {
        let is_placeholder = name.is_none();
        let name = match name {
            Some(name) => name.into(),
            None => CString::new(new_placeholder_name()).map_err(|_| Errno::INVAL)?,
        };
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let opened = fs::openat(self.descriptor()?, &*name, flags, host_mode(mode))?;
        let entry =
            Arc::new(Entry { directory: self, name, is_placeholder: is_placeholder.into() });
        let status = status_at(opened.as_fd(), c"")?;
        Ok(Arc::new(Self::new(&status, Some(opened), Some(entry))))
    }

    /// `bind` takes a whole path, in which the guest could replace a directory with a link. So the
    /// socket is bound in `scratch`, and then moved.
    fn bind(&self, name: &CStr, mode: u32, scratch: &Path) -> Result<Option<OwnedFd>> {
        let path = scratch.join(format!("{:06x}", fastrand::u32(..1 << 24)));
        let address = SocketAddr::from_pathname(&path).map_err(|_| Errno::NAMETOOLONG)?;
        let socket = UnixListener::bind_addr(&address).map_err(super::errno_of)?;
        socket.set_nonblocking(true).map_err(super::errno_of)?;
        let moved = fs::chmod(&path, host_mode(mode)).and_then(|()| {
            fs::renameat_with(fs::CWD, &path, self.descriptor()?, name, RenameFlags::NOREPLACE)
        });
        if let Err(error) = moved {
            let _ = fs::unlink(&path);
            return Err(if error == Errno::XDEV { Errno::OPNOTSUPP } else { error });
        }
        Ok(Some(socket.into()))
    }

    fn list(&self, cookie: u64, count: usize) -> Result<Vec<Listed>> {
        let mut known = self.listing.lock();
        let listing = match known.take().filter(|_| cookie != 0) {
            Some(listing) => listing,
            None => as_owner(&[self], || self.read_listing())?,
        };
        let start = listing.partition_point(|listed| listed.cookie <= cookie);
        Ok(known.insert(listing)[start..].iter().take(count.max(1)).cloned().collect())
    }
}

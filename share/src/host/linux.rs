//! Linux: a file is held by an `O_PATH` descriptor, and reached through `/proc`.

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{
    self, AtFlags, FallocateFlags, FileType, Mode, OFlags, RawDir, SeekFrom, StatxFlags,
    StatxTimestamp, Timespec, Timestamps, XattrFlags,
};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Descriptor, Held, HostFile, Listed, Status, host_mode};

pub const NO_ATTRIBUTE: Errno = Errno::NODATA;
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
/// The size of a directory entry with a short name, and with the longest.
const TYPICAL_ENTRY_BYTES: usize = 32;
const MAX_ENTRY_BYTES: usize = 1056;

/// An empty name means `directory` itself, which may then be any file.
pub fn status_at(directory: BorrowedFd, name: &CStr) -> Result<Status> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    let found = fs::statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
    let time =
        |time: StatxTimestamp| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() };
    let has_birth_time = found.stx_mask & StatxFlags::BTIME.bits() != 0;
    Ok(Status {
        identity: (fs::makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino),
        kind: FileType::from_raw_mode(found.stx_mode.into()),
        mode: u32::from(found.stx_mode) & 0o7777,
        links: found.stx_nlink,
        uid: found.stx_uid,
        gid: found.stx_gid,
        size: found.stx_size,
        blocks: found.stx_blocks,
        block_size: found.stx_blksize,
        device: (found.stx_rdev_major, found.stx_rdev_minor),
        accessed: time(found.stx_atime),
        modified: time(found.stx_mtime),
        changed: time(found.stx_ctime),
        born: has_birth_time.then(|| time(found.stx_btime)),
    })
}

pub fn is_local(file: impl AsFd) -> bool {
    fs::fstatfs(file).is_ok_and(|found| LOCAL_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}

pub fn make_pipe(directory: BorrowedFd, name: &CStr, mode: u32) -> Result<()> {
    fs::mkfifoat(directory, name, host_mode(mode))
}

/// Linux always flushes the drive's write cache.
pub fn sync(file: impl AsFd, only_data: bool, _flushes_drive: bool) -> Result<()> {
    if only_data { fs::fdatasync(file) } else { fs::fsync(file) }
}

pub fn open_root(path: &Path) -> Result<Held> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(File::held(fs::open(path, flags, Mode::empty())?, false))
}

/// A path that resolves to exactly `file`. If `file` is a symbolic link, it is not followed.
fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

struct File {
    descriptor: Descriptor,
    /// The descriptor is not `O_PATH`, so calls can skip the slow path through `/proc`.
    is_open: bool,
}

impl File {
    fn held(descriptor: OwnedFd, is_open: bool) -> Held {
        Arc::new(Self { descriptor: Descriptor::new(descriptor), is_open })
    }

    fn path(&self) -> String {
        path_of(&self.descriptor)
    }
}

impl HostFile for File {
    fn descriptor(&self) -> Result<&Descriptor> {
        Ok(&self.descriptor)
    }

    fn follows_renames(&self) -> bool {
        true
    }

    fn lasting(self: Arc<Self>, _may_write: bool) -> Result<Held> {
        if !self.is_open {
            return Ok(self);
        }
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self::held(fs::open(self.path(), flags, Mode::empty())?, false))
    }

    fn status(&self) -> Result<Status> {
        status_at(self.descriptor.as_fd(), c"")
    }

    fn reopen(&self, flags: OFlags) -> Result<Held> {
        Ok(Self::held(fs::open(self.path(), flags | OFlags::CLOEXEC, Mode::empty())?, true))
    }

    fn set_mode(&self, mode: u32) -> Result<()> {
        match self.is_open {
            true => fs::fchmod(&self.descriptor, host_mode(mode)),
            false => fs::chmod(self.path(), host_mode(mode)),
        }
    }

    fn set_times(&self, times: &Timestamps) -> Result<()> {
        match self.is_open {
            true => fs::futimens(&self.descriptor, times),
            false => fs::utimensat(fs::CWD, self.path(), times, AtFlags::empty()),
        }
    }

    fn read_link(&self) -> Result<CString> {
        fs::readlinkat(&self.descriptor, c"", Vec::new())
    }

    fn link_into(&self, directory: BorrowedFd, name: &CStr) -> Result<()> {
        fs::linkat(fs::CWD, self.path(), directory, name, AtFlags::SYMLINK_FOLLOW)
    }

    fn read_attribute(&self, name: &CStr, value: &mut [u8]) -> Result<usize> {
        match self.is_open {
            true => fs::fgetxattr(&self.descriptor, name, value),
            false => fs::getxattr(self.path(), name, value),
        }
    }

    fn list_attributes(&self, names: &mut [u8]) -> Result<usize> {
        match self.is_open {
            true => fs::flistxattr(&self.descriptor, names),
            false => fs::listxattr(self.path(), names),
        }
    }

    fn write_attribute(&self, name: &CStr, value: Option<(&[u8], XattrFlags)>) -> Result<()> {
        match (value, self.is_open) {
            (Some((value, flags)), true) => fs::fsetxattr(&self.descriptor, name, value, flags),
            (Some((value, flags)), false) => fs::setxattr(self.path(), name, value, flags),
            (None, true) => fs::fremovexattr(&self.descriptor, name),
            (None, false) => fs::removexattr(self.path(), name),
        }
    }

    fn allocate(&self, mode: u32, offset: u64, length: u64) -> Result<()> {
        fs::fallocate(&self.descriptor, FallocateFlags::from_bits_retain(mode), offset, length)
    }

    fn copy_to(
        &self,
        mut from: u64,
        target: BorrowedFd,
        mut to: u64,
        length: usize,
    ) -> Result<usize> {
        fs::copy_file_range(&self.descriptor, Some(&mut from), target, Some(&mut to), length)
    }

    fn child(self: Arc<Self>, name: &CStr) -> Result<(Held, Status)> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let child = Self::held(fs::openat(&self.descriptor, name, flags, Mode::empty())?, false);
        let status = child.status()?;
        Ok((child, status))
    }

    fn create(self: Arc<Self>, name: Option<&CStr>, flags: OFlags, mode: u32) -> Result<Held> {
        let (name, creation) = match name {
            Some(name) => (name, OFlags::CREATE | OFlags::EXCL),
            None => (c".", OFlags::TMPFILE),
        };
        let flags = flags | creation | OFlags::CLOEXEC;
        Ok(Self::held(fs::openat(&self.descriptor, name, flags, host_mode(mode))?, true))
    }

    /// If the name is too long for a socket address, only creates the file. Programs in the guest
    /// can still use that.
    fn bind(&self, name: &CStr, mode: u32, _scratch: &Path) -> Result<Option<OwnedFd>> {
        let path = Path::new(&self.path()).join(OsStr::from_bytes(name.to_bytes()));
        let Ok(address) = SocketAddrUnix::new(path) else {
            fs::mknodat(&self.descriptor, name, FileType::Socket, host_mode(mode), 0)?;
            return Ok(None);
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // The file gets the socket's mode.
        fs::fchmod(&socket, host_mode(mode))?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => Err(Errno::EXIST),
            bound => bound.map(|()| Some(socket)),
        }
    }

    fn list(&self, cookie: u64, count: usize) -> Result<Vec<Listed>> {
        fs::seek(&self.descriptor, SeekFrom::Start(cookie))?;
        let mut buffer = Vec::with_capacity(MAX_ENTRY_BYTES.max(count * TYPICAL_ENTRY_BYTES));
        let mut entries = RawDir::new(&self.descriptor, buffer.spare_capacity_mut());
        let mut listed = Vec::new();
        while let Some(entry) = entries.next().transpose()? {
            listed.push(Listed {
                name: entry.file_name().into(),
                inode: entry.ino(),
                kind: entry.file_type(),
                cookie: entry.next_entry_cookie(),
            });
            if entries.is_buffer_empty() {
                break;
            }
        }
        Ok(listed)
    }
}

//! Every system call on a share's files. None follows a symbolic link, and any may block for as
//! long as the file system does.
//!
//! `linux` is the fast implementation. `portable` uses only what macOS has, and is tested on Linux.

#[cfg(target_os = "macos")]
mod darwin;
#[cfg(target_os = "linux")]
mod linux;
pub mod locks;
mod portable;

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

#[cfg(target_os = "macos")]
use self::darwin as system;
#[cfg(target_os = "linux")]
use self::linux as system;
pub use self::portable::is_placeholder_name;
pub use self::system::{NO_ATTRIBUTE, sync};
use crate::Config;

/// Linux's limit for the value of an extended attribute, and for a list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// Device and inode number.
pub type Identity = (u64, u64);

#[derive(Clone, Copy)]
pub struct Status {
    pub identity: Identity,
    pub kind: FileType,
    /// Without the file's type.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub blocks: u64,
    pub block_size: u32,
    /// The major and minor number of a device node.
    pub device: (u32, u32),
    pub accessed: Timespec,
    pub modified: Timespec,
    pub changed: Timespec,
    pub born: Option<Timespec>,
}

/// Distinguishes a file from a later one that reuses its inode number.
pub type Generation = (i64, i64);

impl Status {
    /// macOS moves a file's birth time when its modification time is set, but APFS never reuses an
    /// inode number.
    pub fn generation(&self) -> Generation {
        let born = self.born.filter(|_| cfg!(target_os = "linux")).unwrap_or_default();
        (born.tv_sec, born.tv_nsec)
    }
}

#[derive(Clone)]
pub struct Listed {
    pub name: CString,
    pub inode: u64,
    pub kind: FileType,
    /// The position after this entry. It stays valid while the directory changes.
    pub cookie: u64,
}

/// An open descriptor.
pub struct Descriptor {
    file: OwnedFd,
    /// The guest chooses `O_APPEND` for each write, and it must not apply to another.
    writing: Arc<Mutex<()>>,
}

impl Descriptor {
    fn new(file: OwnedFd) -> Self {
        Self { file, writing: Arc::default() }
    }

    /// Runs `write`, whose data goes to the end of the file if `appends` is set.
    pub fn write_with<T>(
        &self,
        appends: bool,
        write: impl FnOnce(BorrowedFd) -> io::Result<T>,
    ) -> io::Result<T> {
        let _turn = self.writing.lock();
        if !appends {
            return write(self.as_fd());
        }
        fs::fcntl_setfl(self, OFlags::APPEND)?;
        let outcome = write(self.as_fd());
        fs::fcntl_setfl(self, OFlags::empty())?;
        outcome
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub type Held = Arc<dyn HostFile>;

/// A file of any type, which need not be open for reading or writing.
pub trait HostFile: Send + Sync {
    /// Available for a directory, and for the result of `create` or `reopen`.
    fn descriptor(&self) -> Result<&Descriptor>;

    /// Whether this value follows its file through a rename, and can then still be reopened.
    fn follows_renames(&self) -> bool;

    /// A value whose file stays available after its name is removed.
    fn lasting(self: Arc<Self>, may_write: bool) -> Result<Held>;

    fn status(&self) -> Result<Status>;

    fn reopen(&self, flags: OFlags) -> Result<Held>;

    fn set_mode(&self, mode: u32) -> Result<()>;

    fn set_times(&self, times: &Timestamps) -> Result<()>;

    fn read_link(&self) -> Result<CString>;

    fn link_into(&self, directory: BorrowedFd, name: &CStr) -> Result<()>;

    /// Returns the length of the value.
    fn read_attribute(&self, name: &CStr, value: &mut [u8]) -> Result<usize>;

    /// Returns the length of the names, each of which ends with a zero.
    fn list_attributes(&self, names: &mut [u8]) -> Result<usize>;

    /// Removes the attribute if `value` is `None`.
    fn write_attribute(&self, name: &CStr, value: Option<(&[u8], XattrFlags)>) -> Result<()>;

    /// `mode` has the flags of Linux's `fallocate`.
    fn allocate(&self, mode: u32, offset: u64, length: u64) -> Result<()>;

    /// Copies from this open file to another without reading the data.
    fn copy_to(&self, from: u64, target: BorrowedFd, to: u64, length: usize) -> Result<usize>;

    /// Finds `name` in this directory.
    fn child(self: Arc<Self>, name: &CStr) -> Result<(Held, Status)>;

    /// Creates and opens a regular file in this directory. Without a name, it is removed when it is
    /// closed.
    fn create(self: Arc<Self>, name: Option<&CStr>, flags: OFlags, mode: u32) -> Result<Held>;

    /// Creates a Unix socket in this directory, and returns it if it could be bound. `scratch` is a
    /// private directory with a short path.
    fn bind(&self, name: &CStr, mode: u32, scratch: &Path) -> Result<Option<OwnedFd>>;

    /// The entries of this open directory that follow `cookie`: about `count` of them, and none
    /// only at the end.
    fn list(&self, cookie: u64, count: usize) -> Result<Vec<Listed>>;
}

impl dyn HostFile + '_ {
    /// `None` if the file lacks the attribute, or can have none.
    pub fn attribute(&self, name: &CStr) -> Result<Option<Vec<u8>>> {
        match read_whole(|value| self.read_attribute(name, value)) {
            Ok(value) => Ok(Some(value)),
            Err(NO_ATTRIBUTE | Errno::NOTSUP) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn attribute_names(&self) -> Result<Vec<u8>> {
        read_whole(|names| self.list_attributes(names))
    }

    pub fn status_of(&self, name: &CStr) -> Result<Status> {
        let directory = self.descriptor()?.as_fd();
        as_owner(&[self], || system::status_at(directory, name))
    }

    pub fn make_directory(&self, name: &CStr, mode: u32) -> Result<()> {
        fs::mkdirat(self.descriptor()?, name, host_mode(mode))
    }

    pub fn make_pipe(&self, name: &CStr, mode: u32) -> Result<()> {
        system::make_pipe(self.descriptor()?.as_fd(), name, mode)
    }

    pub fn make_link(&self, name: &CStr, target: &CStr) -> Result<()> {
        fs::symlinkat(target, self.descriptor()?, name)
    }

    pub fn remove(&self, name: &CStr, flags: AtFlags) -> Result<()> {
        as_owner(&[self], || fs::unlinkat(self.descriptor()?, name, flags))
    }
}

/// Tries a small buffer first, because the kernel allocates as much as it is offered.
fn read_whole(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut small = [0; 256];
    match read(&mut small) {
        Err(Errno::RANGE) => {}
        length => return Ok(small[..length?].into()),
    }
    let mut large = vec![0; MAX_ATTRIBUTE_BYTES];
    let length = read(&mut large)?;
    large.truncate(length);
    Ok(large)
}

pub fn open_root(config: &Config) -> Result<Held> {
    #[cfg(target_os = "linux")]
    if !config.is_portable() {
        return linux::open_root(&config.root);
    }
    portable::open_root(&config.root)
}

/// Whether the watcher sees every change in a directory.
pub fn reports_changes(config: &Config, directory: &Held) -> bool {
    !config.is_overlay && directory.descriptor().is_ok_and(system::is_local)
}

/// Finds `name` in a directory, whatever the directory's mode.
pub fn hold(directory: &Held, name: &CStr) -> Result<(Held, Status)> {
    as_owner(&[&**directory], || Arc::clone(directory).child(name))
}

/// Opens `file` with new flags, whatever its mode.
pub fn reopen(file: &Held, flags: OFlags) -> Result<Held> {
    as_owner(&[&**file], || file.reopen(flags))
}

/// Runs `work`. If access is denied, retries with the owner's permissions on `files` temporarily
/// widened. The guest has already checked the permissions of its user, who may be root.
pub fn as_owner<T>(files: &[&dyn HostFile], work: impl Fn() -> Result<T>) -> Result<T> {
    // One thread must not take another's widened mode for the file's own.
    static WIDENING: ReentrantMutex<()> = ReentrantMutex::new(());
    match work() {
        Err(Errno::ACCESS) => {}
        other => return other,
    }
    let _turn = WIDENING.lock();
    let mut widened = Vec::new();
    for file in files {
        let Ok(Status { kind, mode, .. }) = file.status() else { continue };
        let needed = match kind {
            FileType::Directory => 0o700,
            // Restoring a set-ID bit could arm a file that the guest has rewritten meanwhile.
            FileType::RegularFile if mode & 0o6000 == 0 => 0o600,
            _ => 0,
        };
        if mode & needed != needed && file.set_mode(mode | needed).is_ok() {
            widened.push((file, mode, mode | needed));
        }
    }
    let result = work();
    for (file, mode, widened_mode) in widened {
        // Another request may have set a new mode.
        if file.status().ok().is_none_or(|status| status.mode == widened_mode) {
            let _ = file.set_mode(mode);
        }
    }
    result
}

fn host_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as _)
}

/// The error of a call that was made through the C library.
fn last_error() -> Errno {
    errno_of(io::Error::last_os_error())
}

pub fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

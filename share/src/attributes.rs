//! Changes a file's owner, mode, size and times, and keeps its extended attributes.

use std::ffi::CStr;

use fuse_backend_rs::abi::fuse_abi::stat64;
use fuse_backend_rs::api::filesystem::SetattrValid as Valid;
use rustix::fs::{self, AtFlags, FileType, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

use crate::host::{as_owner, path_of, reopen};
use crate::owners::{self, Owner};
use crate::tree::Tree;

/// Linux's limit for a value, and for a list of names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// Only `user.` attributes belong to the guest. The host's kernel would act on other namespaces.
fn is_the_guests(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.eq_ignore_ascii_case(owners::ATTRIBUTE.as_bytes())
}

impl Tree {
    pub fn set_attributes(&mut self, id: u64, wanted: &stat64, valid: Valid) -> Result<()> {
        let file = self.writable(id)?;
        let kind = self.nodes.get(id)?.kind;
        if valid.intersects(Valid::MODE | Valid::UID | Valid::GID | Valid::KILL_SUIDGID) {
            self.change_owner(id, |old| {
                let pick = |which, new, old| if valid.contains(which) { new } else { old };
                let kept =
                    if valid.contains(Valid::KILL_SUIDGID) { old.unprivileged() } else { old };
                Owner {
                    uid: pick(Valid::UID, wanted.st_uid, old.uid),
                    gid: pick(Valid::GID, wanted.st_gid, old.gid),
                    mode: pick(Valid::MODE, wanted.st_mode & 0o7777, kept.mode),
                }
            })?;
        }
        if valid.contains(Valid::SIZE) {
            if kind != FileType::RegularFile {
                return Err(Errno::INVAL);
            }
            self.disarm(id)?;
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            let opened = reopen(&file, flags)?;
            fs::ftruncate(opened, wanted.st_size as u64)?;
        }
        if valid.intersects(Valid::ATIME | Valid::MTIME) {
            let time = |given, now, tv_sec, tv_nsec| match valid {
                _ if valid.contains(now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                _ if valid.contains(given) => Timespec { tv_sec, tv_nsec },
                _ => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            };
            let stat64 { st_atime, st_atime_nsec, st_mtime, st_mtime_nsec, .. } = *wanted;
            let times = Timestamps {
                last_access: time(Valid::ATIME, Valid::ATIME_NOW, st_atime, st_atime_nsec),
                last_modification: time(Valid::MTIME, Valid::MTIME_NOW, st_mtime, st_mtime_nsec),
            };
            fs::utimensat(fs::CWD, path_of(&file), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    pub fn change_owner(&mut self, id: u64, change: impl FnOnce(Owner) -> Owner) -> Result<()> {
        let file = self.writable(id)?;
        let stat = fs::fstat(&file)?;
        let place = self.nodes.get(id)?.place;
        let old = self.owners.of(&file, &stat, place);
        self.owners.change(&file, &stat, place, old, change(old))
    }

    /// Clears a host file's set-user-ID and set-group-ID bits before the guest writes to it.
    pub fn disarm(&mut self, id: u64) -> Result<()> {
        let bits = owners::privileged_bits(FileType::RegularFile);
        match fs::fstat(self.nodes.file(id)?)?.st_mode & bits {
            0 => Ok(()),
            _ => self.change_owner(id, |owner| owner),
        }
    }

    pub fn extended_attribute(&mut self, id: u64, name: &CStr) -> Result<Vec<u8>> {
        if !is_the_guests(name.to_bytes()) {
            let is_acl = name.to_bytes().starts_with(b"system.");
            return Err(if is_acl { Errno::OPNOTSUPP } else { Errno::NODATA });
        }
        let file = self.nodes.file(id)?;
        as_owner(&[&file], || {
            let mut value = vec![0; MAX_ATTRIBUTE_BYTES];
            let length = fs::getxattr(path_of(&file), name, &mut value[..])?;
            value.truncate(length);
            Ok(value)
        })
    }

    pub fn extended_attribute_names(&mut self, id: u64) -> Result<Vec<u8>> {
        let file = self.nodes.file(id)?;
        let mut names = vec![0; MAX_ATTRIBUTE_BYTES];
        let length = fs::listxattr(path_of(&file), &mut names[..])?;
        let shown = names[..length].split(|byte| *byte == 0).filter(|name| is_the_guests(name));
        Ok(shown.flat_map(|name| name.iter().copied().chain([0])).collect())
    }

    /// Sets an attribute to a value with flags, or removes it if `value` is `None`.
    pub fn set_extended_attribute(
        &mut self,
        id: u64,
        name: &CStr,
        value: Option<(&[u8], u32)>,
    ) -> Result<()> {
        let file = self.writable(id)?;
        if !is_the_guests(name.to_bytes()) {
            return Err(Errno::OPNOTSUPP);
        }
        as_owner(&[&file], || match value {
            Some((value, flags)) => {
                fs::setxattr(path_of(&file), name, value, XattrFlags::from_bits_truncate(flags))
            }
            None => fs::removexattr(path_of(&file), name),
        })
    }
}

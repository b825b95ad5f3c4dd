//! Changes a file's attributes, and keeps its extended attributes.

use std::ffi::{CStr, CString};

use fuse_abi::linux::{
    FATTR_ATIME, FATTR_ATIME_NOW, FATTR_FH, FATTR_GID, FATTR_KILL_SUIDGID, FATTR_MODE, FATTR_MTIME,
    FATTR_MTIME_NOW, FATTR_SIZE, FATTR_UID, fuse_setattr_in,
};
use rustix::fs::{self, FileType, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

use super::Tree;
use super::permissions::AclKind;
use crate::host::{NO_ATTRIBUTE, as_owner, reopen};
use crate::owners::Owner;

/// The server's own attributes have this prefix. So do the guest's `trusted.` ones, which overlayfs
/// needs. The host's kernel would act on any other namespace than `user.`.
const PREFIX: &[u8] = b"user.slipway.";
const TRUSTED: &[u8] = b"trusted.";

fn is_reserved(name: &[u8]) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// The host's name for one of the guest's attributes, other than an ACL.
fn stored_name(name: &CStr) -> Option<CString> {
    match name.to_bytes() {
        bytes if bytes.starts_with(TRUSTED) => CString::new([PREFIX, bytes].concat()).ok(),
        bytes => (bytes.starts_with(b"user.") && !is_reserved(bytes)).then(|| name.into()),
    }
}

fn acl_kind(name: &CStr) -> Option<AclKind> {
    AclKind::ALL.into_iter().find(|kind| kind.name() == name)
}

/// The guest's name for one of the host's attributes.
fn shown_name(stored: &[u8], is_root: bool) -> Option<&[u8]> {
    let is_acl =
        |kind: &AclKind| [kind.name(), kind.stored_name()].map(CStr::to_bytes).contains(&stored);
    if let Some(kind) = AclKind::ALL.into_iter().find(is_acl) {
        return Some(kind.name().to_bytes());
    }
    match stored.strip_prefix(PREFIX) {
        Some(name) => (is_root && name.starts_with(TRUSTED)).then_some(name),
        None => (stored.starts_with(b"user.") && !is_reserved(stored)).then_some(stored),
    }
}

impl Tree<'_> {
    pub fn set_attributes(&mut self, id: u64, wanted: &fuse_setattr_in) -> Result<()> {
        let has = |flags: u32| wanted.valid & flags != 0;
        let handle = has(FATTR_FH).then(|| self.handle(wanted.fh)).transpose()?;
        let file = self.writable(id)?;
        if has(FATTR_MODE | FATTR_UID | FATTR_GID | FATTR_KILL_SUIDGID) {
            self.change_owner(id, |old| {
                let pick = |flag: u32, new: u32, old: u32| if has(flag) { new } else { old };
                let kept = if has(FATTR_KILL_SUIDGID) { old.unprivileged() } else { old };
                Owner {
                    uid: pick(FATTR_UID, wanted.uid, old.uid),
                    gid: pick(FATTR_GID, wanted.gid, old.gid),
                    mode: pick(FATTR_MODE, wanted.mode & 0o7777, kept.mode),
                    ..old
                }
            })?;
        }
        if has(FATTR_SIZE) {
            let node = self.nodes.get(id)?;
            if node.kind != FileType::RegularFile || node.owner.device.is_some() {
                return Err(Errno::INVAL);
            }
            let status = self.status(id)?;
            self.disarm(id, &status)?;
            let opened = match handle {
                Some(_) if self.handle_entry(wanted.fh)?.access.writes() => {
                    self.writable_handle(wanted.fh, false)?
                }
                _ => {
                    let source = self.source(id)?;
                    self.on_host(|| reopen(&source, OFlags::WRONLY))?
                }
            };
            self.on_host(move || fs::ftruncate(opened.descriptor()?, wanted.size))?;
        }
        if has(FATTR_ATIME | FATTR_MTIME) {
            let time =
                |given: u32, now: u32, seconds: u64, nanoseconds: u32| match (has(now), has(given))
                {
                    (true, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                    (false, true) => {
                        Timespec { tv_sec: seconds as i64, tv_nsec: nanoseconds.into() }
                    }
                    (false, false) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                };
            let times = Timestamps {
                last_access: time(FATTR_ATIME, FATTR_ATIME_NOW, wanted.atime, wanted.atimensec),
                last_modification: time(
                    FATTR_MTIME,
                    FATTR_MTIME_NOW,
                    wanted.mtime,
                    wanted.mtimensec,
                ),
            };
            self.on_host(|| file.set_times(&times))?;
        }
        Ok(())
    }

    pub fn extended_attribute(&mut self, id: u64, name: &CStr) -> Result<Vec<u8>> {
        if let Some(kind) = acl_kind(name) {
            return self.acl(id, kind)?.ok_or(NO_ATTRIBUTE);
        }
        let name = stored_name(name).ok_or(NO_ATTRIBUTE)?;
        let file = self.file(id)?;
        self.on_host(|| as_owner(&[&*file], || file.attribute(&name)))?.ok_or(NO_ATTRIBUTE)
    }

    pub fn extended_attribute_names(&mut self, id: u64) -> Result<Vec<u8>> {
        let file = self.file(id)?;
        let stored = self.on_host(|| as_owner(&[&*file], || file.attribute_names()))?;
        let is_root = self.caller.ids.0 == 0;
        let mut shown: Vec<&[u8]> =
            stored.split(|byte| *byte == 0).filter_map(|name| shown_name(name, is_root)).collect();
        shown.sort_unstable();
        shown.dedup();
        Ok(shown.into_iter().flat_map(|name| name.iter().copied().chain([0])).collect())
    }

    /// Sets an attribute, or removes it if `value` is `None`.
    pub fn set_extended_attribute(
        &mut self,
        id: u64,
        name: &CStr,
        value: Option<(&[u8], XattrFlags)>,
        clears_group_id: bool,
    ) -> Result<()> {
        if let Some(kind) = acl_kind(name) {
            return self.set_acl(id, kind, value.map(|(bytes, _)| bytes), clears_group_id);
        }
        let file = self.writable(id)?;
        let name = stored_name(name).ok_or(Errno::OPNOTSUPP)?;
        self.on_host(|| as_owner(&[&*file], || file.write_attribute(&name, value)))
    }
}

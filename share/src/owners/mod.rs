//! Who owns a file and what it is, as the guest sees it.
//!
//! On the host every file that the guest creates belongs to the user, is never set-user-ID, and is
//! never a device. What the guest asked for is kept in an extended attribute, or in a log for a
//! file that can have none.

pub mod acl;
mod log;
mod record;

use std::ffi::CStr;
use std::io;

use parking_lot::Mutex;
use rustix::fs::{FileType, XattrFlags};
use rustix::io::Result;
use rustix::process::{getegid, geteuid};

use self::log::Log;
use self::record::Record;
use crate::Config;
use crate::host::{HostFile, Status, as_owner};
use crate::protocol::numbers::{SET_GROUP_ID, SET_USER_ID};

/// Holds a [`Record`].
const ATTRIBUTE: &CStr = c"user.slipway.owner";
const GROUP_BITS: u32 = 0o070;
/// The host's mode of the empty file that stands for a device node.
pub const STAND_IN_MODE: u32 = 0o600;

/// A user ID and a group ID.
pub type Ids = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Device {
    /// The type bits of its mode.
    pub kind: u32,
    pub number: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// Without the file's type.
    pub mode: u32,
    /// Set if the guest has given the file an ACL: the permissions of the file's group. The mode's
    /// group bits are then the ACL's mask.
    pub acl_group: Option<u32>,
    pub device: Option<Device>,
}

impl Owner {
    /// Clears the set-ID bits, as a write or a change of owner does.
    pub fn unprivileged(self) -> Self {
        let group = if self.mode & 0o010 == 0 { 0 } else { SET_GROUP_ID };
        Self { mode: self.mode & !(SET_USER_ID | group), ..self }
    }

    /// The host's group never gets the mask of an ACL, which the host does not have.
    fn mode_on_the_host(&self, kind: FileType) -> u32 {
        if self.device.is_some() {
            return STAND_IN_MODE;
        }
        let withheld = self.acl_group.map_or(0, |group| GROUP_BITS & !(group << 3));
        self.mode & !withheld & !privileged_bits(kind)
    }

    /// The parts that the host's file does not show.
    fn record(&self, kind: FileType, natural: Ids) -> Record {
        let mask = self.acl_group.map_or(0, |_| GROUP_BITS);
        let kept = if self.device.is_some() { 0o7777 } else { privileged_bits(kind) | mask };
        Record {
            ids: Some((self.uid, self.gid)).filter(|ids| *ids != natural),
            bits: self.mode & kept,
            acl_group: self.acl_group,
            device: self.device,
        }
    }
}

/// The bits of a mode that would lend the user's rights to whoever runs the file.
pub fn privileged_bits(kind: FileType) -> u32 {
    if kind == FileType::Directory { SET_USER_ID } else { SET_USER_ID | SET_GROUP_ID }
}

pub struct Owners {
    pub on_host: Ids,
    pub in_guest: Ids,
    log: Mutex<Log>,
}

impl Owners {
    pub fn open(config: &Config) -> io::Result<Self> {
        Ok(Self {
            on_host: (geteuid().as_raw(), getegid().as_raw()),
            in_guest: config.owner,
            log: Mutex::new(Log::open(config.owner_log.as_deref())?),
        })
    }

    /// The owner of a file that has no record. The guest sees `user` in place of the host's user.
    pub fn natural(&self, status: &Status, user: Ids) -> Owner {
        Owner {
            uid: if status.uid == self.on_host.0 { user.0 } else { status.uid },
            gid: if status.gid == self.on_host.1 { user.1 } else { status.gid },
            mode: status.mode,
            ..Owner::default()
        }
    }

    pub fn of(&self, file: &dyn HostFile, status: &Status, user: Ids) -> Owner {
        let natural = self.natural(status, user);
        let logged = self.log.lock().get(status);
        let Some(record) = logged.or_else(|| read_record(file, status)) else { return natural };
        let (uid, gid) = record.ids.unwrap_or((natural.uid, natural.gid));
        let device =
            record.device.filter(|_| status.kind == FileType::RegularFile && status.size == 0);
        let mut mode = status.mode | record.bits & privileged_bits(status.kind);
        // If the group's bits are not those that the guest left, the host has set a new mask.
        if record
            .acl_group
            .is_some_and(|group| status.mode & GROUP_BITS == record.bits & group << 3)
        {
            mode |= record.bits & GROUP_BITS;
        }
        let mode = if device.is_some() { record.bits } else { mode };
        Owner { uid, gid, mode, acl_group: record.acl_group, device }
    }

    pub fn is_logged(&self, inode: u64) -> bool {
        self.log.lock().contains(inode)
    }

    /// Call when a file is deleted, or a new one may have reused its inode number.
    pub fn forget(&self, inode: u64) {
        self.log.lock().remove(inode);
    }

    pub fn change(
        &self,
        (file, status): (&dyn HostFile, &Status),
        user: Ids,
        old: Owner,
        new: Owner,
    ) -> Result<()> {
        let kind = status.kind;
        let mode = new.mode_on_the_host(kind);
        if mode != status.mode && kind != FileType::Symlink {
            file.set_mode(mode)?;
        }
        let natural = self.natural(status, user);
        let record = new.record(kind, (natural.uid, natural.gid));
        // An attribute can be read only while the file can.
        let is_readable = mode & 0o400 != 0;
        let is_unchanged = record == old.record(kind, (natural.uid, natural.gid));
        if is_unchanged && is_readable && status.mode & privileged_bits(kind) == 0 {
            return Ok(());
        }
        let is_needed = record != Record::default();
        let text = record.to_string();
        let value = is_needed.then_some((text.as_bytes(), XattrFlags::empty()));
        let is_stored = has_attributes(kind)
            && as_owner(&[file], || file.write_attribute(ATTRIBUTE, value)).is_ok();
        let mut log = self.log.lock();
        if is_needed && !(is_stored && is_readable) {
            log.insert(status, record);
        } else {
            log.remove(status.identity.1);
        }
        Ok(())
    }
}

/// Linux allows `user.` attributes only on these.
pub fn has_attributes(kind: FileType) -> bool {
    matches!(kind, FileType::RegularFile | FileType::Directory)
}

fn read_record(file: &dyn HostFile, status: &Status) -> Option<Record> {
    if !has_attributes(status.kind) {
        return None;
    }
    let mut text = [0; 96];
    let length = file.read_attribute(ATTRIBUTE, &mut text).ok()?;
    Record::parse(str::from_utf8(&text[..length]).ok()?)
}

//! Who owns a file, as the guest sees it.
//!
//! On the host every file that the guest creates belongs to the user and is never set-user-ID. The
//! owner and mode that the guest asked for are kept in an extended attribute, or in memory for a
//! file that can have none.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, Stat, XattrFlags};
use rustix::io::Result;
use rustix::process::{getegid, geteuid};

use crate::host::{Identity, as_owner, identity, kind, path_of};
use crate::rules::Place;

/// Holds `UID:GID:BITS`, the last in octal. Stored files depend on this form.
pub const ATTRIBUTE: &str = "user.slipway.owner";
/// At this limit, all owners that are kept in memory are forgotten.
const MAX_IN_MEMORY: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// Without the file's type.
    pub mode: u32,
}

impl Owner {
    /// Clears the set-ID bits, as a write or a change of owner does.
    pub fn unprivileged(self) -> Self {
        let group = if self.mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
        Self { mode: self.mode & !(libc::S_ISUID | group), ..self }
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(text).ok()?.split(':');
        let mut next = |radix| u32::from_str_radix(fields.next()?, radix).ok();
        Some(Self { uid: next(10)?, gid: next(10)?, mode: next(8)? })
    }
}

/// The bits of a mode that would lend the user's rights to whoever runs the file.
pub fn privileged_bits(kind: FileType) -> u32 {
    if kind == FileType::Directory { libc::S_ISUID } else { libc::S_ISUID | libc::S_ISGID }
}

pub struct Owners {
    on_host: (u32, u32),
    in_guest: (u32, u32),
    /// The user and group of the current request.
    pub caller: (u32, u32),
    in_memory: HashMap<Identity, Owner>,
}

impl Owners {
    pub fn new(in_guest: (u32, u32)) -> Self {
        let on_host = (geteuid().as_raw(), getegid().as_raw());
        Self { on_host, in_guest, caller: in_guest, in_memory: HashMap::new() }
    }

    /// The default owner, for a file whose owner the guest has never changed.
    pub fn natural(&self, stat: &Stat, place: Place) -> Owner {
        let (uid, gid) = if place.is_anyones { self.caller } else { self.in_guest };
        Owner {
            uid: if stat.st_uid == self.on_host.0 { uid } else { stat.st_uid },
            gid: if stat.st_gid == self.on_host.1 { gid } else { stat.st_gid },
            mode: stat.st_mode & 0o7777,
        }
    }

    pub fn of(&self, file: &OwnedFd, stat: &Stat, place: Place) -> Owner {
        let natural = self.natural(stat, place);
        let mut text = [0; 32];
        let stored = self.in_memory.get(&identity(stat)).copied().or_else(|| {
            let length = fs::getxattr(path_of(file), ATTRIBUTE, &mut text[..]).ok()?;
            Owner::parse(&text[..length])
        });
        stored.map_or(natural, |stored| Owner {
            mode: natural.mode | stored.mode & privileged_bits(kind(stat)),
            ..stored
        })
    }

    /// Call for a new file, which may reuse the inode number of a deleted one.
    pub fn forget(&mut self, stat: &Stat) {
        self.in_memory.remove(&identity(stat));
    }

    pub fn change(
        &mut self,
        file: &OwnedFd,
        stat: &Stat,
        place: Place,
        old: Owner,
        new: Owner,
    ) -> Result<()> {
        let path = path_of(file);
        let bits = privileged_bits(kind(stat));
        if new.mode & !bits != stat.st_mode & 0o7777 && kind(stat) != FileType::Symlink {
            fs::chmod(&path, Mode::from_raw_mode(new.mode & !bits))?;
        }
        let record = |owner: Owner| Owner { mode: owner.mode & bits, ..owner };
        // An attribute can be read only while the file can.
        let is_readable = new.mode & libc::S_IRUSR != 0;
        if record(old) == record(new) && is_readable && stat.st_mode & bits == 0 {
            return Ok(());
        }
        let is_natural = record(new) == Owner { mode: 0, ..self.natural(stat, place) };
        let text = format!("{}:{}:{:o}", new.uid, new.gid, record(new).mode);
        let stored = as_owner(&[file], || match is_natural {
            true => fs::removexattr(&path, ATTRIBUTE),
            false => fs::setxattr(&path, ATTRIBUTE, text.as_bytes(), XattrFlags::empty()),
        });
        self.forget(stat);
        if !is_natural && (stored.is_err() || !is_readable) {
            if self.in_memory.len() == MAX_IN_MEMORY {
                self.in_memory.clear();
            }
            self.in_memory.insert(identity(stat), record(new));
        }
        Ok(())
    }
}

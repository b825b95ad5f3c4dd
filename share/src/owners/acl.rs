//! POSIX access control lists, in the form of Linux's `system.posix_acl_*` attributes.

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Ids;

const VERSION: [u8; 4] = 2_u32.to_le_bytes();
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Entry {
    tag: u16,
    permissions: u16,
    id: u32,
}

#[derive(Clone)]
pub struct Acl(Vec<Entry>);

impl Acl {
    pub fn parse(value: &[u8]) -> Result<Self> {
        let entries = value.strip_prefix(&VERSION).ok_or(Errno::INVAL)?;
        let entries =
            entries.chunks(size_of::<Entry>()).map(|entry| Entry::read_from_bytes(entry).ok());
        let acl = Self(entries.collect::<Option<_>>().ok_or(Errno::INVAL)?);
        let is_whole =
            [OWNER, OWNING_GROUP, OTHERS].iter().all(|tag| acl.permissions(*tag).is_some());
        if is_whole { Ok(acl) } else { Err(Errno::INVAL) }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&VERSION, self.0.as_bytes()].concat()
    }

    fn permissions(&self, tag: u16) -> Option<u32> {
        let entry = self.0.iter().find(|entry| entry.tag == tag)?;
        Some(u32::from(entry.permissions) & 0o7)
    }

    /// The permissions of the file's group, or `None` if a mode can express the whole list.
    pub fn group_under_mask(&self) -> Option<u32> {
        self.permissions(MASK).and(self.permissions(OWNING_GROUP))
    }

    /// The entries that a mode's three digits stand for, each with its shift.
    fn tags_in_mode(&self) -> [(u16, u32); 3] {
        let group = if self.permissions(MASK).is_some() { MASK } else { OWNING_GROUP };
        [(OWNER, 6), (group, 3), (OTHERS, 0)]
    }

    pub fn mode(&self) -> u32 {
        let digit = |(tag, shift): (u16, u32)| self.permissions(tag).unwrap_or(0) << shift;
        self.tags_in_mode().map(digit).iter().sum()
    }

    /// The list after a `chmod`.
    pub fn with_mode(mut self, mode: u32) -> Self {
        for (tag, shift) in self.tags_in_mode() {
            for entry in self.0.iter_mut().filter(|entry| entry.tag == tag) {
                entry.permissions = (mode >> shift & 0o7) as u16;
            }
        }
        self
    }

    /// Makes the entries for one user and group apply to another.
    pub fn translated(mut self, from: Ids, to: Ids) -> Self {
        for entry in &mut self.0 {
            match entry.tag {
                NAMED_USER if entry.id == from.0 => entry.id = to.0,
                NAMED_GROUP if entry.id == from.1 => entry.id = to.1,
                _ => {}
            }
        }
        self
    }
}

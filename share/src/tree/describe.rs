//! What the guest is told about a file, and for how long it may trust that.

use std::time::{Duration, Instant};

use fuse_abi::linux::fuse_attr;
use rustix::fs::FileType;
use rustix::io::Result;

use super::nodes::Stamp;
use super::{ROOT_ID, Tree};
use crate::host::{self, Held, Status};
use crate::owners::{Ids, Owner};
use crate::protocol::Entry;
use crate::protocol::numbers::{join_device, type_bits};
use crate::rules::Place;

/// The guest's cache timeouts: long if each change is known at once, and short otherwise.
pub const TRUST_IF_FOLLOWED: Duration = Duration::from_secs(300);
const TRUST_OTHERWISE: Duration = Duration::from_secs(1);

/// A file, as it was a moment ago.
pub struct Found {
    pub file: Held,
    pub status: Status,
    pub owner: Owner,
}

impl Tree<'_> {
    /// Whom the guest sees in place of the host's user.
    pub(super) fn user_in(&self, place: Place) -> Ids {
        if place.is_anyones { self.caller.ids } else { self.share.owners.in_guest }
    }

    pub(super) fn examine(&mut self, file: Held, place: Place) -> Result<Found> {
        let (owners, user) = (&self.share.owners, self.user_in(place));
        self.on_host(|| {
            let status = file.status()?;
            Ok(Found { owner: owners.of(&*file, &status, user), file, status })
        })
    }

    pub(super) fn examine_node(&mut self, id: u64) -> Result<Found> {
        let file = self.file(id)?;
        self.examine(file, self.nodes.get(id)?.place)
    }

    pub(super) fn status(&mut self, id: u64) -> Result<Status> {
        let file = self.file(id)?;
        self.on_host(|| file.status())
    }

    pub fn describe(&mut self, id: u64) -> Result<Entry> {
        let found = self.examine_node(id)?;
        self.tell(id, &found)
    }

    /// The guest sees one device, so files on other host devices get remapped inode numbers.
    pub(super) fn inode_number(&self, (device, number): host::Identity) -> u64 {
        let root = self.nodes.get(ROOT_ID).map_or(device, |root| root.identity.0);
        number ^ (device ^ root).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48 << 48
    }

    /// Whether each change of this file would reach the guest at once.
    pub(super) fn is_followed(&self, id: u64, status: &Status) -> bool {
        let Ok(node) = self.nodes.get(id) else { return false };
        self.changes.outbox.has_reader()
            && (id == ROOT_ID || self.nodes.get(node.parent).is_ok_and(|parent| parent.is_followed))
            && match node.kind {
                FileType::Directory => node.is_followed,
                // A write is reported only to the directory through which it went.
                _ => status.links == 1,
            }
    }

    pub(super) fn tell(&mut self, id: u64, Found { status, owner, .. }: &Found) -> Result<Entry> {
        let is_followed = self.is_followed(id, status);
        // Another thread has applied a change since the file was examined. It may be of this file.
        let is_in_doubt = self.changes.applied != self.changes_seen;
        let trust = match is_followed {
            _ if is_in_doubt => Duration::ZERO,
            true => TRUST_IF_FOLLOWED,
            false => TRUST_OTHERWISE,
        };
        let attributes = fuse_attr {
            ino: self.inode_number(status.identity),
            size: status.size,
            blocks: status.blocks,
            atime: status.accessed.tv_sec as u64,
            mtime: status.modified.tv_sec as u64,
            ctime: status.changed.tv_sec as u64,
            atimensec: status.accessed.tv_nsec as u32,
            mtimensec: status.modified.tv_nsec as u32,
            ctimensec: status.changed.tv_nsec as u32,
            mode: owner.device.map_or(type_bits(status.kind), |device| device.kind) | owner.mode,
            nlink: status.links,
            uid: owner.uid,
            gid: owner.gid,
            rdev: owner.device.map_or(join_device(status.device), |device| device.number),
            blksize: status.block_size,
            flags: 0,
        };
        let trusted_at = (!is_followed).then(Instant::now);
        self.stale.last_brief_trust = self.stale.last_brief_trust.max(trusted_at);
        let ticket = self.ticket;
        let node = self.nodes.get_mut(id)?;
        node.told = Some(Stamp::of(status));
        node.has_stale_attributes &= is_in_doubt;
        node.briefly_trusted_at = trusted_at;
        if node.permissions_changed_during < ticket {
            node.owner = *owner;
        }
        // Linux checks permissions against the owner that it has cached.
        let attribute_trust = if node.place.is_anyones { Duration::ZERO } else { trust };
        Ok(Entry { id, attributes, born: status.born, name_trust: trust, attribute_trust })
    }
}

//! Owners, modes and ACLs: changing them, and what a new file inherits.
//!
//! The guest's ACLs are kept in `user.` attributes, so that they give no rights on the host. A file
//! without one shows the host's own ACL.

use std::ffi::CStr;

use rustix::fs::{FileType, XattrFlags};
use rustix::io::{Errno, Result};

use super::Tree;
use super::describe::Found;
use super::names::NewFile;
use super::nodes::Node;
use crate::host::{HostFile, NO_ATTRIBUTE, Status, as_owner};
use crate::owners::acl::Acl;
use crate::owners::{Ids, Owner, Owners, has_attributes, privileged_bits};
use crate::protocol::numbers::SET_GROUP_ID;

#[derive(Clone, Copy, PartialEq)]
pub enum AclKind {
    Access,
    Default,
}

impl AclKind {
    pub const ALL: [Self; 2] = [Self::Access, Self::Default];

    pub fn name(self) -> &'static CStr {
        [c"system.posix_acl_access", c"system.posix_acl_default"][self as usize]
    }

    pub fn stored_name(self) -> &'static CStr {
        [c"user.slipway.acl", c"user.slipway.default-acl"][self as usize]
    }

    /// Also returns whether the list is the host's own.
    fn read(self, file: &dyn HostFile, owners: &Owners) -> Result<Option<(Acl, bool)>> {
        let stored = as_owner(&[file], || file.attribute(self.stored_name())).unwrap_or(None);
        match stored.and_then(|value| Acl::parse(&value).ok()) {
            Some(acl) => Ok(Some((acl, false))),
            None => Ok(self.read_the_hosts(file, owners)?.map(|acl| (acl, true))),
        }
    }

    fn read_the_hosts(self, file: &dyn HostFile, owners: &Owners) -> Result<Option<Acl>> {
        let acl = file.attribute(self.name())?.and_then(|value| Acl::parse(&value).ok());
        Ok(acl.map(|acl| acl.translated(owners.on_host, owners.in_guest)))
    }

    fn write(self, file: &dyn HostFile, acl: Option<&Acl>) -> Result<()> {
        let bytes = acl.map(Acl::to_bytes);
        let value = bytes.as_deref().map(|bytes| (bytes, XattrFlags::empty()));
        match as_owner(&[file], || file.write_attribute(self.stored_name(), value)) {
            Err(NO_ATTRIBUTE | Errno::NOTSUP) if acl.is_none() => Ok(()),
            outcome => outcome,
        }
    }
}

/// What a new file gets from its creator and its directory.
pub struct Inheritance {
    owner: Owner,
    /// The directory's default ACL, if the guest has set it. The host applies its own by itself.
    default_acl: Option<Acl>,
}

impl Inheritance {
    /// The group gets its bits later, if they are the mask of an ACL.
    pub fn mode_at_creation(&self) -> u32 {
        self.owner.mode & if self.owner.acl_group.is_some() { 0o707 } else { 0o777 }
    }

    /// Returns whether the file had to be changed. Some file systems have no modes. The file exists
    /// anyway, so errors are ignored.
    pub fn apply(
        &self,
        owners: &Owners,
        (file, status): (&dyn HostFile, &Status),
        user: Ids,
        old: Owner,
    ) -> bool {
        if let Some(acl) = &self.default_acl {
            if self.owner.acl_group.is_some() {
                let _ = AclKind::Access.write(file, Some(acl));
            }
            if status.kind == FileType::Directory {
                let _ = AclKind::Default.write(file, Some(acl));
            }
        } else if old == self.owner {
            return false;
        }
        let _ = owners.change((file, status), user, old, self.owner);
        true
    }
}

impl Tree<'_> {
    pub(super) fn inheritance(&mut self, parent: u64, new: &NewFile) -> Result<Inheritance> {
        let (uid, gid) = self.caller.ids;
        let mut owner = Owner {
            uid,
            gid,
            mode: new.mode & !new.umask,
            acl_group: None,
            device: new.as_device(),
        };
        // The guest has just checked its access to the directory, so these are current.
        let mut around = self.nodes.get(parent)?.owner;
        if self.nodes.get(parent)?.place.is_anyones {
            around = self.examine_node(parent)?.owner;
        }
        let found = if new.kind == FileType::Symlink { None } else { self.default_acl(parent)? };
        if let Some((acl, _)) = &found {
            owner.mode = new.mode & (acl.mode() | 0o7000);
        }
        let default_acl = found.and_then(|(acl, is_the_hosts)| (!is_the_hosts).then_some(acl));
        owner.acl_group = default_acl.as_ref().and_then(Acl::group_under_mask);
        if around.mode & SET_GROUP_ID != 0 {
            owner.gid = around.gid;
            owner.mode |= if new.kind == FileType::Directory { SET_GROUP_ID } else { 0 };
        }
        Ok(Inheritance { owner, default_acl })
    }

    fn default_acl(&mut self, id: u64) -> Result<Option<(Acl, bool)>> {
        if self.nodes.get(id)?.lacks_default_acl {
            return Ok(None);
        }
        let (directory, owners) = (self.file(id)?, &self.share.owners);
        let found = self.on_host(|| AclKind::Default.read(&*directory, owners))?;
        let is_in_doubt = self.changes.applied != self.changes_seen;
        let ticket = self.ticket;
        let node = self.nodes.get_mut(id)?;
        let is_current = !is_in_doubt && node.permissions_changed_during < ticket;
        node.lacks_default_acl = found.is_none() && node.is_followed && is_current;
        Ok(found)
    }

    pub(super) fn acl(&mut self, id: u64, kind: AclKind) -> Result<Option<Vec<u8>>> {
        if kind == AclKind::Default {
            return Ok(self.default_acl(id)?.map(|(acl, _)| acl.to_bytes()));
        }
        let (file, owners) = (self.file(id)?, &self.share.owners);
        let found = match self.nodes.get(id)?.owner.acl_group {
            Some(_) => self.on_host(|| kind.read(&*file, owners))?.map(|(acl, _)| acl),
            None => self.on_host(|| kind.read_the_hosts(&*file, owners))?,
        };
        let mode = self.nodes.get(id)?.owner.mode;
        Ok(found.map(|acl| acl.with_mode(mode).to_bytes()))
    }

    /// Removes the list if `value` is `None`.
    pub(super) fn set_acl(
        &mut self,
        id: u64,
        kind: AclKind,
        value: Option<&[u8]>,
        clears_group_id: bool,
    ) -> Result<()> {
        let acl = value.map(Acl::parse).transpose()?;
        let mode = acl.as_ref().map(Acl::mode);
        let acl = acl.filter(|acl| kind == AclKind::Default || acl.group_under_mask().is_some());
        let file = self.writable(id)?;
        let node = self.nodes.get(id)?;
        let is_stored = kind == AclKind::Default || node.owner.acl_group.is_some();
        if acl.is_some() && !has_attributes(node.kind) {
            return Err(Errno::OPNOTSUPP);
        }
        let has_the_hosts = self.on_host(|| {
            if acl.is_some() || is_stored {
                kind.write(&*file, acl.as_ref())?;
            }
            let has_the_hosts = file.attribute(kind.name())?.is_some();
            if has_the_hosts && acl.is_none() {
                file.write_attribute(kind.name(), None)?;
            }
            Ok(has_the_hosts)
        })?;
        if kind == AclKind::Default {
            self.note_new_permissions(id)?.lacks_default_acl = false;
            return Ok(());
        }
        // If the host has an ACL too, the group bits there are its mask, and follow the guest's.
        let acl_group = acl
            .as_ref()
            .and_then(Acl::group_under_mask)
            .map(|group| if has_the_hosts { 0o7 } else { group });
        let cleared = if clears_group_id { SET_GROUP_ID } else { 0 };
        self.change_owner(id, |old| {
            let mode = mode.map_or(old.mode, |mode| old.mode & 0o7000 & !cleared | mode);
            Owner { mode, acl_group, ..old }
        })
    }

    pub(super) fn change_owner(
        &mut self,
        id: u64,
        change: impl FnOnce(Owner) -> Owner,
    ) -> Result<()> {
        self.expect_change(id)?;
        let Found { file, status, owner } = self.examine_node(id)?;
        let (owners, user, new) =
            (&self.share.owners, self.user_in(self.nodes.get(id)?.place), change(owner));
        self.on_host(|| owners.change((&*file, &status), user, owner, new))?;
        self.note_new_permissions(id)?.owner = new;
        Ok(())
    }

    fn note_new_permissions(&mut self, id: u64) -> Result<&mut Node> {
        let ticket = self.changes.last_ticket();
        let node = self.nodes.get_mut(id)?;
        node.permissions_changed_during = ticket;
        Ok(node)
    }

    /// Clears a host file's set-user-ID and set-group-ID bits before the guest writes to it.
    pub(super) fn disarm(&mut self, id: u64, status: &Status) -> Result<()> {
        match status.mode & privileged_bits(FileType::RegularFile) {
            0 => Ok(()),
            _ => self.change_owner(id, |owner| owner),
        }
    }

    pub(super) fn drop_privileges(&mut self, id: u64) -> Result<()> {
        let owner = self.nodes.get(id)?.owner;
        if owner == owner.unprivileged() {
            Ok(())
        } else {
            self.change_owner(id, Owner::unprivileged)
        }
    }
}

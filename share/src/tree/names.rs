//! Creates, removes and renames directory entries.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::Tree;
use super::changes::Raises;
use super::describe::Found;
use crate::host::{Held, Status, as_owner, hold};
use crate::owners::{Device, STAND_IN_MODE};
use crate::protocol::Entry;
use crate::protocol::numbers::{rename_flags, type_bits};
use crate::rules::Place;
use crate::{Access, Use};

/// What the guest asks to create.
pub struct NewFile<'a> {
    pub kind: FileType,
    /// Without the type, and before the umask.
    pub mode: u32,
    pub umask: u32,
    pub device: u32,
    /// The target of a symbolic link.
    pub target: &'a CStr,
}

impl<'a> NewFile<'a> {
    pub fn new(kind: FileType, mode: u32, umask: u32) -> Self {
        Self { kind, mode: mode & 0o7777, umask: umask & 0o777, device: 0, target: c"" }
    }

    pub fn link(target: &'a CStr) -> Self {
        Self { target, ..Self::new(FileType::Symlink, 0o777, 0) }
    }

    pub fn as_device(&self) -> Option<Device> {
        Device::new(type_bits(self.kind), self.device)
    }
}

impl Tree<'_> {
    /// The directory in which the guest is about to change `name`.
    fn prepare(
        &mut self,
        parent: u64,
        name: &CStr,
        makes_directory: bool,
    ) -> Result<(Held, Place)> {
        let (directory, place) = self.locate(parent, name)?;
        if [self.nodes.get(parent)?.place.access, place.access] != [Access::Writable; 2] {
            return Err(Errno::ROFS);
        }
        // Renaming a protected path would let it escape its rule.
        if place.rule.is_some() && !makes_directory {
            return Err(Errno::BUSY);
        }
        self.expect(parent, name, Raises::Any);
        Ok((directory, place))
    }

    fn prepare_unnamed(&mut self, parent: u64) -> Result<(Held, Place)> {
        let node = self.nodes.get(parent)?;
        let place = Place { rule: None, ..node.place };
        match (node.kind, place.access) {
            (FileType::Directory, Access::Writable) => Ok((self.file(parent)?, place)),
            (FileType::Directory, _) => Err(Errno::ROFS),
            _ => Err(Errno::NOTDIR),
        }
    }

    /// Has `make` create a file with the mode that it is given, and gives the file to the caller.
    /// `make` also returns a value to pass on.
    pub(super) fn create<T>(
        &mut self,
        parent: u64,
        name: Option<&CStr>,
        new: &NewFile,
        make: impl Fn(&Held, u32) -> Result<(Held, T)>,
    ) -> Result<(Entry, T)> {
        let (directory, place) = match name {
            Some(name) => self.prepare(parent, name, new.kind == FileType::Directory)?,
            None => self.prepare_unnamed(parent)?,
        };
        let inheritance = self.inheritance(parent, new)?;
        let (owners, user) = (&self.share.owners, self.user_in(place));
        let (found, made) = self.on_host(|| {
            let mode = if new.as_device().is_some() {
                STAND_IN_MODE
            } else {
                inheritance.mode_at_creation()
            };
            let (file, made) = as_owner(&[&*directory], || make(&directory, mode))?;
            let mut status = file.status()?;
            // The host may have put something else there since.
            if status.kind
                != if new.as_device().is_some() { FileType::RegularFile } else { new.kind }
            {
                return Err(Errno::STALE);
            }
            let mut owner = owners.natural(&status, user);
            owners.forget(status.identity.1);
            if inheritance.apply(owners, (&*file, &status), user, owner) {
                status = file.status()?;
                owner = owners.of(&*file, &status, user);
            }
            Ok((Found { file, status, owner }, made))
        })?;
        let entry = self.enter((parent, name.unwrap_or_default()), place, &found)?;
        match name {
            Some(name) => self.log_name(Use::Changed, parent, name)?,
            None => drop(self.nodes.rename(parent, c"", None)),
        }
        // A regular file is open for writing, and must be closed when the guest closes it.
        if found.status.kind != FileType::RegularFile {
            self.nodes.offer(entry.id, &found.file);
        }
        Ok((entry, made))
    }

    /// Creates a file of any type, without opening it.
    pub fn make(&mut self, (parent, name): (u64, &CStr), new: NewFile) -> Result<Entry> {
        if new.kind == FileType::Socket {
            return self.create_socket((parent, name), &new);
        }
        let make = |directory: &Held, mode: u32| {
            match new.kind {
                FileType::Directory => directory.make_directory(name, mode)?,
                FileType::Symlink => directory.make_link(name, new.target)?,
                FileType::Fifo => directory.make_pipe(name, mode)?,
                FileType::Socket | FileType::Unknown => return Err(Errno::INVAL),
                _ => {
                    return Ok((
                        Arc::clone(directory).create(Some(name), OFlags::RDONLY, mode)?,
                        (),
                    ));
                }
            }
            Ok((hold(directory, name)?.0, ()))
        };
        Ok(self.create(parent, Some(name), &new, make)?.0)
    }

    pub fn link(&mut self, id: u64, parent: u64, name: &CStr) -> Result<Entry> {
        // A hard link would give write access to a read-only file.
        self.expect_change(id).map_err(|error| match error {
            Errno::ROFS => Errno::XDEV,
            other => other,
        })?;
        let file = self.source(id)?;
        let (directory, _) = self.prepare(parent, name, false)?;
        self.on_host(|| {
            as_owner(&[&*directory], || file.link_into(directory.descriptor()?.as_fd(), name))
        })?;
        self.log_name(Use::Changed, parent, name)?;
        self.look_up(parent, name)
    }

    /// Call before the guest removes or replaces a name. Returns the inode number of its file if
    /// that has a logged owner, and no other name.
    fn prepare_removal(
        &mut self,
        directory: &Held,
        parent: u64,
        name: &CStr,
    ) -> Result<Option<u64>> {
        self.keep_if_open(parent, name)?;
        let known = self.nodes.child(parent, name).and_then(|id| self.nodes.get(id).ok());
        if !known.is_some_and(|node| {
            node.open_handles == 0 && self.share.owners.is_logged(node.identity.1)
        }) {
            return Ok(None);
        }
        let status = self.on_host(|| directory.status_of(name)).ok();
        let is_last_name =
            |status: &Status| status.links == 1 || status.kind == FileType::Directory;
        Ok(status.filter(is_last_name).map(|status| status.identity.1))
    }

    pub fn remove(&mut self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        let (directory, _) = self.prepare(parent, name, false)?;
        let logged = self.prepare_removal(&directory, parent, name)?;
        let owners = &self.share.owners;
        self.on_host(|| {
            directory.remove(name, flags).map(|()| logged.map(|inode| owners.forget(inode)))
        })?;
        self.nodes.rename(parent, name, None);
        self.log_name(Use::Changed, parent, name)
    }

    pub fn rename(&mut self, from: (u64, &CStr), to: (u64, &CStr), flags: u32) -> Result<()> {
        let (flags, leaves_whiteout) = rename_flags(flags)?;
        let (source, _) = self.prepare(from.0, from.1, false)?;
        let (target, _) = self.prepare(to.0, to.1, false)?;
        let logged =
            if flags.is_empty() { self.prepare_removal(&target, to.0, to.1)? } else { None };
        let owners = &self.share.owners;
        let rename =
            || fs::renameat_with(source.descriptor()?, from.1, target.descriptor()?, to.1, flags);
        self.on_host(|| {
            match rename() {
                // A directory must be writable to get a new `..`.
                Err(Errno::ACCESS) => {
                    as_owner(&[&*source, &*target, &*hold(&source, from.1)?.0], rename)
                }
                other => other,
            }?;
            logged.into_iter().for_each(|inode| owners.forget(inode));
            Ok(())
        })?;
        let moved = self.nodes.rename(from.0, from.1, None);
        let displaced = self.nodes.rename(to.0, to.1, moved);
        if let Some(id) = moved {
            self.nodes.relocate(id, to.0, to.1);
        }
        if flags.contains(RenameFlags::EXCHANGE) {
            self.nodes.rename(from.0, from.1, displaced);
            if let Some(id) = displaced {
                self.nodes.relocate(id, from.0, from.1);
            }
        }
        // overlayfs marks a deleted name with a character device of number 0.
        if leaves_whiteout {
            let whiteout = self.make(from, NewFile::new(FileType::CharacterDevice, 0, 0))?;
            self.nodes.forget(whiteout.id, 1);
        }
        self.log_name(Use::Changed, from.0, from.1)?;
        self.log_name(Use::Changed, to.0, to.1)
    }
}

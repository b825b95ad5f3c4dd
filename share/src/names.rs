//! Creates, removes and renames directory entries.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuse_backend_rs::api::filesystem::{Context, Entry};
use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags};
use rustix::io::{Errno, Result};

use crate::host::{as_owner, hold, kind, path_of, stat_in};
use crate::owners::Owner;
use crate::rules::Place;
use crate::tree::Tree;
use crate::{Access, Use};

impl Tree {
    /// The directory in which the guest is about to change `name`.
    fn prepare(
        &mut self,
        parent: u64,
        name: &CStr,
        makes_directory: bool,
    ) -> Result<(Arc<OwnedFd>, Place)> {
        let (directory, place) = self.locate(parent, name)?;
        if [self.nodes.get(parent)?.place.access, place.access] != [Access::Writable; 2] {
            return Err(Errno::ROFS);
        }
        // Renaming a protected path would let it escape its rule.
        if place.rule.is_some() && !makes_directory {
            return Err(Errno::BUSY);
        }
        self.changes.expect(parent, name);
        Ok((directory, place))
    }

    /// Has `make` create a file of `mode`, which includes the type, and gives it to the caller.
    /// `make` returns the file as [`hold`] would, and a value to pass on.
    pub fn create<T>(
        &mut self,
        caller: &Context,
        (parent, name): (u64, &CStr),
        mode: u32,
        make: impl Fn(&OwnedFd, Mode) -> Result<(OwnedFd, T)>,
    ) -> Result<(Entry, T)> {
        let wanted = FileType::from_raw_mode(mode);
        let (directory, place) = self.prepare(parent, name, wanted == FileType::Directory)?;
        let (file, made) =
            as_owner(&[&directory], || make(&directory, Mode::from_raw_mode(mode & 0o777)))?;
        self.log_name(Use::Changed, parent, name)?;
        let stat = fs::fstat(&file)?;
        // The host may have put something else there since.
        if kind(&stat) != wanted {
            return Err(Errno::STALE);
        }
        let mut owner = Owner { uid: caller.uid, gid: caller.gid, mode: mode & 0o7777 };
        let around = fs::fstat(&directory)?;
        if around.st_mode & libc::S_ISGID != 0 {
            owner.gid = self.owners.of(&directory, &around, place).gid;
            owner.mode |= if wanted == FileType::Directory { libc::S_ISGID } else { 0 };
        }
        self.owners.forget(&stat);
        // Some file systems have no modes. The file exists anyway, so the error is ignored.
        let _ = self.owners.change(&file, &stat, place, self.owners.natural(&stat, place), owner);
        Ok((self.enter(parent, name, file, place)?, made))
    }

    pub fn link(&mut self, id: u64, parent: u64, name: &CStr) -> Result<Entry> {
        // A hard link would give write access to a read-only file.
        let file = self.writable(id).map_err(|error| match error {
            Errno::ROFS => Errno::XDEV,
            other => other,
        })?;
        let (directory, place) = self.prepare(parent, name, false)?;
        as_owner(&[&directory], || {
            fs::linkat(fs::CWD, path_of(&file), &directory, name, AtFlags::SYMLINK_FOLLOW)
        })?;
        self.enter(parent, name, hold(&directory, name)?, place)
    }

    pub fn remove(&mut self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        let (directory, _) = self.prepare(parent, name, false)?;
        self.keep_if_open(parent, name)?;
        as_owner(&[&directory], || fs::unlinkat(&directory, name, flags))?;
        self.nodes.rename(parent, name, None);
        self.log_name(Use::Changed, parent, name)
    }

    pub fn rename(&mut self, from: (u64, &CStr), to: (u64, &CStr), flags: u32) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL);
        }
        let (source, _) = self.prepare(from.0, from.1, false)?;
        let (target, _) = self.prepare(to.0, to.1, false)?;
        if !flags.intersects(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE) {
            self.keep_if_open(to.0, to.1)?;
        }
        let rename = || fs::renameat_with(&source, from.1, &target, to.1, flags);
        match rename() {
            // A directory must be writable to get a new `..`.
            Err(Errno::ACCESS) => as_owner(&[&source, &target, &hold(&source, from.1)?], rename),
            other => other,
        }?;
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
        self.log_name(Use::Changed, from.0, from.1)?;
        self.log_name(Use::Changed, to.0, to.1)
    }

    /// Whether the guest knows `name` as the very file that the host has there.
    pub fn is_current(&mut self, parent: u64, name: &CStr) -> Result<bool> {
        let (directory, place) = self.locate(parent, name)?;
        let found =
            stat_in(&directory, name).ok().and_then(|stat| self.nodes.find(&stat, place.access));
        Ok(found.is_some() && found == self.nodes.child(parent, name))
    }
}

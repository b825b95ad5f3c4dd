//! A machine as it was at one moment: its disk, its settings, and if it was running, its memory.
//!
//! A suspended machine has a snapshot too. It omits the disk, which cannot change until the machine
//! resumes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use slipway_images::Progress;
use slipway_vmm::{VmConfig, disk};

use super::layers::{DISK, LAYERS, Switch, disk_of_snapshot};
use super::{Keys, Machine, Record};
use crate::config::values::Name;
use crate::model::backend::{Backend, Features};
use crate::model::error::Failure;
use crate::platform::atomic_dir::{AtomicDir, Durability};
use crate::platform::files;

const FORMAT: u32 = 2;
const MANIFEST: &str = "snapshot.json";
/// The name of a sandbox's initial snapshot, which is removed with the sandbox. No other snapshot's
/// name has a plus sign.
const FORK_POINT: &str = "fork+point";
/// The boot files, which a saved guest's memory refers to and which it needs in order to reboot.
pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";
pub const SYSTEM_DISK: &str = "system.erofs";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// The creation time, in seconds since 1970.
    pub created: u64,
    /// The backend that has saved the guest's memory, if one has.
    pub memory_of: Option<Backend>,
}

pub struct Snapshot(pub AtomicDir);

impl Machine {
    pub(super) fn atomic_dir(&self, name: &str) -> AtomicDir {
        AtomicDir(self.directory.join(name), self.policy.durability)
    }

    /// The snapshot that a named sandbox started from.
    pub fn fork_point(&self) -> Snapshot {
        Snapshot::at(self.directory.join(FORK_POINT))
    }

    pub fn snapshot(&self, name: &Name) -> Snapshot {
        Snapshot::at(self.snapshots().join(&name.0))
    }

    pub fn suspension(&self) -> Snapshot {
        Snapshot(self.atomic_dir("suspended"))
    }

    /// Undoes a resume by moving the saved memory back. The guest must not have run since.
    pub fn suspend_again(&self) -> Result<()> {
        let suspension = self.suspension().0;
        let staged = suspension.stage()?;
        fs::rename(self.resumed(), &staged)?;
        suspension.commit(staged)
    }

    /// The small files that must agree with the disk.
    fn carried_files(&self) -> impl Iterator<Item = PathBuf> {
        Keys::FILES
            .map(|name| self.directory.join(name))
            .into_iter()
            .chain([self.kubeconfig(), self.record_file()])
    }
}

fn namesake(file: &Path, directory: &Path) -> PathBuf {
    directory.join(file.file_name().unwrap_or_default())
}

fn is_disk(file: &Path) -> bool {
    file.ends_with(DISK) || file.ends_with(LAYERS)
}

/// The parts of a snapshot, each of which writes into the directory that will become it.
pub mod parts {
    use super::*;

    pub fn settings(machine: &Machine, memory_of: Option<Backend>, directory: &Path) -> Result<()> {
        for file in machine.carried_files().filter(|file| file.exists()) {
            fs::copy(&file, namesake(&file, directory))?;
        }
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let manifest = Manifest { format: FORMAT, created, memory_of };
        Ok(fs::write(directory.join(MANIFEST), serde_json::to_vec(&manifest)?)?)
    }

    /// Copies the disk. Nothing may be writing to it.
    pub fn copied_disk(machine: &Machine, directory: &Path) -> Result<()> {
        disk::copy(&machine.data_disk(), &directory.join(DISK)).context("cannot copy the disk")
    }

    fn reflink(source: &Path, target: &Path) -> io::Result<bool> {
        let is_made = disk::reflink(&File::open(source)?, &File::create_new(target)?);
        if is_made { Ok(true) } else { fs::remove_file(target).map(|()| false) }
    }

    /// Shares the disk of a quiesced guest with the snapshot, or copies it where that cannot be
    /// done.
    pub fn shared_disk(machine: &Machine, directory: &Path, switch: Switch) -> Result<()> {
        let source = machine.data_disk();
        let target = directory.join(LAYERS);
        let layers = disk::layers(&source)?;
        if source.is_file() && reflink(&source, &directory.join(DISK))? {
            return Ok(());
        }
        // A sandbox's top layer is copied: it is usually small, and sealing it would add a layer
        // with each fork.
        let copies_top = machine.policy.may_be_a_fork && source.is_dir();
        let share = |(position, layer): (usize, &disk::Layer)| match copies_top && layer.is_top() {
            true => layer.put_in(&target, position, disk::copy),
            false => layer.put_in(&target, position, |from, to| fs::hard_link(from, to)),
        };
        fs::create_dir(&target)?;
        if layers.len() >= disk::MAX_LAYERS
            || layers.iter().enumerate().try_for_each(share).is_err()
        {
            fs::remove_dir_all(&target)?;
            return copied_disk(machine, directory);
        }
        if copies_top { Ok(()) } else { machine.seal_disk(switch) }
    }

    /// Moves in the files that the VMM has written. They must not replace any other part.
    pub fn memory(machine: &Machine, directory: &Path) -> Result<()> {
        for entry in fs::read_dir(machine.saving())? {
            let file = entry?.path();
            let is_anothers =
                machine.carried_files().any(|carried| carried.file_name() == file.file_name())
                    || is_disk(&file);
            match namesake(&file, directory) {
                target if is_anothers || target.exists() => fs::remove_file(&file),
                target => fs::rename(&file, target),
            }?;
        }
        Ok(())
    }

    /// Finds a copy of `source` in another snapshot of the same image. A copy has its source's
    /// modification time.
    fn earlier_copy(machine: &Machine, source: &fs::Metadata, target: &Path) -> Option<PathBuf> {
        let image = Record::load(machine).ok()??.image;
        let modified = source.modified().ok()?;
        let name = target.file_name()?;
        let is_copy = |directory: &PathBuf| {
            let looks_alike = fs::metadata(directory.join(name)).is_ok_and(|copy| {
                copy.len() == source.len() && copy.modified().ok() == Some(modified)
            });
            looks_alike
                && Snapshot::at(directory.clone())
                    .record(machine)
                    .is_ok_and(|record| record.image == image)
        };
        // Prepared sandboxes lie beside each other, and not in a machine's directory.
        let places = [machine.snapshots(), target.parent()?.parent()?.to_owned()];
        let entries = places.into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.path()).find(is_copy).map(|directory| directory.join(name))
    }

    /// Copies a file that cannot be hard-linked, as when the cache is on another file system. An
    /// earlier snapshot's copy is reused if there is one.
    pub(super) fn copy_once(machine: &Machine, source: &Path, target: &Path) -> io::Result<()> {
        let metadata = fs::metadata(source)?;
        let earlier = earlier_copy(machine, &metadata, target);
        if earlier.is_some_and(|copy| fs::hard_link(copy, target).is_ok()) {
            return Ok(());
        }
        disk::copy(source, target)?;
        File::open(target)?.set_modified(metadata.modified()?)
    }

    pub fn boot_files(machine: &Machine, config: &VmConfig, directory: &Path) -> Result<()> {
        // The initramfs is copied instead of linked, because the machine rewrites it in place.
        fs::copy(&config.initramfs, directory.join(INITRAMFS))?;
        for (file, name) in [(&config.kernel, KERNEL), (&config.disks[0].path, SYSTEM_DISK)] {
            let target = directory.join(name);
            fs::hard_link(file, &target)
                .or_else(|_| copy_once(machine, file, &target))
                .with_context(|| format!("cannot keep {}; restart the machine", file.display()))?;
        }
        Ok(())
    }
}

impl Snapshot {
    pub fn at(directory: PathBuf) -> Self {
        let durability =
            if directory.ends_with(FORK_POINT) { Durability::Cached } else { Durability::Synced };
        Self(AtomicDir(directory, durability))
    }

    pub fn exists(&self) -> bool {
        self.0.is_filled()
    }

    pub fn directory(&self) -> &Path {
        let Self(AtomicDir(directory, _)) = self;
        directory
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.directory()).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// A raw file, or a directory of layers.
    pub fn disk(&self) -> PathBuf {
        disk_of_snapshot(self.directory())
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let path = self.directory().join(MANIFEST);
        let damaged = || Failure::damaged(&path, "delete the snapshot");
        let text = files::read(&path)?.with_context(damaged)?;
        let stored: serde_json::Value = serde_json::from_slice(&text).with_context(damaged)?;
        let format = stored["format"].as_u64().with_context(damaged)?;
        ensure!(format <= FORMAT.into(), Failure::newer_format("the snapshot", format));
        serde_json::from_value(stored).with_context(damaged)
    }

    pub fn record(&self, machine: &Machine) -> Result<Record> {
        let saved = Machine { directory: self.directory().into(), ..machine.clone() };
        Record::load(&saved)?
            .with_context(|| Failure::damaged(self.directory(), "delete the snapshot"))
    }

    /// Takes a snapshot of a stopped or suspended machine. The disk is copied to a plain image,
    /// so that the user can repair the snapshot's copy in place.
    pub fn take_at_rest(&self, machine: &Machine) -> Result<()> {
        let staged = self.0.stage()?;
        let suspension = machine.suspension();
        if suspension.exists() {
            suspension.link_all_but_the_disk(staged.path())?;
        } else {
            parts::settings(machine, None, staged.path())?;
        }
        parts::copied_disk(machine, staged.path())?;
        self.0.commit(staged)
    }

    /// Gives `other` the same contents, by hard links if the file system supports them.
    pub fn share_with(&self, other: &Self) -> Result<()> {
        let staged = other.0.stage()?;
        self.link_all_but_the_disk(staged.path())?;
        let source = self.disk();
        let target = namesake(&source, staged.path());
        if source.is_dir() {
            fs::create_dir(&target)?;
            for layer in fs::read_dir(source)? {
                let layer = layer?.path();
                disk::link_or_copy(&layer, &namesake(&layer, &target))?;
            }
        } else {
            disk::link_or_copy(&source, &target)?;
        }
        other.0.commit(staged)
    }

    fn link_all_but_the_disk(&self, directory: &Path) -> Result<()> {
        let mut files = self.files().filter(|file| !is_disk(file));
        Ok(files.try_for_each(|file| disk::link_or_copy(&file, &namesake(&file, directory)))?)
    }

    /// Restores this snapshot into a stopped machine, with `record` as its record. The machine ends
    /// up suspended if `with_memory` is set and the snapshot has memory.
    ///
    /// The old memory is removed first and the new memory is added last, so that memory is never
    /// paired with the wrong disk.
    pub fn install(
        &self,
        machine: &Machine,
        record: &Record,
        features: Features,
        with_memory: bool,
        progress: &dyn Progress,
    ) -> Result<()> {
        let suspension = machine.suspension().0;
        suspension.clear()?;
        machine.replace_disk(&self.disk(), features, progress)?;
        record.save(machine)?;
        for file in machine.carried_files().filter(|file| *file != machine.record_file()) {
            match files::read(&namesake(&file, self.directory()))? {
                Some(contents) if files::read(&file)?.as_ref() == Some(&contents) => {}
                Some(contents) => files::replace(&file, &contents)?,
                None => {
                    let _ = fs::remove_file(file);
                }
            }
        }
        if with_memory && self.manifest()?.memory_of.is_some() {
            let staged = suspension.stage()?;
            self.link_all_but_the_disk(staged.path())?;
            suspension.commit(staged)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::config::Settings;

    #[test]
    fn snapshots_of_one_image_share_one_copy_of_its_system_disk() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine::at(Name("default".into()), root.path().join("default"));
        files::create_private_directory(&machine.directory).unwrap();
        let source = root.path().join(SYSTEM_DISK);
        fs::write(&source, [7; 4096]).unwrap();
        let inode_after_save = |name: &str, image: &str| {
            let mut record = Record::new(Backend::Kvm, Settings::default().spec());
            record.image = image.into();
            record.save(&machine).unwrap();
            let snapshot = machine.snapshot(&Name(name.into()));
            let staged = snapshot.0.stage().unwrap();
            parts::settings(&machine, None, staged.path()).unwrap();
            parts::copy_once(&machine, &source, &staged.path().join(SYSTEM_DISK)).unwrap();
            snapshot.0.commit(staged).unwrap();
            fs::metadata(snapshot.directory().join(SYSTEM_DISK)).unwrap().ino()
        };
        let first = inode_after_save("first", "/cache/old");
        assert_eq!(inode_after_save("second", "/cache/old"), first);
        assert_ne!(inode_after_save("third", "/cache/new"), first);
    }
}

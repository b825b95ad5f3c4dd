//! A machine's data disk: a raw file, or layers that it shares with its snapshots.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use slipway_guest::ext4::Superblock;
use slipway_images::Progress;
use slipway_vmm::disk;

use super::Machine;
use super::layers::REPLACED;
use crate::config::DiskSize;
use crate::model::backend::Features;
use crate::model::error::{ErrorCode, Failure, bad_input};
use crate::model::size::Size;
use crate::platform::atomic_dir::AtomicDir;

/// The space that a data disk takes on the host.
pub struct StoredDisk {
    pub bytes: u64,
    /// The part of `bytes` that a deleted snapshot has left, until its layers are merged.
    pub of_deleted_snapshot: u64,
}

impl Machine {
    pub(super) fn layers(&self) -> AtomicDir {
        self.atomic_dir("layers")
    }

    pub fn data_disk(&self) -> PathBuf {
        let layers = self.layers();
        if layers.is_filled() { layers.0 } else { self.raw_disk() }
    }

    /// The file that takes the guest's writes.
    pub fn written_disk(&self) -> PathBuf {
        disk::written_file(&self.data_disk())
    }

    pub fn stored_disk(&self) -> Option<StoredDisk> {
        let layers = disk::layers(&self.data_disk()).ok()?;
        let files = layers.iter().map(|layer| fs::metadata(&layer.data).ok());
        let files = files.collect::<Option<Vec<_>>>()?;
        let bytes = |file: &fs::Metadata| file.blocks() * 512;
        let unshared = files.iter().rev().skip(1).filter(|file| file.nlink() == 1);
        Some(StoredDisk {
            bytes: files.iter().map(bytes).sum(),
            of_deleted_snapshot: unshared.map(bytes).sum(),
        })
    }

    /// Fails if `file` is truncated. Growing the file would hide the damage.
    fn check_is_whole(&self, file: &Path) -> Result<()> {
        let length = fs::metadata(file)?.len();
        let superblock = Superblock::read(file).ok().filter(Superblock::is_ext4);
        let least = superblock.map_or(DiskSize::LEAST_BYTES, |superblock| superblock.size_bytes());
        if length < least {
            bail!(
                "the data disk {} has been cut short to {}, but should be at least {}. Slipway has \
                 not changed it. Restore it from a backup, restore a snapshot with `{}`, or start \
                 afresh with `{}`",
                file.display(),
                Size(length).roughly(),
                Size(least).roughly(),
                self.command("snapshot restore"),
                self.command("delete")
            );
        }
        Ok(())
    }

    pub fn check_disk_size(&self, bytes: u64) -> Result<()> {
        let current = fs::metadata(self.written_disk()).map_or(0, |disk| disk.len());
        if bytes < current {
            bad_input!(
                "the data disk is {} and cannot shrink to {}; keep `disk` at that or more, or \
                 start afresh with `{}`",
                Size(current),
                Size(bytes),
                self.command("delete")
            );
        }
        Ok(())
    }

    /// Creates the sparse data disk, or grows it. The guest formats it or grows its file system.
    pub fn prepare_data_disk(&self, bytes: u64, is_new: bool) -> Result<()> {
        let path = self.written_disk();
        if !is_new && !path.exists() {
            bail!(Failure::new(
                ErrorCode::Damaged,
                format!("the data disk {} is missing", path.display()),
                format!("put it back, or start afresh with `{}`", self.command("delete"))
            ));
        }
        if !is_new {
            let layers = disk::layers(&self.data_disk())?;
            layers.iter().try_for_each(|layer| self.check_is_whole(&layer.data))?;
        }
        let disk = File::options().create(true).append(true).open(&path);
        disk.and_then(|disk| disk.set_len(bytes)).with_context(|| {
            format!("cannot make {} a sparse file of {}", path.display(), Size(bytes))
        })
    }

    /// Replaces the disk's contents with those of `source`, which nobody will write again.
    pub fn replace_disk(
        &self,
        source: &Path,
        features: Features,
        progress: &dyn Progress,
    ) -> Result<()> {
        if !features.takes_layers {
            return self.copy_disk_from(source, progress);
        }
        let staged = self.layers().stage()?;
        disk::layer_over(source, staged.path())
            .with_context(|| format!("cannot use {}", source.display()))?;
        let was_raw = !self.layers().is_filled();
        if was_raw {
            let _ = fs::hard_link(self.raw_disk(), staged.path().join(REPLACED));
        }
        self.layers().commit(staged)?;
        if was_raw {
            let _ = fs::remove_file(self.raw_disk());
        }
        self.remove_former_raw_disk();
        Ok(())
    }

    /// Flattens the layers into a raw file, if the driver does not support layers.
    pub fn fit_disk_to(&self, features: Features, progress: &dyn Progress) -> Result<()> {
        let layers = self.layers();
        if layers.is_filled() && !features.takes_layers {
            return self.copy_disk_from(&layers.0, progress);
        }
        Ok(())
    }

    pub fn copy_disk_from(&self, source: &Path, progress: &dyn Progress) -> Result<()> {
        progress.step("Copying the disk");
        let staged = self.layers().stage()?;
        let copy = staged.path().join("copy");
        (disk::copy(source, &copy).and_then(|()| File::open(&copy)?.sync_all()))
            .and_then(|()| fs::rename(&copy, self.raw_disk()))
            .with_context(|| format!("cannot copy {}", source.display()))?;
        self.layers().clear()
    }
}

//! Seals, merges and flattens the layers of a machine's disk and snapshots. The data never changes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use slipway_vmm::disk::{self, Layer, Merge};

use super::{LEAST_FREE_BYTES, Machine, free_space};
use crate::platform::atomic_dir::AtomicDir;

/// A snapshot's raw disk. It becomes a layer only when the snapshot is restored.
pub(super) const DISK: &str = "data.img";
/// A snapshot's directory of layers, which replaces `DISK`. Format 1 has none.
pub(super) const LAYERS: &str = "layers";
/// A hard link, among a machine's layers, to the raw disk that a restore has replaced with them.
pub(super) const REPLACED: &str = "replaced";

/// A callback that gets the disk's new files once they are committed. Nothing may write to the old
/// files afterwards.
pub type Switch<'a> = &'a dyn Fn(Vec<File>) -> Result<()>;

/// The inode numbers of a layer and of the layer above it.
#[derive(Clone, Copy, PartialEq)]
pub struct Neighbours([u64; 2]);

impl Neighbours {
    fn of(pair: &[Layer]) -> Option<Self> {
        Some(Self([inode(&pair.first()?.data)?, inode(&pair.get(1)?.data)?]))
    }
}

pub(super) fn disk_of_snapshot(directory: &Path) -> PathBuf {
    let layers = directory.join(LAYERS);
    if layers.is_dir() { layers } else { directory.join(DISK) }
}

fn links(layer: &Layer) -> u64 {
    fs::metadata(&layer.data).map_or(0, |metadata| metadata.nlink())
}

fn inode(path: &Path) -> Option<u64> {
    fs::symlink_metadata(path).ok().map(|metadata| metadata.ino())
}

impl Machine {
    /// Whether a raw disk exists that the layers do not refer to. Only the user can have put it
    /// there.
    fn has_foreign_raw_disk(&self) -> bool {
        let layers = self.layers().0;
        let base = disk::layers(&layers).into_iter().flatten().next().map(|layer| layer.data);
        let mut known = base.into_iter().chain([layers.join(REPLACED)]);
        inode(&self.raw_disk()).is_some_and(|raw| known.all(|path| inode(&path) != Some(raw)))
    }

    /// Removes the raw disk that the layers have replaced. The machine must have layers.
    pub(super) fn remove_former_raw_disk(&self) {
        if !self.has_foreign_raw_disk() {
            let _ = fs::remove_file(self.raw_disk());
        }
        let _ = fs::remove_file(self.layers().0.join(REPLACED));
    }

    /// Makes the current layers read-only, under a new top layer. Nothing may be writing to the
    /// disk.
    pub fn seal_disk(&self, switch: Switch) -> Result<()> {
        let staged = self.layers().stage()?;
        for (position, layer) in disk::layers(&self.data_disk())?.iter().enumerate() {
            layer.put_in(staged.path(), position, |from, to| fs::hard_link(from, to))?;
        }
        disk::add_top(staged.path())?;
        let files = disk::open_files(staged.path(), true)?;
        let name = staged.path().file_name().map(PathBuf::from);
        let outcome = self.layers().commit(staged);
        // A commit can fail after it has taken effect.
        if fs::read_link(self.layers().0).ok() == name {
            switch(files)?;
        }
        outcome?;
        self.remove_former_raw_disk();
        Ok(())
    }

    /// Each pair of neighbouring layers, once for each disk that has it.
    fn pairs_of_layers(&self) -> Vec<Vec<Layer>> {
        let entries = fs::read_dir(self.snapshots()).into_iter().flatten().flatten();
        let named = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        let disks = named.map(|entry| disk_of_snapshot(&entry.path())).chain([self.data_disk()]);
        let pairs = |layers: Vec<Layer>| layers.windows(2).map(Vec::from).collect::<Vec<_>>();
        disks.flat_map(|path| disk::layers(&path)).flat_map(pairs).collect()
    }

    /// Finds two read-only layers that only occur together: every hard link to the lower layer
    /// belongs to such a pair.
    fn pair_to_merge(&self) -> Option<(Vec<Layer>, Neighbours)> {
        let pairs = self.pairs_of_layers().into_iter().filter(|pair| !pair[1].is_top());
        let pairs: Vec<_> =
            pairs.filter_map(|pair| Some((pair.clone(), Neighbours::of(&pair)?))).collect();
        let count =
            |wanted| pairs.iter().filter(|(_, neighbours)| *neighbours == wanted).count() as u64;
        pairs.iter().find(|(pair, neighbours)| links(&pair[0]) == count(*neighbours)).cloned()
    }

    /// Returns the base and top layers, if they are the only ones, neither is shared, and the raw
    /// disk's name is free.
    fn unshared_layers(&self) -> Option<[Layer; 2]> {
        let pair: [Layer; 2] = disk::layers(&self.data_disk()).ok()?.try_into().ok()?;
        let is_unshared = pair[1].is_top() && pair.iter().all(|layer| links(layer) == 1);
        (is_unshared && !self.has_foreign_raw_disk()).then_some(pair)
    }

    pub fn has_layers_to_merge(&self) -> bool {
        self.unshared_layers().is_some() || self.pair_to_merge().is_some()
    }

    /// The caller must hold the command lock. Running the merge does not need the lock.
    pub fn begin_merge(&self) -> io::Result<Option<(Merge, Neighbours)>> {
        let open = |(pair, neighbours): (Vec<Layer>, _)| {
            Ok((Merge::open(&pair[0], &pair[1])?, neighbours))
        };
        self.pair_to_merge().map(open).transpose()
    }

    pub fn run_merge(&self, merge: Merge) -> io::Result<()> {
        let free = || free_space(&self.directory).unwrap_or(u64::MAX);
        merge.run(|bytes| bytes + 2 * LEAST_FREE_BYTES <= free())
    }

    /// Removes the upper of the merged layers from each disk. The caller must hold the command
    /// lock.
    pub fn finish_merge(&self, merged: Neighbours) -> io::Result<()> {
        let mut pairs = self.pairs_of_layers();
        pairs.retain(|pair| !pair[1].is_top() && Neighbours::of(pair) == Some(merged));
        pairs.iter().try_for_each(|pair| pair[1].remove())
    }

    /// How many bytes [`Machine::flatten_disk`] would copy, or `None` if it would do nothing. A top
    /// layer that has grown counts as `u64::MAX`, because its map would change under a running
    /// guest.
    pub fn bytes_to_flatten(&self) -> Option<u64> {
        let [base, top] = self.unshared_layers()?.map(|layer| fs::metadata(layer.data).ok());
        let (base, top) = base.zip(top)?;
        Some(if top.len() > base.len() { u64::MAX } else { top.blocks() * 512 })
    }

    /// Converts a disk with no shared layers back to a raw file. Nothing may be writing to it.
    pub fn flatten_disk(&self, switch: Switch) -> Result<()> {
        let Some([base, top]) = self.unshared_layers() else { return Ok(()) };
        self.run_merge(Merge::open(&base, &top)?)?;
        let files = disk::open_files(&base.data, true)?;
        self.remove_former_raw_disk();
        fs::hard_link(&base.data, self.raw_disk())?;
        File::open(&self.directory)?.sync_all()?;
        let outcome = self.layers().clear();
        if !self.layers().is_filled() {
            switch(files)?;
        }
        outcome
    }

    /// Removes the links that an interrupted change has left, each of which would prevent a merge.
    pub fn sweep_layers(&self) {
        if self.layers().is_filled() {
            self.remove_former_raw_disk();
            if self.has_foreign_raw_disk() {
                tracing::warn!("data.img is not used, since the machine's disk is in `layers`");
            }
            self.layers().sweep();
        }
        AtomicDir::sweep_all_in(&self.snapshots());
    }

    /// Merges all layers that can be merged. The machine must not be running.
    pub fn merge_layers_at_rest(&self) -> Result<()> {
        while let Some((merge, neighbours)) = self.begin_merge()? {
            self.run_merge(merge)?;
            self.finish_merge(neighbours)?;
        }
        self.flatten_disk(&|_| Ok(()))
    }
}

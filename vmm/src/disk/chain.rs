//! An open disk, raw or layered.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::sparse::Data;
use super::{Map, layers, written_file};

pub struct Chain {
    /// The layers, bottom first. There is always at least one.
    layers: Vec<(Arc<File>, Option<Map>)>,
}

/// Opens the files for [`Chain::of`], which may run in a process that cannot open files.
pub fn open_files(disk: &Path, is_written: bool) -> io::Result<Vec<File>> {
    let mut files = Vec::new();
    for layer in layers(disk)? {
        let write = is_written && layer.data == written_file(disk);
        for path in [Some(layer.data), layer.map].into_iter().flatten() {
            files.push(File::options().read(true).write(write).open(path)?);
        }
    }
    Ok(files)
}

impl Chain {
    /// Picks the file that will be the [top](Self::top) from the result of [`open_files`].
    pub fn top_among(files: &[File]) -> io::Result<&File> {
        Ok(files.get(files.len().saturating_sub(2)).ok_or(io::ErrorKind::InvalidInput)?)
    }

    pub fn of(files: Vec<File>) -> io::Result<Self> {
        let mut files = files.into_iter();
        let mut layers = vec![(Arc::new(files.next().ok_or(io::ErrorKind::InvalidInput)?), None)];
        while let Some(data) = files.next() {
            // Read the length before the map, because a merge completes the map before it extends
            // the layer below.
            let below = layers[layers.len() - 1].0.metadata()?.len();
            let map = Map::read(files.next().ok_or(io::ErrorKind::InvalidInput)?, below)?;
            layers.push((data.into(), Some(map)));
        }
        Ok(Self { layers })
    }

    /// The file that takes the writes, and whose length is the disk's.
    pub fn top(&self) -> &Arc<File> {
        &self.layers[self.layers.len() - 1].0
    }

    /// Returns `None` if the disk is raw.
    pub fn top_with_map(&mut self) -> Option<(&Arc<File>, &mut Map)> {
        let (top, map) = self.layers.last_mut()?;
        Some((top, map.as_mut()?))
    }

    /// The top layer's map.
    pub fn map(&mut self) -> Option<&mut Map> {
        Some(self.top_with_map()?.1)
    }

    /// The file that holds the start of `bytes`, and how many consecutive bytes it holds.
    pub fn locate(&self, mut bytes: Range<u64>) -> (&Arc<File>, u64) {
        for (file, map) in self.layers.iter().rev() {
            let Some((is_here, length)) = map.as_ref().map(|map| map.run(bytes.clone())) else {
                break;
            };
            if is_here {
                return (file, length);
            }
            bytes.end = bytes.start + length;
        }
        (&self.layers[0].0, bytes.end - bytes.start)
    }
}

/// Copies a raw or layered disk to a new sparse raw file. Blocks are shared if the file system
/// supports that.
pub fn copy(disk: &Path, target: &Path) -> io::Result<()> {
    if cfg!(target_os = "macos") && disk.is_file() {
        return fs::copy(disk, target).map(drop);
    }
    let chain = Chain::of(open_files(disk, false)?)?;
    let copy = File::create_new(target)?;
    copy.set_len(chain.top().metadata()?.len())?;
    for (file, _) in &chain.layers {
        let data = Data::of(file)?;
        for Range { mut start, end } in data.extents.iter().cloned() {
            while start < end {
                let (holder, length) = chain.locate(start..end);
                if Arc::ptr_eq(holder, file) {
                    data.copy(start..start + length, &copy)?;
                }
                start += length;
            }
        }
    }
    Ok(())
}

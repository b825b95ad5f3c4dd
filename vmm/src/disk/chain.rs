//! An open disk of either kind.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::sparse::Data;
use super::{Map, layers, written_file};

pub struct Chain {
    /// From the bottom, and never empty.
    layers: Vec<(Arc<File>, Option<Map>)>,
}

/// What [`Chain::of`] takes, perhaps in a process that may open no file.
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
    /// Of [`open_files`], the one that will be the [top](Self::top).
    pub fn top_among(files: &[File]) -> io::Result<&File> {
        Ok(files.get(files.len().saturating_sub(2)).ok_or(io::ErrorKind::InvalidInput)?)
    }

    pub fn of(files: Vec<File>) -> io::Result<Self> {
        let mut files = files.into_iter();
        let mut layers = vec![(Arc::new(files.next().ok_or(io::ErrorKind::InvalidInput)?), None)];
        while let Some(data) = files.next() {
            // Read ahead of the map, which a merge completes before it lengthens the layer below.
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

    /// Nothing if the disk is raw.
    pub fn top_with_map(&mut self) -> Option<(&Arc<File>, &mut Map)> {
        let (top, map) = self.layers.last_mut()?;
        Some((top, map.as_mut()?))
    }

    /// The top's.
    pub fn map(&mut self) -> Option<&mut Map> {
        Some(self.top_with_map()?.1)
    }

    /// The file that has the start of `bytes`, and how many of them it has in a row.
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

/// Writes a disk of either kind as a new raw file, with its holes. Where the file system can share
/// blocks between files, it does.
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

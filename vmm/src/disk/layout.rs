//! The files in a directory of layers.
//!
//! From the bottom they are `base`; `layer-N` with `map-N`, by their numbers; and in a machine's
//! own disk `top` with `map`. Only the top is written, and only it is never shared.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Map;

/// Each layer costs two descriptors, and a map lookup for most reads.
pub const MAX_LAYERS: usize = 64;
const BASE: &str = "base";
const TOP: &str = "top";
const TOP_MAP: &str = "map";
const LAYER_PREFIX: &str = "layer-";

#[derive(Clone, Debug)]
pub struct Layer {
    pub data: PathBuf,
    /// The base layer has no map.
    pub map: Option<PathBuf>,
}

impl Layer {
    fn at(directory: &Path, position: usize) -> Self {
        match position {
            0 => Self { data: directory.join(BASE), map: None },
            _ => Self {
                data: directory.join(format!("{LAYER_PREFIX}{position}")),
                map: Some(directory.join(format!("map-{position}"))),
            },
        }
    }

    pub fn is_top(&self) -> bool {
        self.map.as_ref().is_some_and(|map| map.ends_with(TOP_MAP))
    }

    /// Calls `give` to create this layer's files in `directory`, as the read-only layer at
    /// `position` from the bottom.
    pub fn put_in(
        &self,
        directory: &Path,
        position: usize,
        give: impl Fn(&Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let target = Self::at(directory, position);
        give(&self.data, &target.data)?;
        self.map.iter().zip(&target.map).try_for_each(|(source, target)| give(source, target))
    }

    /// Removes a layer that has been [merged](super::Merge). The removal is synced: if the layer
    /// reappeared after a power loss, it would hide data that was merged later.
    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.data)?;
        File::open(self.data.with_file_name(""))?.sync_all()?;
        self.map.iter().try_for_each(fs::remove_file)
    }
}

/// The file that takes the guest's writes, and whose length is the disk's.
pub fn written_file(disk: &Path) -> PathBuf {
    if disk.is_dir() { disk.join(TOP) } else { disk.into() }
}

/// Lists a disk's layers, bottom first. A raw file is a single layer.
pub fn layers(disk: &Path) -> io::Result<Vec<Layer>> {
    if !disk.is_dir() {
        return Ok(vec![Layer { data: disk.into(), map: None }]);
    }
    let (mut positions, mut top) = (vec![0], None);
    for entry in fs::read_dir(disk)? {
        let name = entry?.file_name();
        if name == TOP || name == TOP_MAP {
            top = Some(Layer { data: disk.join(TOP), map: Some(disk.join(TOP_MAP)) });
        }
        let number = name.to_str().and_then(|name| name.strip_prefix(LAYER_PREFIX));
        positions.extend(number.and_then(|number| number.parse::<usize>().ok()));
    }
    positions.sort_unstable();
    Ok(positions.into_iter().map(|position| Layer::at(disk, position)).chain(top).collect())
}

/// Gives `target` the contents of a file that nobody will write again.
pub fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::hard_link(source, target).or_else(|_| super::copy(source, target))
}

/// Puts an empty top on the layers in `directory`.
pub fn add_top(directory: &Path) -> io::Result<()> {
    let below = layers(directory)?;
    let length = below[below.len() - 1].data.metadata()?.len();
    File::create_new(directory.join(TOP))?.set_len(length)?;
    Map::create(&directory.join(TOP_MAP), below.len())
}

/// Makes the empty `directory` a disk that begins as `source`, which nobody will write again.
pub fn layer_over(source: &Path, directory: &Path) -> io::Result<()> {
    for (position, layer) in layers(source)?.iter().enumerate() {
        layer.put_in(directory, position, link_or_copy)?;
    }
    add_top(directory)
}

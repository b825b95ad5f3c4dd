//! Moves a layer's contents into the one below it.
//!
//! Only sectors that the upper layer hides are changed. So a disk that has both reads the same at
//! every moment, also after a crash, and may be in use meanwhile. No disk may have the lower
//! without the upper.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::sparse::{Data, punch_hole};
use super::{Layer, Map};

pub struct Merge {
    lower: File,
    lower_map: Option<File>,
    upper: File,
    upper_map: File,
}

fn write_zeros(file: &File, range: Range<u64>) -> io::Result<()> {
    const PIECE: usize = 1 << 20;
    let zeros = vec![0; PIECE.min((range.end - range.start) as usize)];
    let write = |at: u64| file.write_all_at(&zeros[..PIECE.min((range.end - at) as usize)], at);
    range.clone().step_by(PIECE).try_for_each(write)
}

/// The parts of `range` that are in a layer, by its map.
fn mapped(map: &Map, Range { mut start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        while start < end {
            let (is_in_layer, length) = map.run(start..end);
            start += length;
            if is_in_layer {
                return Some(start - length..start);
            }
        }
        None
    })
}

impl Merge {
    pub fn open(lower: &Layer, upper: &Layer) -> io::Result<Self> {
        let open = |path: &Path| File::options().read(true).write(true).open(path);
        Ok(Self {
            lower: open(&lower.data)?,
            lower_map: lower.map.as_deref().map(open).transpose()?,
            upper: File::open(&upper.data)?,
            upper_map: open(upper.map.as_deref().ok_or(ErrorKind::InvalidInput)?)?,
        })
    }

    /// Afterwards the upper layer can be [removed](Layer::remove). `has_room` is called with the
    /// number of bytes needed, after the hidden sectors have been freed.
    pub fn run(self, has_room: impl FnOnce(u64) -> bool) -> io::Result<()> {
        let Self { lower, lower_map, upper, upper_map } = self;
        let (old_length, length) = (lower.metadata()?.len(), upper.metadata()?.len());
        let data = Data::of(&upper)?;
        let mut map = Map::read(upper_map, length)?;
        if old_length < length {
            // What lies past the end of the layer below has needed no bits until now.
            data.extents
                .iter()
                .for_each(|extent| map.mark(extent.start.max(old_length)..extent.end));
            map.store()?;
            lower.set_len(length)?;
        }
        for range in mapped(&map, 0..old_length) {
            match punch_hole(&lower, range.clone()) {
                Err(error) if error.kind() == ErrorKind::Unsupported => write_zeros(&lower, range),
                outcome => outcome,
            }?;
        }
        if !has_room(upper.metadata()?.blocks() * 512) {
            return Err(ErrorKind::StorageFull.into());
        }
        for extent in &data.extents {
            mapped(&map, extent.clone()).try_for_each(|range| data.copy(range, &lower))?;
        }
        lower.sync_all()?;
        let Some(file) = lower_map else { return Ok(()) };
        let mut lower_map = Map::read(file, length)?;
        mapped(&map, 0..length).for_each(|range| lower_map.mark(range));
        lower_map.store()
    }
}

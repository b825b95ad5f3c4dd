//! A disk is a raw sparse file, or a directory of layers that it shares with other disks.
//!
//! The lowest layer is a raw file. Each other has the sectors that were written to it at their own
//! offsets, and a map of which those are. So sharing needs nothing of the file system but hard
//! links.

mod chain;
mod layout;
mod map;
mod merge;
mod sparse;

pub use self::chain::{Chain, copy, open_files};
pub use self::layout::{
    Layer, MAX_LAYERS, add_top, layer_over, layers, link_or_copy, written_file,
};
pub use self::map::{Map, MapUpdate};
pub use self::merge::Merge;
#[cfg(target_os = "linux")]
pub(crate) use self::sparse::PUNCH_HOLE;
pub use self::sparse::{copy_ranges, extents, punch_hole, reflink};

//! A disk is a raw sparse file, or a directory of layers that shares such a file with others.
//!
//! The layers are `base`, which is never written; `top`, with each written sector at its own offset;
//! and `map`, which says which sectors those are. So sharing needs nothing of the file system.

mod map;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub use self::map::Map;

const BASE: &str = "base";
const TOP: &str = "top";
const MAP: &str = "map";

/// The file that takes the guest's writes, and whose length is the disk's.
pub fn written_file(disk: &Path) -> PathBuf {
    if disk.is_dir() { disk.join(TOP) } else { disk.into() }
}

/// The base and the map, if the disk has layers.
pub fn open_layers(disk: &Path) -> io::Result<Option<(File, Map)>> {
    if !disk.is_dir() {
        return Ok(None);
    }
    let base = File::open(disk.join(BASE))?;
    let map = Map::open(&disk.join(MAP), base.metadata()?.len())?;
    Ok(Some((base, map)))
}

/// Gives `target` the contents of a file that nobody will write again.
pub fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::hard_link(source, target).or_else(|_| copy(source, target))
}

/// Makes the empty `directory` a disk that begins as the raw file `base`, whatever its size at once.
pub fn layer_over(base: &Path, directory: &Path) -> io::Result<()> {
    link_or_copy(base, &directory.join(BASE))?;
    File::create_new(directory.join(TOP))?.set_len(base.metadata()?.len())?;
    Map::create(&directory.join(MAP))
}

/// Writes a disk of either kind as a new raw file, with its holes. Where the file system can share
/// blocks between files, it does.
pub fn copy(disk: &Path, target: &Path) -> io::Result<()> {
    if cfg!(target_os = "macos") && disk.is_file() {
        return fs::copy(disk, target).map(drop);
    }
    let (top, layers) = (File::open(written_file(disk))?, open_layers(disk)?);
    let mut copy = File::create_new(target)?;
    copy.set_len(top.metadata()?.len())?;
    let base = layers.iter().map(|(base, _)| (base, false));
    for (mut file, is_top) in base.chain([(&top, true)]) {
        for Range { mut start, end } in extents(file)? {
            while start < end {
                let whole = (true, end - start);
                let (is_in_top, length) =
                    layers.as_ref().map_or(whole, |(_, map)| map.run(start..end));
                if is_in_top == is_top {
                    file.seek(SeekFrom::Start(start))?;
                    copy.seek(SeekFrom::Start(start))?;
                    io::copy(&mut file.take(length), &mut copy)?;
                }
                start += length;
            }
        }
    }
    Ok(())
}

/// The parts of a file that are not holes.
pub(crate) fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let next = |kind: libc::c_int, from: u64| {
        // SAFETY: `lseek` touches no memory.
        let found = unsafe { libc::lseek(file.as_raw_fd(), from as libc::off_t, kind) };
        u64::try_from(found).map_err(|_| io::Error::last_os_error())
    };
    let (mut extents, mut end) = (Vec::new(), 0);
    loop {
        match next(libc::SEEK_DATA, end) {
            Ok(start) => {
                end = next(libc::SEEK_HOLE, start)?;
                extents.push(start..end);
            }
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => return Ok(extents),
            Err(error) => return Err(error),
        }
    }
}

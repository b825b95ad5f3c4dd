//! A disk is a raw sparse file, or a directory of layers that shares such a file with others.
//!
//! The layers are `base`, which is never written; `top`, with each written sector at its own offset;
//! and `map`, which says which sectors those are. So sharing needs nothing of the file system.

mod map;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use self::map::{Map, MapUpdate};

const BASE: &str = "base";
const TOP: &str = "top";
const MAP: &str = "map";

/// The file that takes the guest's writes, and whose length is the disk's.
pub fn written_file(disk: &Path) -> PathBuf {
    if disk.is_dir() { disk.join(TOP) } else { disk.into() }
}

/// The file below the one that is written, if the disk has layers.
pub fn base_file(disk: &Path) -> Option<PathBuf> {
    disk.is_dir().then(|| disk.join(BASE))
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

/// Makes the empty `directory` a disk that begins as `base`. That takes no time for a raw file, and
/// for layers that of copying what has been written to them.
pub fn layer_over(base: &Path, directory: &Path) -> io::Result<()> {
    if base.is_dir() {
        link_or_copy(&base.join(BASE), &directory.join(BASE))?;
        return [TOP, MAP].iter().try_for_each(|own| copy(&base.join(own), &directory.join(own)));
    }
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
    let top = File::open(written_file(disk))?;
    let layers = open_layers(disk)?;
    let copy = File::create_new(target)?;
    copy.set_len(top.metadata()?.len())?;
    let base = layers.iter().map(|(base, _)| (base, false));
    for (file, is_top) in base.chain([(&top, true)]) {
        let extents = extents(file)?;
        let facts = file.metadata()?;
        // NFS 3 and ramfs call a whole file data, and so may ZFS while it is being written.
        let hides_holes =
            extents.first() == Some(&(0..facts.len())) && facts.blocks() * 512 < facts.len();
        for Range { mut start, end } in extents {
            while start < end {
                let whole = (true, end - start);
                let (is_in_top, length) =
                    layers.as_ref().map_or(whole, |(_, map)| map.run(start..end));
                if is_in_top == is_top && hides_holes {
                    copy_all_but_zeros(file, start..start + length, &copy)?;
                } else if is_in_top == is_top {
                    copy_ranges(file, &copy, std::slice::from_ref(&(start..start + length)))?;
                }
                start += length;
            }
        }
    }
    Ok(())
}

/// Each goes to its own offset.
pub fn copy_ranges(mut source: &File, mut target: &File, ranges: &[Range<u64>]) -> io::Result<()> {
    for Range { start, end } in ranges {
        source.seek(SeekFrom::Start(*start))?;
        target.seek(SeekFrom::Start(*start))?;
        if io::copy(&mut source.take(end - start), &mut target)? < end - start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

fn copy_all_but_zeros(source: &File, range: Range<u64>, target: &File) -> io::Result<()> {
    const PIECE: usize = 64 << 10;
    let mut buffer = vec![0; PIECE];
    let zeros = vec![0; PIECE];
    for at in range.clone().step_by(PIECE) {
        let piece = &mut buffer[..(range.end - at).min(PIECE as u64) as usize];
        source.read_exact_at(piece, at)?;
        if *piece != zeros[..piece.len()] {
            target.write_all_at(piece, at)?;
        }
    }
    Ok(())
}

/// The parts of a file that are not holes.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let next = |kind: libc::c_int, from: u64| {
        // SAFETY: `lseek` touches no memory.
        let found = unsafe { libc::lseek(file.as_raw_fd(), from as libc::off_t, kind) };
        u64::try_from(found).map_err(|_| io::Error::last_os_error())
    };
    let mut extents = Vec::new();
    let mut end = 0;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_that_pass_for_data_become_holes() {
        let mut bytes = vec![0; 8 << 20];
        let first = 512;
        let last = bytes.len() - 513;
        (bytes[first], bytes[last]) = (1, 2);
        let [source, mut target] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        source.write_all_at(&bytes, 0).unwrap();
        source.write_all_at(b"outside", last as u64 + 1).unwrap();
        target.set_len(bytes.len() as u64).unwrap();

        copy_all_but_zeros(&source, first as u64..last as u64 + 1, &target).unwrap();
        assert!(target.metadata().unwrap().blocks() * 512 < 1 << 20);
        let mut copied = Vec::new();
        target.read_to_end(&mut copied).unwrap();
        assert!(copied == bytes);
    }
}

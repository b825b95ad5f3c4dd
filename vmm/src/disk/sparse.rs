//! Files with holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

/// A file's data extents.
pub(super) struct Data<'a> {
    file: &'a File,
    pub extents: Vec<Range<u64>>,
    /// NFS 3 and ramfs report a whole file as data, and so may ZFS while the file is being written.
    hides_holes: bool,
}

impl<'a> Data<'a> {
    pub fn of(file: &'a File) -> io::Result<Self> {
        let (extents, facts) = (extents(file)?, file.metadata()?);
        let hides_holes =
            extents.first() == Some(&(0..facts.len())) && facts.blocks() * 512 < facts.len();
        Ok(Self { file, extents, hides_holes })
    }

    /// Copies `range`, in which `target` must hold only zeros.
    pub fn copy(&self, range: Range<u64>, target: &File) -> io::Result<()> {
        match self.hides_holes {
            true => copy_all_but_zeros(self.file, range, target),
            false => copy_ranges(self.file, target, &[range]),
        }
    }
}

#[cfg(target_os = "linux")]
pub(crate) const PUNCH_HOLE: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;

#[cfg(target_os = "linux")]
pub fn punch_hole(file: &File, Range { start, end }: Range<u64>) -> io::Result<()> {
    let (offset, length) = (start as libc::off_t, (end - start) as libc::off_t);
    // SAFETY: `fallocate` touches no memory.
    match unsafe { libc::fallocate(file.as_raw_fd(), PUNCH_HOLE, offset, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes `target` a copy that shares all blocks with `source`, if the file system can.
#[cfg(target_os = "linux")]
pub fn reflink(source: &File, target: &File) -> bool {
    // SAFETY: this request takes a descriptor, and touches no memory.
    unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONE, source.as_raw_fd()) == 0 }
}

// A Mac's disks have no layers, and its copies share their blocks anyway.
#[cfg(not(target_os = "linux"))]
pub fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub fn reflink(_: &File, _: &File) -> bool {
    false
}

/// Copies each range to the same offset in `target`.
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

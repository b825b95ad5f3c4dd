//! Moves RAM that is shared with another VMM to the disk and back, as swap would.

use std::fs::File;
use std::io;
use std::ops::Range;

use vmm_sys_util::fallocate::{FallocateMode, fallocate};

use crate::disk::{copy_ranges, extents};

/// A client that arrives during a page-out waits for about this much to be written.
const BATCH_BYTES: u64 = 64 << 20;

pub(crate) struct PagedOut {
    ram: File,
    swap: File,
    extents: Vec<Range<u64>>,
}

impl PagedOut {
    /// Pages `ram` out. Nothing may touch it until it is paged in. Returns `None` if the guest
    /// `is_wanted` before the copy is complete. In that case, and after a failure, `ram` is
    /// unchanged.
    pub fn new(ram: File, swap: File, is_wanted: impl Fn() -> bool) -> io::Result<Option<Self>> {
        let cut = |Range { start, end }: Range<u64>| {
            (start..end).step_by(BATCH_BYTES as usize).map(move |at| at..end.min(at + BATCH_BYTES))
        };
        let extents: Vec<_> = extents(&ram)?.into_iter().flat_map(cut).collect();
        for batch in
            extents.chunk_by(|one, next| one.start / BATCH_BYTES == next.start / BATCH_BYTES)
        {
            copy_ranges(&ram, &swap, batch)?;
            // A failing disk must show now, and only clean pages leave the host's cache.
            swap.sync_data()?;
            if is_wanted() {
                return Ok(None);
            }
        }
        fallocate(&ram, FallocateMode::PunchHole, true, 0, ram.metadata()?.len())?;
        Ok(Some(Self { ram, swap, extents }))
    }

    pub fn page_in(self) -> io::Result<()> {
        copy_ranges(&self.swap, &self.ram, &self.extents)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn ram_is_given_up_only_once_the_disk_has_it_and_comes_back() {
        let ram = tempfile::tempfile_in("/dev/shm").unwrap();
        let places = [4090, 3 << 20, BATCH_BYTES - 4, 3 * BATCH_BYTES - 8];
        places.iter().for_each(|at| ram.write_all_at(&u64::to_le_bytes(*at), *at).unwrap());
        let blocks = || ram.metadata().unwrap().blocks();
        let before = blocks();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let page_out =
            |swap, is_wanted| PagedOut::new(ram.try_clone().unwrap(), swap, || is_wanted);
        assert!(page_out(full, false).is_err());
        assert!(page_out(tempfile::tempfile().unwrap(), true).unwrap().is_none());
        assert_eq!(blocks(), before);

        let paged = page_out(tempfile::tempfile().unwrap(), false).unwrap().unwrap();
        assert_eq!(blocks(), 0);
        paged.page_in().unwrap();
        assert_eq!(blocks(), before);
        for at in places {
            let mut bytes = [0; 8];
            ram.read_exact_at(&mut bytes, at).unwrap();
            assert_eq!(u64::from_le_bytes(bytes), at);
        }
    }
}

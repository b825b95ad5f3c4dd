//! The guest's RAM as a sparse file, which any number of machines can map and share.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{HUGE_PAGE, Memory};

const BLOCK: usize = 4096;
/// In an entry of `/proc/self/pagemap`: the page is in memory, or in swap.
const HAS_CONTENTS: u64 = 3 << 62;

/// The offsets in the file of the huge pages that hold anything. Only those are mapped from it, so
/// the rest cost nothing until they are touched, and can then be huge.
pub type Chunks = BTreeSet<u64>;

/// Each chunk's offset in the file, its address, and its length.
fn all_chunks(memory: &Memory) -> impl Iterator<Item = (u64, *mut u8, usize)> {
    memory.iter().flat_map(|region| {
        let start = region.start_addr().0;
        let length = region.len() as usize;
        (0..length).step_by(HUGE_PAGE).map(move |at| {
            (start + at as u64, region.as_ptr().wrapping_add(at), HUGE_PAGE.min(length - at))
        })
    })
}

/// Reports which pages have been touched. Reading the pages to find out would take time
/// proportional to the machine's memory.
pub struct PageMap(Option<File>);

impl PageMap {
    /// Call before confinement, which forbids opening the file. On a kernel without it, every page
    /// counts as touched.
    pub fn open() -> Self {
        Self(File::open("/proc/self/pagemap").ok())
    }

    fn is_untouched(&self, start: *const u8, length: usize) -> bool {
        let Some(file) = &self.0 else { return false };
        // SAFETY: `sysconf` touches no memory.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let mut entries = vec![[0; 8]; length / page];
        file.read_exact_at(entries.as_flattened_mut(), (start.addr() / page * 8) as u64).is_ok()
            && entries.iter().all(|entry| u64::from_ne_bytes(*entry) & HAS_CONTENTS == 0)
    }
}

/// `mapped` are the chunks that came from an earlier file.
///
/// # Safety
/// No vCPU and no device may be running.
pub unsafe fn write(
    memory: &Memory,
    page_map: &PageMap,
    mapped: &Chunks,
    file: &File,
) -> io::Result<Chunks> {
    let mut written = Chunks::new();
    for (offset, start, length) in all_chunks(memory) {
        if !mapped.contains(&offset) && page_map.is_untouched(start, length) {
            continue;
        }
        // SAFETY: the chunk is mapped, and the caller promises that nothing changes it.
        let bytes = unsafe { std::slice::from_raw_parts(start, length) };
        let is_zero: Vec<bool> = bytes.chunks(BLOCK).map(|block| block == [0; BLOCK]).collect();
        let mut at = 0;
        for run in is_zero.chunk_by(|one, other| one == other) {
            if !run[0] {
                file.write_all_at(&bytes[at..at + run.len() * BLOCK], offset + at as u64)?;
                written.insert(offset);
            }
            at += run.len() * BLOCK;
        }
    }
    file.set_len(written.last().map_or(0, |last| last + HUGE_PAGE as u64))?;
    Ok(written)
}

/// Pages are read when they are first touched, and copied when they are first written.
///
/// # Safety
/// Nothing may be using `memory` yet.
pub unsafe fn map(memory: &Memory, chunks: &Chunks, file: &File) -> io::Result<()> {
    if chunks.last().is_some_and(|last| {
        file.metadata().is_ok_and(|file| file.len() < last.saturating_add(HUGE_PAGE as u64))
    }) {
        return Err(io::Error::other("its memory file is truncated"));
    }
    let wanted: Vec<_> =
        all_chunks(memory).filter(|(offset, ..)| chunks.contains(offset)).collect();
    for run in wanted.chunk_by(|one, next| one.0 + one.2 as u64 == next.0) {
        let (offset, start, _) = run[0];
        let length = run.iter().map(|chunk| chunk.2).sum();
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: this replaces a part of one region, whose owner unmaps it with the rest.
        unsafe {
            if libc::mmap(
                start.cast(),
                length,
                rights,
                flags,
                file.as_raw_fd(),
                offset as libc::off_t,
            ) == libc::MAP_FAILED
            {
                return Err(io::Error::last_os_error());
            }
            libc::madvise(start.cast(), length, libc::MADV_DONTDUMP);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_confined_thread_can_tell_which_pages_are_untouched() {
        let memory = Memory::anonymous(&[(0, 8 << 20)]).unwrap();
        memory.write_obj(1_u8, GuestAddress(0)).unwrap();
        let config = serde_json::json!({
            "cpus": 1, "memory_bytes": 0, "kernel": "", "initramfs": "", "command_line": "", "disks": [], "shares": [],
        });
        let page_map = PageMap::open();
        let look = || {
            crate::confine(&serde_json::from_value(config).unwrap()).unwrap();
            all_chunks(&memory)
                .map(|(_, start, length)| page_map.is_untouched(start, length))
                .collect()
        };
        let untouched: Vec<bool> = std::thread::scope(|scope| scope.spawn(look).join().unwrap());
        assert_eq!([untouched[0], untouched[3]], [false, true]);
    }

    #[test]
    fn memory_comes_back_through_two_saves_and_only_what_is_used_is_stored() {
        const RANGES: [(u64, u64); 2] = [(0, 9 << 20), (4 << 30, 4 << 30)];
        let mut memory = Memory::anonymous(&RANGES).unwrap();
        let mut chunks = Chunks::new();
        let places = [[0xfff, (9 << 20) - 8], [(4 << 30) + (2 << 20) - 4, 7 << 30]];
        let mut files = Vec::new();
        for addresses in places {
            addresses.iter().for_each(|at| memory.write_obj(!at, GuestAddress(*at)).unwrap());
            let file = tempfile::tempfile().unwrap();
            let next = Memory::anonymous(&RANGES).unwrap();
            // SAFETY: no machine has these.
            unsafe {
                chunks = write(&memory, &PageMap::open(), &chunks, &file).unwrap();
                map(&next, &chunks, &file).unwrap();
            }
            assert!(file.metadata().unwrap().blocks() < 4096);
            files.push(file);
            memory = next;
        }
        for at in places.as_flattened() {
            assert_eq!(memory.read_obj::<u64>(GuestAddress(*at)).unwrap(), !at);
        }
        let mut stored = [0];
        memory.write_obj(7_u8, GuestAddress(0)).unwrap();
        files[1].read_exact_at(&mut stored, 0).unwrap();
        assert_eq!((stored, chunks.len()), ([0], 5));
    }
}

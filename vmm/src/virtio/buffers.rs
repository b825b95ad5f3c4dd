//! Views of guest memory that a system call can use directly.
//!
//! The guest may change this memory at any time, so Rust never holds a reference into it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

use crate::Memory;

/// Linux's `IOV_MAX`: the most pieces in one vectored call.
pub const MAX_PIECES: usize = 1024;
const RWF_NOWAIT: libc::c_int = 8;

/// Pieces of guest memory, seen as one run of bytes.
#[derive(Clone)]
pub struct Buffers {
    /// Each lies wholly inside `memory`.
    pieces: Vec<libc::iovec>,
    length: usize,
    memory: Memory,
}

// SAFETY: the pointers are into `memory`, which this value keeps mapped and any thread may use.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn new(memory: Memory) -> Self {
        Self { pieces: Vec::new(), length: 0, memory }
    }

    /// Adds a range of guest memory, unless part of it is not RAM or there are too many pieces.
    pub fn push(&mut self, address: GuestAddress, length: usize) -> Option<()> {
        for slice in self.memory.get_slices(address, length) {
            let slice = slice.ok().filter(|_| self.pieces.len() < MAX_PIECES)?;
            self.pieces.push(libc::iovec {
                iov_base: slice.ptr_guard_mut().as_ptr().cast(),
                iov_len: slice.len(),
            });
            self.length += slice.len();
        }
        Some(())
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn pieces(&self) -> &[libc::iovec] {
        &self.pieces
    }

    /// The guest-physical ranges of the pieces, which stay valid after this mapping is gone.
    pub fn guest_ranges(&self) -> Vec<(u64, usize)> {
        let range = |piece: &libc::iovec| {
            self.memory.iter().find_map(|region| {
                let offset = piece.iov_base.addr().checked_sub(region.as_ptr().addr())? as u64;
                (offset < region.len()).then(|| (region.start_addr().0 + offset, piece.iov_len))
            })
        };
        self.pieces.iter().filter_map(range).collect()
    }

    fn pieces_between(&self, offset: usize, length: usize) -> impl Iterator<Item = libc::iovec> {
        let mut skip = offset;
        let mut wanted = length;
        self.pieces.iter().filter_map(move |piece| {
            let start = skip.min(piece.iov_len);
            let iov_len = (piece.iov_len - start).min(wanted);
            skip -= start;
            wanted -= iov_len;
            (iov_len > 0).then_some(libc::iovec {
                iov_base: piece.iov_base.wrapping_byte_add(start),
                iov_len,
            })
        })
    }

    /// At most `length` bytes from `offset` on.
    pub fn part(&self, offset: usize, length: usize) -> Self {
        let mut part = Self::new(self.memory.clone());
        part.append(self, offset, length);
        part
    }

    /// Adds at most `length` bytes of `other`, a view of the same memory, from `offset` on.
    pub fn append(&mut self, other: &Self, offset: usize, length: usize) {
        assert!(std::ptr::eq(&*self.memory, &*other.memory), "buffers of different machines");
        for piece in other.pieces_between(offset, length) {
            self.length += piece.iov_len;
            self.pieces.push(piece);
        }
    }

    fn slices(&self, offset: usize, length: usize) -> impl Iterator<Item = VolatileSlice<'_>> {
        // SAFETY: each piece is mapped while `self` lives, and is only ever accessed as volatile.
        self.pieces_between(offset, length)
            .map(|piece| unsafe { VolatileSlice::new(piece.iov_base.cast(), piece.iov_len) })
    }

    /// Copies as much as there is from `offset` on, and returns how much that was.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> usize {
        self.slices(offset, bytes.len())
            .fold(0, |done, slice| done + slice.copy_to(&mut bytes[done..]))
    }

    pub fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read_at(offset, &mut bytes) == N).then_some(bytes)
    }

    /// Copies as much as fits from `offset` on, and returns how much that was.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> usize {
        self.slices(offset, bytes.len()).fold(0, |done, slice| {
            slice.copy_from(&bytes[done..]);
            done + slice.len()
        })
    }

    fn count(&self) -> libc::c_int {
        self.pieces.len().min(MAX_PIECES) as libc::c_int
    }

    /// Reads from a stream, or from a file at `offset`.
    pub fn fill_from(&self, source: RawFd, offset: Option<u64>) -> io::Result<usize> {
        let pieces = self.pieces.as_ptr();
        let count = self.count();
        // SAFETY: the kernel writes only to the pieces, which are mapped guest memory.
        transferred(unsafe {
            match offset {
                Some(offset) => libc::preadv(source, pieces, count, offset as libc::off_t),
                None => libc::readv(source, pieces, count),
            }
        })
    }

    /// Fails unless the host has those bytes in its cache, or some of them. Many file systems
    /// always fail.
    pub fn fill_from_cache(&self, file: RawFd, offset: u64) -> io::Result<usize> {
        let (pieces, count) = (self.pieces.as_ptr(), self.count());
        // SAFETY: the kernel writes only to the pieces, which are mapped guest memory. Older
        // releases of musl have no function for this call.
        transferred(unsafe {
            libc::syscall(libc::SYS_preadv2, file, pieces, count, offset, 0_u64, RWF_NOWAIT)
                as isize
        })
    }

    pub fn write_to_file(&self, file: RawFd, offset: u64) -> io::Result<usize> {
        // SAFETY: the kernel only reads the pieces, which are mapped guest memory.
        transferred(unsafe {
            libc::pwritev(file, self.pieces.as_ptr(), self.count(), offset as libc::off_t)
        })
    }

    pub fn send_to(&self, socket: &impl AsRawFd) -> io::Result<usize> {
        // SAFETY: all zeros is an empty message. The kernel only reads the pieces, which are mapped
        // guest memory.
        transferred(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) =
                (self.pieces.as_ptr().cast_mut(), self.count() as _);
            libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        })
    }

    /// Gives every whole page back to the host. Its contents are lost.
    pub fn release(&self) {
        // SAFETY: `sysconf` touches no memory.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        for piece in &self.pieces {
            let start = piece.iov_base.map_addr(|address| address.next_multiple_of(page));
            let length =
                (piece.iov_base.addr() + piece.iov_len).saturating_sub(start.addr()) / page * page;
            // SAFETY: the range lies inside the piece, so only the guest's own contents are lost.
            unsafe { libc::madvise(start, length, libc::MADV_DONTNEED) };
        }
    }
}

fn transferred(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

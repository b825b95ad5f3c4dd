pub(crate) mod image;
pub(crate) mod paging;

use std::io;
use std::ops::Deref;
use std::sync::Arc;

use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

const HUGE_PAGE: usize = 2 << 20;

/// The guest's RAM. It stays mapped for as long as any clone lives.
#[derive(Clone)]
pub struct Memory(Arc<Mappings>);

struct Mappings {
    guest: GuestMemoryMmap,
    /// What the regions of `guest` point into, where they do not own their pages.
    _reservations: Vec<MmapRegion>,
}

impl Memory {
    /// Zeroed RAM at each `(address, length)`, which costs the host nothing until it is touched.
    pub fn anonymous(ranges: &[(u64, u64)]) -> io::Result<Self> {
        let mut regions = Vec::new();
        let mut reservations = Vec::new();
        for &(address, length) in ranges {
            let length = length as usize;
            // KVM maps huge pages only where the host's and the guest's addresses are aligned
            // alike.
            let reservation = MmapRegion::new(length + HUGE_PAGE).map_err(io::Error::other)?;
            let start =
                reservation.as_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            // SAFETY: the range lies inside `reservation`, which is kept as long as the region is.
            // The advice changes no contents.
            let mapping = unsafe {
                libc::madvise(start.cast(), length, libc::MADV_HUGEPAGE);
                libc::madvise(start.cast(), length, libc::MADV_DONTDUMP);
                MmapRegion::build_raw(start, length, reservation.prot(), reservation.flags())
            };
            let region =
                GuestRegionMmap::new(mapping.map_err(io::Error::other)?, GuestAddress(address));
            regions.push(region.ok_or(io::ErrorKind::InvalidInput)?);
            reservations.push(reservation);
        }
        Self::assemble(regions, reservations)
    }

    /// RAM that another process has shared.
    pub(crate) fn shared(regions: Vec<GuestRegionMmap>) -> io::Result<Self> {
        Self::assemble(regions, Vec::new())
    }

    fn assemble(regions: Vec<GuestRegionMmap>, reservations: Vec<MmapRegion>) -> io::Result<Self> {
        let guest = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?;
        Ok(Self(Arc::new(Mappings { guest, _reservations: reservations })))
    }
}

impl Deref for Memory {
    type Target = GuestMemoryMmap;

    fn deref(&self) -> &GuestMemoryMmap {
        &self.0.guest
    }
}

//! Which sectors a layer has: a header, and then a bit for each, sparse.
//!
//! A bit is only ever set, and is stored only after its sector is. So a crash at any moment loses
//! nothing but writes that the guest had not flushed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

/// The number is the format's version. Version 2 marks a top that has more than a base below it,
/// because an older Slipway would miss the other layers.
const HEADERS: [&[u8; 19]; 2] = [b"slipway disk map 1\n", b"slipway disk map 2\n"];
const SECTOR: u64 = 512;
const PAGE: u64 = 4096;
const SECTORS_IN_A_PAGE: u64 = PAGE * 8;

pub struct Map {
    file: Arc<File>,
    /// The length of the layer below.
    base_bytes: u64,
    /// The bitmap's pages, keyed by page number in the file. Page 0 is the header.
    pages: BTreeMap<u64, Vec<u8>>,
    unstored: BTreeSet<u64>,
}

/// A copy of the pages that have changed, which another thread can store.
pub struct MapUpdate {
    file: Arc<File>,
    pages: Vec<(u64, Vec<u8>)>,
}

impl MapUpdate {
    /// The top must have been synced since this was taken.
    pub fn store(&self) -> io::Result<()> {
        for (number, page) in &self.pages {
            self.file.write_all_at(page, number * PAGE)?;
        }
        if self.pages.is_empty() { Ok(()) } else { self.file.sync_data() }
    }
}

/// A sector's page, its byte there, and its bit.
fn place(sector: u64) -> (u64, usize, u8) {
    (1 + sector / SECTORS_IN_A_PAGE, (sector % SECTORS_IN_A_PAGE / 8) as usize, 1 << (sector % 8))
}

impl Map {
    pub(super) fn create(path: &Path, layers_below: usize) -> io::Result<()> {
        fs::write(path, HEADERS[usize::from(layers_below > 1)])
    }

    pub(super) fn read(file: File, base_bytes: u64) -> io::Result<Self> {
        let mut header = [0; HEADERS[0].len()];
        if file.read_exact_at(&mut header, 0).is_err() || !HEADERS.contains(&&header) {
            return Err(io::Error::other("its map is damaged, or from a newer Slipway"));
        }
        let mut pages = BTreeMap::new();
        for extent in super::extents(&file)? {
            for number in (extent.start / PAGE).max(1)..extent.end.div_ceil(PAGE) {
                let mut page = vec![0; PAGE as usize];
                // A full disk may have truncated the last page.
                file.read_at(&mut page, number * PAGE)?;
                pages.insert(number, page);
            }
        }
        Ok(Self { file: file.into(), base_bytes, pages, unstored: BTreeSet::new() })
    }

    /// Whether the start of `bytes` is in this layer, and for how many of them that stays so.
    pub fn run(&self, bytes: Range<u64>) -> (bool, u64) {
        // Past the end of the layer below, a disk that has grown starts out as zeros.
        if bytes.start >= self.base_bytes {
            return (true, bytes.end - bytes.start);
        }
        let end = bytes.end.min(self.base_bytes);
        let (number, ..) = place(bytes.start / SECTOR);
        let end = end.min(number * SECTORS_IN_A_PAGE * SECTOR);
        let Some(page) = self.pages.get(&number) else { return (false, end - bytes.start) };
        let is_set = |sector: u64| matches!(place(sector), (_, byte, bit) if page[byte] & bit != 0);
        let mut sectors = bytes.start / SECTOR..end.div_ceil(SECTOR);
        let is_here = is_set(sectors.start);
        let change = sectors.find(|sector| is_set(*sector) != is_here);
        (is_here, change.map_or(end, |sector| sector * SECTOR) - bytes.start)
    }

    /// Notes that these whole sectors have been written to this layer, or have become a hole in it.
    pub fn mark(&mut self, bytes: Range<u64>) {
        let (mut sector, end) =
            (bytes.start / SECTOR, bytes.end.min(self.base_bytes).div_ceil(SECTOR));
        while sector < end {
            let (number, ..) = place(sector);
            let page = self.pages.entry(number).or_insert_with(|| vec![0; PAGE as usize]);
            let mut has_changed = false;
            let end_in_page = end.min(number * SECTORS_IN_A_PAGE);
            for (_, byte, bit) in (sector..end_in_page).map(place) {
                has_changed |= page[byte] & bit == 0;
                page[byte] |= bit;
            }
            if has_changed {
                self.unstored.insert(number);
            }
            sector = end_in_page;
        }
    }

    /// Takes the changed pages. Store or give back this update before taking another.
    pub fn take_update(&mut self) -> MapUpdate {
        let numbers = std::mem::take(&mut self.unstored).into_iter();
        let pages = numbers.map(|number| (number, self.pages[&number].clone())).collect();
        MapUpdate { file: Arc::clone(&self.file), pages }
    }

    /// Takes back an update that could not be stored.
    pub fn give_back(&mut self, update: MapUpdate) {
        self.unstored.extend(update.pages.into_iter().map(|(number, _)| number));
    }

    /// The top must have been synced since the last mark.
    pub fn store(&mut self) -> io::Result<()> {
        let update = self.take_update();
        update.store().inspect_err(|_| self.give_back(update))
    }
}

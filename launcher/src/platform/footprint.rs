//! Measures files on the host's disk, counting a file with several hard links once.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

struct CountedFile {
    bytes: u64,
    /// The number of the file's hard links that have not been added.
    other_links: u64,
}

/// The files that have been added, by device and inode.
#[derive(Default)]
pub struct Footprint(HashMap<(u64, u64), CountedFile>);

impl Footprint {
    /// Adds a file or a directory, and returns the bytes that were not counted before. `path` may
    /// be a symbolic link. Links below it are not followed.
    pub fn add(&mut self, path: &Path) -> u64 {
        fs::metadata(path).map_or(0, |metadata| self.add_entry(path, &metadata))
    }

    fn add_entry(&mut self, path: &Path, metadata: &Metadata) -> u64 {
        if metadata.is_dir() {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            return entries
                .filter_map(|entry| Some(self.add_entry(&entry.path(), &entry.metadata().ok()?)))
                .sum();
        }
        let key = (metadata.dev(), metadata.ino());
        if let Some(file) = self.0.get_mut(&key) {
            file.other_links = file.other_links.saturating_sub(1);
            return 0;
        }
        let bytes = metadata.blocks() * 512;
        self.0.insert(key, CountedFile { bytes, other_links: metadata.nlink().saturating_sub(1) });
        bytes
    }

    /// What removing all the added paths would free.
    pub fn unshared_bytes(&self) -> u64 {
        self.0.values().filter(|file| file.other_links == 0).map(|file| file.bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linked_file_counts_once_and_is_freed_with_its_last_link() {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let file = first.path().join("file");
        fs::write(&file, vec![7; 1 << 16]).unwrap();
        fs::hard_link(&file, second.path().join("link")).unwrap();
        let mut footprint = Footprint::default();
        let bytes = footprint.add(first.path());
        assert!(bytes > 0);
        assert_eq!(footprint.unshared_bytes(), 0);
        assert_eq!(footprint.add(second.path()), 0);
        assert_eq!(footprint.unshared_bytes(), bytes);
    }
}

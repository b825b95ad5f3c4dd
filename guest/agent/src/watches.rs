//! Finds the files of a share that any process watches. Only each process's `fdinfo` shows that.

use std::collections::HashSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::sys::stat;

#[derive(Default)]
pub struct Watches {
    inodes: HashSet<u64>,
    /// fanotify can watch a whole mount or file system.
    has_any_file: bool,
}

fn entries(directory: PathBuf) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

impl Watches {
    /// Collects the watches on `root`'s file system.
    pub fn of(root: &Path) -> nix::Result<Self> {
        let device = stat::stat(root)?.st_dev;
        let device = stat::major(device) << 20 | stat::minor(device);
        let mut watches = Self::default();
        let is_watcher = |descriptor: &fs::DirEntry| {
            let kinds = ["anon_inode:inotify", "anon_inode:[fanotify]"].map(Path::new);
            fs::read_link(descriptor.path()).is_ok_and(|file| kinds.contains(&file.as_path()))
        };
        for process in entries("/proc".into()).map(|entry| entry.path()) {
            for descriptor in entries(process.join("fd")).filter(is_watcher) {
                let text = fs::read_to_string(process.join("fdinfo").join(descriptor.file_name()));
                text.unwrap_or_default().lines().for_each(|line| watches.add(line, device));
            }
        }
        Ok(watches)
    }

    fn add(&mut self, line: &str, device: u64) {
        let number = |key: &str| {
            let digits = line.split(' ').find_map(|word| word.strip_prefix(key))?;
            u64::from_str_radix(digits, 16).ok()
        };
        match (number("sdev:") == Some(device), number("ino:")) {
            (true, Some(inode)) => {
                self.inodes.insert(inode);
            }
            (is_here, _) => self.has_any_file |= is_here || line.starts_with("fanotify mnt_id:"),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.inodes.is_empty() && !self.has_any_file
    }

    pub fn include(&self, file: &OwnedFd) -> bool {
        self.has_any_file
            || stat::fstat(file).is_ok_and(|status| self.inodes.contains(&status.st_ino))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_counts_if_it_may_be_on_this_file_system() {
        let after = |line: &str| {
            let mut watches = Watches::default();
            watches.add(line, 0x2a);
            (Vec::from_iter(watches.inodes), watches.has_any_file)
        };
        assert_eq!(after("inotify wd:1 ino:1f sdev:2a mask:fff"), (vec![0x1f], false));
        assert_eq!(after("fanotify ino:1f sdev:2a mflags:0 mask:1"), (vec![0x1f], false));
        assert_eq!(after("inotify wd:1 ino:1f sdev:2b mask:fff"), (vec![], false));
        assert_eq!(after("mnt_id:\t16"), (vec![], false));
        assert_eq!(after("fanotify sdev:2a mflags:0 mask:1"), (vec![], true));
        assert_eq!(after("fanotify mnt_id:12 mflags:0 mask:1"), (vec![], true));
    }
}

//! A log of the host's files that the guest has used, from which the host can tell what a result
//! depends on.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The log ends with [`Use::Overflow`] after this many paths.
const MAX_PATHS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    /// The guest has asked whether the path exists.
    LookedUp = b'?' as isize,
    /// It has opened a file for reading, read a link, or listed a directory.
    Read = b'r' as isize,
    /// It has opened a file for writing, and kept its contents.
    Edited = b'e' as isize,
    /// It has created, emptied, renamed or removed the path.
    Changed = b'w' as isize,
    /// Further uses are missing from the log.
    Overflow = b'!' as isize,
}

/// Each entry is a [`Use`] as one byte, a path below the share's root, and a zero byte.
pub struct UseLog {
    file: File,
    logged: HashMap<PathBuf, Vec<Use>>,
}

impl UseLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(path)?;
        Ok(Self { file, logged: HashMap::new() })
    }

    /// Logs the first use of each kind.
    pub fn add(&mut self, kind: Use, path: PathBuf) -> io::Result<()> {
        let is_full = self.logged.len() >= MAX_PATHS;
        let (kind, path) = if is_full { (Use::Overflow, PathBuf::new()) } else { (kind, path) };
        if self.logged.get(&path).is_some_and(|kinds| kinds.contains(&kind)) {
            return Ok(());
        }
        self.file.write_all(&[&[kind as u8], path.as_os_str().as_bytes(), &[0]].concat())?;
        self.logged.entry(path).or_default().push(kind);
        Ok(())
    }

    /// Reads a log's entries, oldest first.
    pub fn read(path: &Path) -> io::Result<Vec<(Use, PathBuf)>> {
        let parse = |entry: &[u8]| {
            let (letter, path) = entry.split_first()?;
            let kinds = [Use::LookedUp, Use::Read, Use::Edited, Use::Changed, Use::Overflow];
            let kind = kinds.into_iter().find(|kind| *kind as u8 == *letter)?;
            Some((kind, PathBuf::from(OsStr::from_bytes(path))))
        };
        Ok(fs::read(path)?.split(|byte| *byte == 0).filter_map(parse).collect())
    }
}

//! Writes tar archives that depend on nothing but their contents.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tar::{EntryType, Header};

use crate::RecipeFile;

/// Every new entry belongs to root and dates from 1970.
pub struct TarWriter(tar::Builder<BufWriter<File>>);

pub(crate) fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

impl TarWriter {
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self(tar::Builder::new(BufWriter::with_capacity(1 << 18, file))))
    }

    pub fn file(&mut self, path: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
        self.stream(path, mode, contents.len() as u64, contents)
    }

    pub fn stream(&mut self, path: &str, mode: u32, size: u64, data: impl Read) -> io::Result<()> {
        self.0.append_data(&mut header(EntryType::Regular, mode, size), path, data)
    }

    /// Adds the host's file `source`.
    pub fn copy(&mut self, path: &str, mode: u32, source: &Path) -> Result<()> {
        let file =
            File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        Ok(self.stream(path, mode, file.metadata()?.len(), file)?)
    }

    pub fn directory(&mut self, path: &str, mode: u32) -> io::Result<()> {
        self.0.append_data(&mut header(EntryType::Directory, mode, 0), path, io::empty())
    }

    pub fn symlink(&mut self, path: &str, target: &str) -> io::Result<()> {
        self.0.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
    }

    /// Adds an entry of another archive, with its own owner and time.
    pub(crate) fn entry(&mut self, path: &str, entry: tar::Entry<impl Read>) -> io::Result<()> {
        let mut header = entry.header().clone();
        match entry.link_name()?.map(|target| target.into_owned()) {
            Some(target) => self.0.append_link(&mut header, path, target),
            None => self.0.append_data(&mut header, path, entry),
        }
    }

    pub fn recipe_files(&mut self, files: &[RecipeFile]) -> io::Result<()> {
        files.iter().try_for_each(|file| self.file(file.path, file.mode, file.contents.as_bytes()))
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.flush()
    }
}

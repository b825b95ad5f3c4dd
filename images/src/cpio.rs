//! Writes the "newc" archives that Linux unpacks as an initramfs.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::debian::deb::{self, Entry};

const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

/// Paths have no leading slash. Every entry belongs to root, and missing parents are added.
pub struct Initramfs<W: Write> {
    output: W,
    directories: HashSet<String>,
}

impl<W: Write> Initramfs<W> {
    pub fn new(output: W) -> Self {
        Self { output, directories: HashSet::new() }
    }

    pub fn directory(&mut self, path: &str, mode: u32) -> io::Result<()> {
        if self.directories.insert(path.to_owned()) {
            self.entry(path, DIRECTORY | mode, 0, io::empty())?;
        }
        Ok(())
    }

    pub fn file(&mut self, path: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
        self.stream(path, mode, contents.len() as u64, contents)
    }

    pub fn stream(&mut self, path: &str, mode: u32, size: u64, data: impl Read) -> io::Result<()> {
        self.entry(path, REGULAR | mode, size, data)
    }

    pub fn symlink(&mut self, path: &str, target: &str) -> io::Result<()> {
        // A later entry below this path must follow the link, not replace it with a directory.
        self.directories.insert(path.to_owned());
        self.entry(path, SYMLINK | 0o777, target.len() as u64, target.as_bytes())
    }

    /// Adds a Debian package's files, without running its scripts.
    pub fn package(&mut self, package: &Path) -> anyhow::Result<()> {
        deb::for_each_file(package, |path, mode, entry| {
            Ok(match entry {
                Entry::Directory => self.directory(path, mode),
                Entry::File { size, contents } => self.stream(path, mode, size, contents),
                Entry::Symlink { target } => self.symlink(path, &target),
            }?)
        })
    }

    /// Adds kernel modules under names that sort in the order given.
    pub fn modules(&mut self, directory: &str, modules: &[(&str, &[u8])]) -> io::Result<()> {
        modules.iter().enumerate().try_for_each(|(position, (name, module))| {
            self.file(&format!("{directory}/{position:02}_{name}.ko"), 0o644, module)
        })
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.entry("TRAILER!!!", 0, 0, io::empty())?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn entry(&mut self, path: &str, mode: u32, size: u64, data: impl Read) -> io::Result<()> {
        if let Some((parent, _)) = path.rsplit_once('/') {
            self.directory(parent, 0o755)?;
        }
        let short_size = u32::try_from(size)
            .map_err(|_| io::Error::other(format!("{path} is too large for an initramfs")))?;
        let name_size = path.len() as u32 + 1;
        // inode, mode, uid, gid, links, mtime, size, device (2), special device (2), name, checksum
        let fields = [0, mode, 0, 0, 1, 0, short_size, 0, 0, 0, 0, name_size, 0];
        let mut header = String::from("070701");
        header.extend(fields.map(|field| format!("{field:08x}")));
        header.push_str(path);
        header.push('\0');
        self.output.write_all(header.as_bytes())?;
        self.pad(header.len() as u64)?;
        if io::copy(&mut data.take(size), &mut self.output)? != size {
            return Err(io::Error::other(format!("{path} is shorter than its stated size")));
        }
        self.pad(size)
    }

    fn pad(&mut self, written: u64) -> io::Result<()> {
        self.output.write_all(&[0; 3][..(written.next_multiple_of(4) - written) as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_come_first_and_everything_is_aligned() {
        let mut archive = Initramfs::new(Vec::new());
        archive.file("a/b/c", 0o600, b"hello").unwrap();
        archive.symlink("a/l", "b/c").unwrap();
        let bytes = archive.finish().unwrap();

        let mut at = 0;
        let mut seen = Vec::new();
        while at < bytes.len() {
            let text = |from: usize, len: usize| str::from_utf8(&bytes[from..from + len]).unwrap();
            let field = |n: usize| usize::from_str_radix(text(at + 6 + n * 8, 8), 16).unwrap();
            assert_eq!(text(at, 6), "070701");
            let data = (at + 110 + field(11)).next_multiple_of(4);
            seen.push((text(at + 110, field(11) - 1), field(1), text(data, field(6))));
            at = (data + field(6)).next_multiple_of(4);
        }
        let expected = [
            ("a", 0o040_755, ""),
            ("a/b", 0o040_755, ""),
            ("a/b/c", 0o100_600, "hello"),
            ("a/l", 0o120_777, "b/c"),
            ("TRAILER!!!", 0, ""),
        ];
        assert_eq!(seen, expected);
    }
}

//! A kernel of the user's own in place of Debian's, such as `recipes/kernel/build` makes.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::cpio::Initramfs;

const MODULES: &str = "lib/modules";

/// A directory with `vmlinux` and `lib/modules`. Its kernel needs no module to mount the system disk.
pub struct OwnKernel<'a>(pub &'a Path);

impl OwnKernel<'_> {
    pub fn file(&self) -> PathBuf {
        self.0.join("vmlinux")
    }

    pub fn is_whole(&self) -> bool {
        self.file().is_file() && self.0.join(MODULES).is_dir()
    }

    /// Adds the kernel's modules, and its lists of built-in modules, below `root` in the archive.
    pub fn add_modules(&self, archive: &mut Initramfs<impl Write>, root: &str) -> io::Result<()> {
        let mut directories = vec![MODULES.to_owned()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(self.0.join(&directory))? {
                let entry = entry?;
                let name = format!("{directory}/{}", entry.file_name().display());
                let kind = entry.file_type()?;
                // Symbolic links are skipped: `make modules_install` links to the whole source
                // tree.
                if kind.is_dir() {
                    directories.push(name);
                } else if kind.is_file() {
                    archive.file(&format!("{root}/usr/{name}"), 0o644, &fs::read(entry.path())?)?;
                }
            }
        }
        Ok(())
    }
}

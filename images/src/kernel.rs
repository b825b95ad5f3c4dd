//! Takes Debian's kernel package apart, so that no guest spends time on decompression.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::debian::Lock;
use crate::debian::deb::{self, Entry};
use crate::unpacking::{self, Bounded};
use crate::{Architecture, Cache, Progress};

/// Only a dependency cycle makes a chain of modules this long.
const MAX_MODULE_DEPTH: usize = 64;

/// Which of Debian's kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelFlavor {
    Cloud,
    /// It has all drivers, and is several times as large.
    Generic,
}

impl KernelFlavor {
    /// As in `packages.toml`.
    pub(crate) fn set(self) -> &'static str {
        match self {
            Self::Cloud => "kernel",
            Self::Generic => "generic-kernel",
        }
    }
}

pub struct Kernel {
    /// The kernel as Debian ships it.
    pub bz_image: Vec<u8>,
    /// Everything below `usr/lib/modules`, by path, with the modules decompressed.
    pub module_tree: BTreeMap<String, Vec<u8>>,
}

/// Where a build has put the kernel as Debian ships it, which is what Apple's boot loader takes.
pub fn as_shipped(uncompressed: &Path) -> PathBuf {
    match Architecture::HOST {
        Architecture::Amd64 => uncompressed.with_file_name("bzImage"),
        Architecture::Arm64 => uncompressed.into(),
    }
}

impl Kernel {
    pub fn fetch(
        lock: &Lock,
        flavor: KernelFlavor,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut kernel = Self { bz_image: Vec::new(), module_tree: BTreeMap::new() };
        for (_, file) in lock.fetch(&[flavor.set()], cache, progress)? {
            kernel.add_package(&file)?;
        }
        ensure!(
            !kernel.bz_image.is_empty(),
            "the locked packages lack this kernel; run `slipway lock` again"
        );
        Ok(kernel)
    }

    pub(crate) fn add_package(&mut self, package: &Path) -> Result<()> {
        deb::for_each_file(package, |path, _, entry| {
            let Entry::File { contents, .. } = entry else { return Ok(()) };
            if path.starts_with("boot/vmlinuz-") {
                contents.read_to_end(&mut self.bz_image)?;
            } else if path.starts_with("usr/lib/modules/") {
                let plain_path = path.strip_suffix(".xz");
                let bytes = self.module_tree.entry(plain_path.unwrap_or(path).into()).or_default();
                match plain_path {
                    Some(_) => Bounded::new(unpacking::xz(contents)?).read_to_end(bytes)?,
                    None => contents.read_to_end(bytes)?,
                };
            }
            Ok(())
        })
    }

    /// The kernel in the form that KVM and QEMU boot. Debian's arm64 kernel is already in that
    /// form.
    pub fn uncompressed(&self) -> Result<Vec<u8>> {
        let is_arm_image = self.bz_image.get(0x38..0x3c) == Some(b"ARM\x64");
        if is_arm_image { Ok(self.bz_image.clone()) } else { self.elf() }
    }

    /// Writes the uncompressed kernel to `path`, and beside it the shipped one if that differs.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        if as_shipped(path) != path {
            fs::write(as_shipped(path), &self.bz_image)?;
        }
        Ok(fs::write(path, self.uncompressed()?)?)
    }

    /// The ELF file inside the bzImage, found as the x86 boot protocol describes.
    pub fn elf(&self) -> Result<Vec<u8>> {
        let image = &self.bz_image;
        let word = |at: usize| -> Option<usize> {
            Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize)
        };
        let payload = || -> Option<&[u8]> {
            let setup_sectors = usize::from(*image.get(0x1f1)?);
            image.get((setup_sectors + 1) * 512 + word(0x248)?..)?.get(..word(0x24c)?)
        };
        let mut elf = Vec::new();
        let packed = zstd::Decoder::new(payload().context("the kernel's boot header is damaged")?)?;
        Bounded::new(packed.single_frame())
            .read_to_end(&mut elf)
            .context("the kernel is not packed with zstd")?;
        Ok(elf)
    }

    pub(crate) fn module(&self, name: &str) -> Option<&[u8]> {
        let suffix = format!("/{name}.ko");
        let (_, module) = self.module_tree.iter().find(|(path, _)| path.ends_with(&suffix))?;
        Some(module)
    }

    /// The modules `names` with all that they need, in loading order.
    pub fn modules<'a>(&'a self, names: &[&'a str]) -> Result<Vec<(&'a str, &'a [u8])>> {
        let mut ordered = Vec::new();
        names.iter().try_for_each(|name| self.add_module(name, 0, &mut ordered))?;
        Ok(ordered)
    }

    fn add_module<'a>(
        &'a self,
        name: &'a str,
        depth: usize,
        ordered: &mut Vec<(&'a str, &'a [u8])>,
    ) -> Result<()> {
        if ordered.iter().any(|(present, _)| *present == name) {
            return Ok(());
        }
        ensure!(depth < MAX_MODULE_DEPTH, "the kernel's module {name} needs itself");
        let module =
            self.module(name).with_context(|| format!("the kernel has no module {name}"))?;
        let depends =
            module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        for dependency in str::from_utf8(depends.unwrap_or_default())?.split_terminator(',') {
            self.add_module(dependency, depth + 1, ordered)?;
        }
        ordered.push((name, module));
        Ok(())
    }
}

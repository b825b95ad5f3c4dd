//! What an emulated host runs: BusyBox, and what `init.sh` sets up for each kind.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use slipway_images::cpio::Initramfs;
use slipway_images::debian::Lock;
use slipway_images::kernel::{Kernel, KernelFlavor};
use slipway_images::{Architecture, Silent, sha256_of_bytes};

use crate::{Kit, packages, packages_for};

const LOCK: &str = include_str!("../../fixtures/hosts.amd64.lock");
const BUILD_ZFS: &str = include_str!("build-zfs.sh");

#[derive(Clone, Copy, PartialEq)]
pub enum System<'a> {
    /// With these sets of `tests/fixtures/packages.toml`.
    Debian(&'a [&'a str]),
    /// With cgroup v1, and a home without extended attributes.
    Bare,
    /// With musl, OpenRC's cgroups and Alpine's limits.
    Alpine,
    /// With a home on ZFS.
    Zfs,
}

fn fetch(lock: &Lock, sets: &[&str]) -> Result<Vec<PathBuf>> {
    Ok(lock.fetch(sets, &packages()?.1, &Silent)?.into_iter().map(|(_, file)| file).collect())
}

fn zfs_modules() -> Result<PathBuf> {
    let key = sha256_of_bytes([LOCK, BUILD_ZFS].concat().as_bytes());
    let inputs = fetch(&Lock::parse(LOCK)?, &["zfs-build"])?;
    Kit::cached(&format!("zfs-{key:.16}"), |directory| {
        let mut build = Command::new("unshare");
        build.args(["--map-root-user", "--mount", "sh", "-c", BUILD_ZFS, "build-zfs"]);
        ensure!(build.arg(directory).args(inputs).status()?.success(), "cannot build ZFS");
        Ok(())
    })
}

impl System<'_> {
    pub fn kernel(self, architecture: Architecture) -> Result<Kernel> {
        let (usual, cache) = packages_for(architecture)?;
        let lock = if self == Self::Zfs { Lock::parse(LOCK)? } else { usual };
        Kernel::fetch(&lock, KernelFlavor::Cloud, &cache, &Silent)
    }

    /// The system runs `argv` as an unprivileged user, once it has loaded `modules`.
    pub fn write(
        self,
        archive: &mut Initramfs<impl Write>,
        architecture: Architecture,
        modules: &[(&str, &[u8])],
        argv: &[String],
    ) -> Result<()> {
        let (name, usual_sets, extra_set): (_, &[&str], _) = match self {
            Self::Debian(sets) => ("debian", sets, None),
            Self::Bare => ("bare", &[], None),
            Self::Alpine => ("alpine", &[], Some("alpine")),
            Self::Zfs => ("zfs", &[], Some("zfs")),
        };
        for directory in ["bin", "sbin", "lib", "lib64"] {
            archive.symlink(directory, &format!("usr/{directory}"))?;
        }
        let usual = fetch(&packages_for(architecture)?.0, &[&["busybox"], usual_sets].concat())?;
        for package in [usual, fetch(&Lock::parse(LOCK)?, extra_set.as_slice())?].concat() {
            archive.package(&package)?;
        }
        archive.modules("modules", modules)?;
        if self == Self::Zfs {
            for module in ["spl.ko", "zfs.ko"] {
                archive.file(
                    &format!("modules/{module}"),
                    0o644,
                    &fs::read(zfs_modules()?.join(module))?,
                )?;
            }
        }
        archive.file("system", 0o644, name.as_bytes())?;
        let words: Vec<String> =
            argv.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        let command = format!("export PATH=/work/bin:/usr/bin; exec {}\n", words.join(" "));
        archive.file("command", 0o644, command.as_bytes())?;
        Ok(archive.file("init", 0o755, include_bytes!("init.sh"))?)
    }
}

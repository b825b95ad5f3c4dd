//! Kernel modules, device nodes and sysctls. systemd would start a program for each, one after
//! another, and the engine would wait for them all.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::tool;

const MODULES: &str = "/etc/modules-load.d/slipway.conf";
const VARIABLES: &str = "/etc/sysctl.d";
/// Rootless networks and nodes open these.
const FOR_EVERYONE: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

pub fn prepare() -> Result<()> {
    let modules = fs::read_to_string(MODULES)?;
    tool::run(&["modprobe", "--all"].into_iter().chain(entries(&modules)).collect::<Vec<_>>())?;
    make_devices().context("cannot create the device nodes")?;
    let mut files: Vec<PathBuf> =
        fs::read_dir(VARIABLES)?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|kind| kind == "conf"));
    files.sort();
    files.iter().try_for_each(|file| set_variables(file))
}

/// Creates the device nodes that load their module when they are opened.
fn make_devices() -> Result<()> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let list = fs::read_to_string(format!("/usr/lib/modules/{}/modules.devname", release.trim()))?;
    for (name, major, minor) in entries(&list).filter_map(character_device) {
        let path = Path::new("/dev").join(name);
        if !path.exists() {
            fs::create_dir_all(path.with_file_name(""))?;
            mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(major, minor))?;
        }
    }
    Ok(FOR_EVERYONE
        .iter()
        .try_for_each(|device| fs::set_permissions(device, Permissions::from_mode(0o666)))?)
}

fn character_device(line: &str) -> Option<(&str, u64, u64)> {
    let [_, name, numbers] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let (major, minor) = numbers.strip_prefix('c')?.split_once(':')?;
    Some((name, major.parse().ok()?, minor.parse().ok()?))
}

fn set_variables(file: &Path) -> Result<()> {
    for (name, value) in entries(&fs::read_to_string(file)?).filter_map(|line| line.split_once('='))
    {
        let path = format!("/proc/sys/{}", name.trim().replace('.', "/"));
        fs::write(&path, value.trim()).with_context(|| format!("cannot set {path}"))?;
    }
    Ok(())
}

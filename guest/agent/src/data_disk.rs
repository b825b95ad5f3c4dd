//! The machine's own ext4 disk, and the directories that live on it.

use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::mount::MsFlags;
use slipway_guest::boot::{DATA_DISK, UID, USER};
use slipway_guest::ext4::Superblock;

use crate::{disk_reserve, mounting, tool};

const DEVICE: &str = "/dev/vdb";
/// The repair goes through a snapshot, since the machine's disk may consist of several layers.
const REPAIR: &str = "run `slipway snapshot save repair`, then `e2fsck` on snapshots/repair/data.img \
                      in the machine's directory, and `slipway snapshot restore repair`";

/// Each is kept under the same path on the disk. Stored disks depend on this list: only add to it.
const KEPT: [(&str, u32); 17] = [
    ("/etc/cni/net.d", 0o755),
    ("/etc/containers/networks", 0o755),
    ("/home", 0o755),
    ("/opt", 0o755),
    ("/root", 0o700),
    ("/srv", 0o755),
    ("/tmp", 0o1777),
    ("/usr/local", 0o755),
    ("/var/cache/apt", 0o755),
    ("/var/lib/apt/lists", 0o755),
    ("/var/lib/buildkit", 0o700),
    ("/var/lib/containerd", 0o711),
    ("/var/lib/containers", 0o755),
    ("/var/lib/docker", 0o710),
    ("/var/lib/docker-registry", 0o755),
    ("/var/lib/nerdctl", 0o700),
    ("/var/tmp", 0o1777),
];

fn superblock() -> Result<Superblock> {
    Superblock::read(DEVICE.as_ref()).context("cannot read the data disk")
}

/// Mounts the disk from the initramfs, which has no programs to format or repair it. Returns
/// whether it is mounted.
pub fn mount_if_sound(place: &str) -> bool {
    superblock().is_ok_and(|superblock| superblock.is_ext4() && !superblock.has_errors())
        && mount(place, MsFlags::empty(), "noinit_itable").is_ok()
}

pub fn attach(is_new: bool, is_mounted: bool) -> Result<()> {
    let mut superblock = superblock()?;
    if !superblock.is_ext4() {
        ensure!(
            is_new,
            "the data disk holds no ext4 file system, and Slipway will not format a disk that has \
             been used; {REPAIR}. Or start over with `slipway delete`"
        );
        println!("slipway-agent: formatting the data disk");
        // The file behind the disk is sparse, so it reads as zeros without being written.
        let options = "assume_storage_prezeroed=1,nodiscard";
        tool::run(&[
            "mkfs.ext4",
            "-qF",
            "-b",
            "4096",
            "-m",
            "0",
            "-L",
            "slipway",
            "-E",
            options,
            DEVICE,
        ])?;
        superblock = self::superblock()?;
    } else if superblock.has_errors() && !is_mounted {
        repair()?;
    }
    if !is_mounted {
        mount(DATA_DISK, MsFlags::empty(), "noinit_itable")
            .with_context(|| format!("the data disk needs a repair by hand; {REPAIR}"))?;
    }
    // ext4 leaves out a last block group that would be too small to use.
    if File::open(DEVICE)?.seek(SeekFrom::End(0))? >= superblock.size_bytes() + (16 << 20) {
        grow()?;
    }
    let _ = fs::remove_dir_all(format!("{DATA_DISK}/tmp"));
    disk_reserve::set_up();
    bind_kept_directories()
}

fn mount(place: &str, flags: MsFlags, option: &str) -> Result<()> {
    let options = format!("discard,{option}");
    mounting::attach(DEVICE, place, "ext4", MsFlags::MS_NOATIME | flags, &options)
}

/// The new inode tables already read as zeros, and writing them would take 2 MiB of the host's disk
/// for each 128 MiB. Linux skips that write only under lazy initialization (`init_itable`), so that
/// is enabled during the resize.
fn grow() -> Result<()> {
    println!("slipway-agent: growing the data disk");
    mount(DATA_DISK, MsFlags::MS_REMOUNT, "init_itable")?;
    tool::run(&["resize2fs", DEVICE])?;
    mount(DATA_DISK, MsFlags::MS_REMOUNT, "noinit_itable")
}

fn repair() -> Result<()> {
    println!("slipway-agent: checking the data disk");
    let output = tool::output(&["e2fsck", "-p", DEVICE])?;
    // Codes below 4 mean that nothing is left to repair.
    if output.status.code().is_none_or(|code| code >= 4) {
        bail!(
            "the data disk needs a repair by hand; {REPAIR}: {}",
            String::from_utf8_lossy(&output.stdout)
        );
    }
    Ok(())
}

fn bind_kept_directories() -> Result<()> {
    for (path, mode) in KEPT {
        let stored = format!("{DATA_DISK}{path}");
        if !Path::new(&stored).exists() {
            fs::create_dir_all(&stored).context("the data disk is full; raise `disk`")?;
            fs::set_permissions(&stored, Permissions::from_mode(mode))?;
        }
        mounting::attach(&stored, path, "", MsFlags::MS_BIND, "")?;
    }
    let home = format!("/home/{USER}");
    if !Path::new(&home).exists() {
        fs::create_dir(&home)?;
        for name in [".bashrc", ".profile"] {
            let copy = format!("{home}/{name}");
            fs::copy(format!("/etc/skel/{name}"), &copy)?;
            chown(copy, Some(UID), Some(UID))?;
        }
    }
    Ok(chown(home, Some(UID), Some(UID))?)
}

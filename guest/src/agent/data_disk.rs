//! The machine's own ext4 disk, and the directories that live on it.

use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::mount::MsFlags;
use slipway_guest::boot::{DATA_DISK, UID, USER};

use crate::{init, tool};

const DEVICE: &str = "/dev/vdb";
/// By way of a snapshot, since the machine's own disk may have layers.
const REPAIR: &str = "run `slipway snapshot save repair`, then `e2fsck` on snapshots/repair/data.img \
                      in the machine's directory, and `slipway snapshot restore repair`";

/// Each is kept under the same path on the disk. Stored disks depend on this list: only add to it.
const KEPT: [(&str, u32); 15] = [
    ("/etc/cni/net.d", 0o755),
    ("/etc/containers/networks", 0o755),
    ("/home", 0o755),
    ("/opt", 0o755),
    ("/root", 0o700),
    ("/srv", 0o755),
    ("/tmp", 0o1777),
    ("/usr/local", 0o755),
    ("/var/lib/buildkit", 0o700),
    ("/var/lib/containerd", 0o711),
    ("/var/lib/containers", 0o755),
    ("/var/lib/docker", 0o710),
    ("/var/lib/docker-registry", 0o755),
    ("/var/lib/nerdctl", 0o700),
    ("/var/tmp", 0o1777),
];

struct Superblock([u8; 1024]);

impl Superblock {
    fn read() -> Result<Self> {
        let mut bytes = [0; 1024];
        File::open(DEVICE)?.read_exact_at(&mut bytes, 1024).context("cannot read the data disk")?;
        Ok(Self(bytes))
    }

    fn word(&self, at: usize) -> u64 {
        u32::from_le_bytes([0, 1, 2, 3].map(|byte| self.0[at + byte])).into()
    }

    fn is_ext4(&self) -> bool {
        self.word(0x38) & 0xffff == 0xef53
    }

    fn has_errors(&self) -> bool {
        self.word(0x38) >> 16 & 2 != 0
    }

    fn size_bytes(&self) -> u64 {
        (self.word(0x150) << 32 | self.word(0x4)) << (10 + self.word(0x18).min(6))
    }
}

pub fn attach(is_new: bool) -> Result<()> {
    let mut superblock = Superblock::read()?;
    if !superblock.is_ext4() {
        ensure!(
            is_new,
            "the data disk holds no ext4 file system, and Slipway will not format a disk that has \
             been used; {REPAIR}. Or start afresh with `slipway delete`"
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
        superblock = Superblock::read()?;
    } else if superblock.has_errors() {
        repair()?;
    }
    init::attach(DEVICE, DATA_DISK, "ext4", MsFlags::MS_NOATIME, "discard")?;
    // ext4 leaves out a last block group that would be too small to use.
    if File::open(DEVICE)?.seek(SeekFrom::End(0))? >= superblock.size_bytes() + (16 << 20) {
        println!("slipway-agent: growing the data disk");
        tool::run(&["resize2fs", DEVICE])?;
    }
    bind_kept_directories()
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
    let _ = fs::remove_dir_all(format!("{DATA_DISK}/tmp"));
    for (path, mode) in KEPT {
        let stored = format!("{DATA_DISK}{path}");
        if !Path::new(&stored).exists() {
            fs::create_dir_all(&stored).context("the data disk is full; raise `disk`")?;
            fs::set_permissions(&stored, Permissions::from_mode(mode))?;
        }
        init::attach(&stored, path, "", MsFlags::MS_BIND, "")?;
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

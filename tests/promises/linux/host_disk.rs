//! A file system that only this test sees, and that can be full from one moment to the next.

use std::path::PathBuf;
use std::{fs, io};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::statvfs;
use nix::unistd::{getgid, getuid};

const ROOMY_BYTES: u64 = 4 << 30;

/// The user stays who they are.
pub fn become_able_to_mount() -> io::Result<()> {
    let user = getuid();
    let group = getgid();
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

pub struct HostDisk(PathBuf);

impl HostDisk {
    pub fn mount(path: PathBuf) -> nix::Result<Self> {
        let disk = Self(path);
        disk.set_size(ROOMY_BYTES, MsFlags::empty()).map(|()| disk)
    }

    fn set_size(&self, bytes: u64, flags: MsFlags) -> nix::Result<()> {
        mount(Some("tmpfs"), &self.0, Some("tmpfs"), flags, Some(format!("size={bytes}").as_str()))
    }

    pub fn leave_only(&self, free_bytes: u64) {
        let shrink = || {
            let space = statvfs(&self.0)?;
            let used = (space.blocks() - space.blocks_free()) * space.fragment_size();
            self.set_size(used + free_bytes, MsFlags::MS_REMOUNT)
        };
        // It is refused if more has been written meanwhile.
        assert!((0..1000).any(|_| shrink().is_ok()), "the disk does not shrink");
    }

    pub fn make_room(&self) {
        self.set_size(ROOMY_BYTES, MsFlags::MS_REMOUNT).expect("the disk grows");
    }
}

impl Drop for HostDisk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

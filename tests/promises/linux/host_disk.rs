//! A file system that only this test sees, and that can be full from one moment to the next.

use std::io;
use std::path::PathBuf;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::CloneFlags;
use nix::sys::statvfs::statvfs;
use slipway_tests::offline::enter_a_user_namespace;

const ROOMY_BYTES: u64 = 4 << 30;

pub fn become_able_to_mount() -> io::Result<()> {
    enter_a_user_namespace(CloneFlags::CLONE_NEWNS)
}

pub struct HostDisk(PathBuf);

impl HostDisk {
    pub fn mount(path: PathBuf) -> nix::Result<Self> {
        let disk = Self(path);
        disk.set_size(ROOMY_BYTES, MsFlags::empty())?;
        Ok(disk)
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
        // The remount fails if more has been written since `statvfs`, so retry.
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

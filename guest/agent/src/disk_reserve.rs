//! Reserves blocks and inodes, so that the engine can still start and remove things after
//! containers have filled the data disk. The reserve is released one part at a time, since a
//! container that keeps writing uses up whatever is released.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use slipway_guest::boot::DATA_DISK;

/// ext4 keeps this many blocks even from root. The number is not stored on the disk.
const RESERVED_BLOCKS: &str = "/sys/fs/ext4/vdb/reserved_clusters";
const MAX_BLOCKS: u64 = (512 << 20) / 4096;
const PARTS: u64 = 8;
/// Each reserved inode is an empty file.
const INODES: usize = 256;
const INODES_AT_ONCE: usize = 64;

fn whole(all_blocks: u64) -> u64 {
    MAX_BLOCKS.min(all_blocks / 16)
}

/// The size of the reserve that leaves one part usable, or half of the free blocks if that is less.
fn blocks_to_keep(all: u64, free: u64) -> u64 {
    whole(all).min(free - (whole(all) / PARTS).min(free / 2))
}

fn keep_blocks(count: u64) {
    if let Err(error) = fs::write(RESERVED_BLOCKS, count.to_string()) {
        eprintln!("slipway-agent: cannot reserve a part of the data disk: {error}");
    }
}

fn inode_files() -> impl Iterator<Item = PathBuf> {
    (0..INODES).map(|number| Path::new(DATA_DISK).join(format!("reserve/{number}")))
}

/// Runs at each boot.
pub fn set_up() {
    let is_whole = inode_files().next().is_some_and(|first| first.exists());
    if !is_whole && statvfs(DATA_DISK).is_ok_and(|disk| disk.files_free() > 2 * INODES as u64) {
        let _ = fs::create_dir(Path::new(DATA_DISK).join("reserve"));
        let _ = inode_files().try_for_each(|file| File::create(file).map(drop));
    }
    release();
}

/// Releases one part of the reserve if the disk is full.
pub fn release() {
    let Ok(disk) = statvfs(DATA_DISK) else { return };
    keep_blocks(blocks_to_keep(disk.blocks(), disk.blocks_free()));
    let lacking = INODES_AT_ONCE.saturating_sub(disk.files_free() as usize);
    inode_files().flat_map(fs::remove_file).take(lacking).for_each(drop);
}

/// Reserves the blocks again once there is room.
pub fn restore() {
    if let Ok(disk) = statvfs(DATA_DISK)
        && let whole = whole(disk.blocks())
        && disk.blocks_free() - disk.blocks_available() < whole
        && blocks_to_keep(disk.blocks(), disk.blocks_free()) == whole
    {
        keep_blocks(whole);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_gets_a_part_each_time_and_never_all() {
        let all = 16 * 800;
        assert_eq!(
            [5000, 900, 800, 700].map(|free| blocks_to_keep(all, free)),
            [800, 800, 700, 600]
        );
        assert_eq!([100, 1, 0].map(|free| blocks_to_keep(all, free)), [50, 1, 0]);
        assert_eq!(blocks_to_keep(1 << 30, 1 << 29), MAX_BLOCKS);
    }
}

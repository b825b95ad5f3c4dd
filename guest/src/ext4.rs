//! Reads an ext4 superblock.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Offsets in `struct ext4_super_block`. The state follows the magic number.
const BLOCKS_LOW: usize = 0x4;
const LOG_BLOCK_SIZE: usize = 0x18;
const MAGIC: usize = 0x38;
const BLOCKS_HIGH: usize = 0x150;

pub struct Superblock([u8; 1024]);

impl Superblock {
    pub fn read(disk: &Path) -> io::Result<Self> {
        let mut bytes = [0; 1024];
        File::open(disk)?.read_exact_at(&mut bytes, 1024)?;
        Ok(Self(bytes))
    }

    fn word(&self, at: usize) -> u64 {
        u32::from_le_bytes([0, 1, 2, 3].map(|byte| self.0[at + byte])).into()
    }

    pub fn is_ext4(&self) -> bool {
        self.word(MAGIC) & 0xffff == 0xef53
    }

    pub fn has_errors(&self) -> bool {
        self.word(MAGIC) >> 16 & 2 != 0
    }

    pub fn size_bytes(&self) -> u64 {
        let blocks = self.word(BLOCKS_HIGH) << 32 | self.word(BLOCKS_LOW);
        blocks.saturating_mul(1024 << self.word(LOG_BLOCK_SIZE).min(6))
    }
}

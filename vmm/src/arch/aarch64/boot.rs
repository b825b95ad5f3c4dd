//! Direct boot, as Linux's `Documentation/arch/arm64/booting.rst` describes it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestAddress};

use super::{device_tree, layout};
use crate::arch::initramfs;
use crate::error::{During, Error, Result};
use crate::{Memory, VmConfig};

/// The initramfs must lie within 32 GiB of the kernel.
const REACH: u64 = 16 << 30;

pub struct Entry {
    pub kernel: u64,
    pub device_tree: u64,
}

/// Lays the kernel and all that it reads at boot into memory.
pub fn load_guest(
    config: &VmConfig,
    memory: &Memory,
    affinities: &[u64],
    has_pmu: bool,
) -> Result<Entry> {
    let action = format!("load the kernel {}", config.kernel.display());
    let mut file = File::open(&config.kernel).during(&action)?;
    let mut header = [[0; 8]; 8];
    file.read_exact_at(header.as_flattened_mut(), 0).during(&action)?;
    if !header[7].starts_with(b"ARM\x64") {
        return Err(Error::new(action, "it is not an uncompressed arm64 Image"));
    }
    // The size in memory exceeds the file's length, which is all that linux-loader would reserve.
    let [offset, size_in_memory] = [header[1], header[2]].map(u64::from_le_bytes);
    let kernel = layout::DEVICE_TREE.end.saturating_add(offset);
    let length = file.metadata().during(&action)?.len() as usize;
    memory.read_exact_volatile_from(GuestAddress(kernel), &mut file, length).during(&action)?;

    let room = kernel.saturating_add(size_in_memory)..layout::RAM + config.memory_bytes.min(REACH);
    let initramfs = initramfs::load(&config.initramfs, memory, room)?;
    let tree = device_tree::write(config, affinities, has_pmu, initramfs)
        .during("describe the machine")?;
    let device_tree = layout::DEVICE_TREE.start;
    memory.write_slice(&tree, GuestAddress(device_tree)).during("write the device tree")?;
    Ok(Entry { kernel, device_tree })
}

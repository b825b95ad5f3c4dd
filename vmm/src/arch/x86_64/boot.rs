//! Direct boot by the PVH protocol, which needs no firmware and no decompression.

use std::fs::File;

use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress};

use super::{acpi, layout};
use crate::arch::initramfs;
use crate::error::{During, Error, Result};
use crate::{Memory, VmConfig};

const START_INFO_MAGIC: u32 = 0x336e_c578;
const MEMORY_TYPE_RAM: u32 = 1;

/// Lays the kernel and all that it reads at boot into memory, and returns its entry point.
pub fn load_guest(config: &VmConfig, memory: &Memory) -> Result<u64> {
    let action = format!("load the kernel {}", config.kernel.display());
    let mut file = File::open(&config.kernel).during(&action)?;
    let kernel = Elf::load(&**memory, None, &mut file, Some(GuestAddress(layout::HIGH_MEMORY)))
        .during(&action)?;
    let PvhBootCapability::PvhEntryPresent(entry) = kernel.pvh_boot_cap else {
        return Err(Error::new(action, "it has no PVH entry point; build it with CONFIG_PVH"));
    };

    let ram = layout::ram_ranges(config.memory_bytes);
    let place = initramfs::load(&config.initramfs, memory, kernel.kernel_end..ram[0].1)?;
    let initramfs = hvm_modlist_entry {
        paddr: place.start,
        size: place.end - place.start,
        ..Default::default()
    };
    let mut usable =
        vec![(0, layout::LEGACY_HOLE), (layout::HIGH_MEMORY, ram[0].1 - layout::HIGH_MEMORY)];
    usable.extend(&ram[1..]);
    let start_info = hvm_start_info {
        magic: START_INFO_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: layout::MODULE_LIST,
        cmdline_paddr: layout::COMMAND_LINE,
        rsdp_paddr: layout::ACPI_TABLES,
        memmap_paddr: layout::MEMORY_MAP,
        memmap_entries: usable.len() as u32,
        ..Default::default()
    };
    let write = || -> vm_memory::GuestMemoryResult<()> {
        for (index, &(addr, size)) in usable.iter().enumerate() {
            let entry = hvm_memmap_table_entry { addr, size, type_: MEMORY_TYPE_RAM, reserved: 0 };
            memory.write_obj(
                entry,
                GuestAddress(layout::MEMORY_MAP + (index * size_of_val(&entry)) as u64),
            )?;
        }
        memory.write_obj(initramfs, GuestAddress(layout::MODULE_LIST))?;
        memory.write_obj(start_info, GuestAddress(layout::START_INFO))?;
        // Fresh memory is zero, which ends the string.
        memory.write_slice(config.command_line.as_bytes(), GuestAddress(layout::COMMAND_LINE))?;
        memory.write_slice(&acpi::tables(config.cpus), GuestAddress(layout::ACPI_TABLES))
    };
    write().during("write the boot information")?;
    Ok(entry.0)
}

//! The guest's physical addresses and I/O ports.

use crate::virtio::BAR_BYTES;

pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6100;
pub const MEMORY_MAP: u64 = 0x6200;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// From here to `HIGH_MEMORY` a PC has video memory and firmware, so the guest leaves it alone.
pub const LEGACY_HOLE: u64 = 0xa_0000;
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const GENERATION_ID: u64 = 0xe_f000;
pub const HIGH_MEMORY: u64 = 0x10_0000;

/// RAM stops here and goes on at 4 GiB.
pub const PCI_WINDOW: u64 = 0xc000_0000;
pub const PCI_WINDOW_BYTES: u64 = 0x1000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
pub const KVM_TSS: u64 = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_INTERRUPT: u32 = 4;
pub const GENERATION_LINE: u32 = 5;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;
pub const PCI_ADDRESS_PORT: u16 = 0xcf8;
pub const PCI_DATA_PORT: u16 = 0xcfc;

/// The `(address, length)` of each piece of RAM.
pub fn ram_ranges(bytes: u64) -> Vec<(u64, u64)> {
    match bytes.checked_sub(PCI_WINDOW) {
        None | Some(0) => vec![(0, bytes)],
        Some(rest) => vec![(0, PCI_WINDOW), (1 << 32, rest)],
    }
}

pub fn bar_address(device: usize) -> u32 {
    PCI_WINDOW as u32 + device as u32 * BAR_BYTES
}

#[cfg(test)]
mod tests {
    use super::ram_ranges;

    #[test]
    fn ram_steps_over_the_device_window() {
        assert_eq!(ram_ranges(3 << 30), [(0, 3 << 30)]);
        assert_eq!(ram_ranges(5 << 30), [(0, 3 << 30), (4 << 30, 2 << 30)]);
    }
}

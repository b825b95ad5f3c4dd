//! The guest's physical addresses.

use std::ops::Range;

use crate::virtio::BAR_BYTES;

pub const GIC_DISTRIBUTOR: Range<u64> = 0x0800_0000..0x0801_0000;
pub const GIC_TRANSLATOR: Range<u64> = 0x0802_0000..0x0804_0000;
/// 128 KiB for each CPU.
pub const GIC_REDISTRIBUTORS: Range<u64> = 0x0a00_0000..0x0c00_0000;
pub const UART: Range<u64> = 0x1000_0000..0x1000_0008;
pub const CLOCK: Range<u64> = 0x1001_0000..0x1001_1000;
/// 4 KiB for each function of the one bus.
pub const PCI_CONFIGURATION: Range<u64> = 0x2000_0000..0x2010_0000;
pub const PCI_WINDOW: Range<u64> = 0x3000_0000..0x4000_0000;
/// The generation ID lies outside RAM, because Linux will not map it from a range that it knows as
/// RAM.
pub const GENERATION_ID: u64 = 0x4000_0000;
pub const RAM: u64 = GENERATION_ID + (2 << 20);
/// 2 MiB is the largest device tree that Linux reads.
pub const DEVICE_TREE: Range<u64> = RAM..RAM + (2 << 20);

/// Counted from the first shared peripheral interrupt.
pub const UART_INTERRUPT: u32 = 1;
pub const GENERATION_INTERRUPT: u32 = 2;
/// Counted from the first private one. Arm's Base System Architecture has it here.
pub const PMU_INTERRUPT: u32 = 7;

/// The `(address, length)` of each piece of RAM.
pub fn ram_ranges(bytes: u64) -> Vec<(u64, u64)> {
    vec![(GENERATION_ID, RAM - GENERATION_ID + bytes)]
}

pub fn bar_address(device: usize) -> u32 {
    PCI_WINDOW.start as u32 + device as u32 * BAR_BYTES
}

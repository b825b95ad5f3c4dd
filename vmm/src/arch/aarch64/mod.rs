mod boot;
mod cpu;
mod device_tree;
mod gic;
mod layout;
mod platform;
mod processors;

use kvm_bindings::{KVM_ARM_IRQ_TYPE_SHIFT, KVM_ARM_IRQ_TYPE_SPI};

pub use self::layout::{GENERATION_ID, bar_address, ram_ranges};
pub use self::platform::{Platform, PlatformState};
pub use self::processors::{Model, ProcessorState, Processors};

pub const MAX_CPUS: u8 = u8::MAX;
/// The chip whose pins are the lowest interrupt lines, and how many it has.
pub const WIRED_INTERRUPTS: (u32, u32) = (0, 32);
/// The ITS translates an MSI through a table of the device that sent it.
pub const MESSAGES_NAME_THEIR_DEVICE: bool = true;
/// The generation ID's interrupt, encoded for `KVM_IRQ_LINE`.
pub const GENERATION_LINE: u32 = KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT
    | (gic::PRIVATE_INTERRUPTS + layout::GENERATION_INTERRUPT);

mod acpi;
mod boot;
mod cpu;
mod features;
mod layout;
mod model;
mod platform;
mod processors;
mod registers;

use kvm_bindings::KVM_IRQCHIP_IOAPIC;

pub use self::layout::{GENERATION_ID, GENERATION_LINE, bar_address, ram_ranges};
pub use self::model::Model;
pub use self::platform::{Platform, PlatformState};
pub use self::processors::{ProcessorState, Processors};

/// APIC identifiers are bytes, and the last is the broadcast address.
pub const MAX_CPUS: u8 = 254;
/// The chip whose pins are the lowest interrupt lines, and how many it has.
pub const WIRED_INTERRUPTS: (u32, u32) = (KVM_IRQCHIP_IOAPIC, 24);
pub const MESSAGES_NAME_THEIR_DEVICE: bool = false;

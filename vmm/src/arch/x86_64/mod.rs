mod acpi;
mod boot;
mod cpu;
mod layout;
mod platform;

use kvm_bindings::KVM_IRQCHIP_IOAPIC;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use self::layout::{bar_address, ram_ranges};
pub use self::platform::Platform;
use crate::error::{During, Result};
use crate::{Memory, VmConfig};

/// APIC identifiers are bytes, and the last is the broadcast address.
pub const MAX_CPUS: u8 = 254;
/// The chip whose pins are the lowest interrupt lines, and how many it has.
pub const WIRED_INTERRUPTS: (u32, u32) = (KVM_IRQCHIP_IOAPIC, 24);
pub const MESSAGES_NAME_THEIR_DEVICE: bool = false;

/// Creates the interrupt controller and the vCPUs, ready to boot the guest.
pub fn prepare(kvm: &Kvm, vm: &VmFd, config: &VmConfig, memory: &Memory) -> Result<Vec<VcpuFd>> {
    vm.set_tss_address(layout::KVM_TSS as usize).during("place KVM's task state segment")?;
    // There is no PIT: the guest has KVM's clock and the TSC deadline timer.
    vm.create_irq_chip().during("create the interrupt controller")?;
    cpu::create_vcpus(kvm, vm, config.cpus, boot::load_guest(config, memory)?)
}

mod acpi;
mod boot;
mod cpu;
mod layout;
mod platform;

use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQCHIP_IOAPIC, kvm_irq_routing_entry, kvm_irq_routing_irqchip,
};
use kvm_ioctls::VmFd;

pub use self::boot::load_guest;
pub use self::cpu::create_vcpus;
pub use self::layout::{bar_address, ram_ranges};
pub use self::platform::Platform;
use crate::error::{During, Result};

/// APIC identifiers are bytes, and the last is the broadcast address.
pub const MAX_CPUS: u8 = 254;
const IO_APIC_PINS: u32 = 24;

/// There is no PIT: the guest has KVM's clock and the TSC deadline timer.
pub fn create_interrupt_controller(vm: &VmFd) -> Result<()> {
    vm.set_tss_address(layout::KVM_TSS as usize).during("place KVM's task state segment")?;
    vm.create_irq_chip().during("create the interrupt controller")
}

/// The lowest interrupt lines are the I/O APIC's pins.
pub fn fixed_interrupt_routes() -> impl Iterator<Item = kvm_irq_routing_entry> {
    (0..IO_APIC_PINS).map(|pin| {
        let mut route = kvm_irq_routing_entry {
            gsi: pin,
            type_: KVM_IRQ_ROUTING_IRQCHIP,
            ..Default::default()
        };
        route.u.irqchip = kvm_irq_routing_irqchip { irqchip: KVM_IRQCHIP_IOAPIC, pin };
        route
    })
}

//! Doorbells and interrupts that KVM handles in the kernel, by ioeventfd and irqfd.

use std::io;
use std::sync::{Arc, Mutex};

use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQ_ROUTING_MSI, KVM_MSI_VALID_DEVID, KvmIrqRouting,
    kvm_irq_routing_entry, kvm_irq_routing_irqchip, kvm_irq_routing_msi,
};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{During, Result};
use crate::pci::{Message, Wiring};
use crate::{arch, lock};

#[derive(Clone)]
pub struct KvmWiring {
    vm: Arc<VmFd>,
    /// The routes, indexed by interrupt line. KVM accepts only the whole table.
    routes: Arc<Mutex<Vec<Option<kvm_irq_routing_entry>>>>,
    /// The PCI address of the device that sends the messages.
    requester: u32,
}

impl KvmWiring {
    pub fn new(vm: Arc<VmFd>) -> Result<Self> {
        let (irqchip, pins) = arch::WIRED_INTERRUPTS;
        let wired = |pin: u32| {
            let mut route = kvm_irq_routing_entry {
                gsi: pin,
                type_: KVM_IRQ_ROUTING_IRQCHIP,
                ..Default::default()
            };
            route.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
            Some(route)
        };
        let routes: Vec<_> = (0..pins).map(wired).collect();
        commit(&vm, &routes).during("route interrupts")?;
        Ok(Self { vm, routes: Arc::new(Mutex::new(routes)), requester: 0 })
    }

    pub fn for_slot(&self, slot: usize) -> Arc<dyn Wiring> {
        Arc::new(Self { requester: (slot as u32) << 3, ..self.clone() })
    }
}

fn commit(vm: &VmFd, routes: &[Option<kvm_irq_routing_entry>]) -> io::Result<()> {
    let entries: Vec<_> = routes.iter().flatten().copied().collect();
    Ok(vm.set_gsi_routing(&KvmIrqRouting::from_entries(&entries).map_err(io::Error::other)?)?)
}

impl Wiring for KvmWiring {
    fn attach_doorbell(&self, address: u64, event: &EventFd) -> io::Result<()> {
        Ok(self.vm.register_ioevent(event, &IoEventAddress::Mmio(address), NoDatamatch)?)
    }

    fn detach_doorbell(&self, address: u64, event: &EventFd) -> io::Result<()> {
        Ok(self.vm.unregister_ioevent(event, &IoEventAddress::Mmio(address), NoDatamatch)?)
    }

    fn add_interrupt(&self, event: &EventFd) -> io::Result<u32> {
        let mut routes = lock(&self.routes);
        let line = routes.len() as u32;
        self.vm.register_irqfd(event, line)?;
        routes.push(None);
        Ok(line)
    }

    fn route_interrupt(&self, line: u32, message: Message) -> io::Result<()> {
        let mut route =
            kvm_irq_routing_entry { gsi: line, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
        route.u.msi = kvm_irq_routing_msi {
            address_lo: message.address as u32,
            address_hi: (message.address >> 32) as u32,
            data: message.data,
            ..Default::default()
        };
        if arch::MESSAGES_NAME_THEIR_DEVICE {
            route.flags = KVM_MSI_VALID_DEVID;
            route.u.msi.__bindgen_anon_1.devid = self.requester;
        }
        let mut routes = lock(&self.routes);
        routes[line as usize] = Some(route);
        commit(&self.vm, &routes).inspect_err(|_| routes[line as usize] = None)
    }
}

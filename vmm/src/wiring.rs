//! Doorbells and interrupts that KVM handles in the kernel, by ioeventfd and irqfd.

use std::io;
use std::sync::{Arc, Mutex};

use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi,
};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{During, Result};
use crate::pci::{Message, Wiring};
use crate::{arch, lock};

pub struct KvmWiring {
    vm: Arc<VmFd>,
    /// By line. KVM takes only the whole table.
    routes: Mutex<Vec<Option<kvm_irq_routing_entry>>>,
}

impl KvmWiring {
    pub fn new(vm: Arc<VmFd>) -> Result<Self> {
        let routes: Vec<_> = arch::fixed_interrupt_routes().map(Some).collect();
        commit(&vm, &routes).during("route interrupts")?;
        Ok(Self { vm, routes: Mutex::new(routes) })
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
        let mut routes = lock(&self.routes);
        routes[line as usize] = Some(route);
        commit(&self.vm, &routes).inspect_err(|_| routes[line as usize] = None)
    }
}

//! The vCPUs with what KVM runs around them: the interrupt controllers and the clock.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::registers::{self, Registers};
use super::{boot, cpu, layout};
use crate::error::{During, Result};
use crate::{Memory, VmConfig};

pub struct Processors {
    saved_msrs: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct ProcessorState {
    vcpus: Vec<Registers>,
    chips: Vec<kvm_irqchip>,
    /// The KVM clock. It does not advance while the machine is saved, and the guest's date is set
    /// after a restore.
    nanoseconds: u64,
}

impl Processors {
    fn new(kvm: &Kvm, vm: &VmFd) -> Result<Self> {
        vm.set_tss_address(layout::KVM_TSS as usize).during("place KVM's task state segment")?;
        // There is no PIT: the guest has KVM's clock and the TSC deadline timer.
        vm.create_irq_chip().during("create the interrupt controller")?;
        Ok(Self { saved_msrs: registers::msrs_to_save(kvm)? })
    }

    pub fn boot(
        kvm: &Kvm,
        vm: &VmFd,
        config: &VmConfig,
        memory: &Memory,
    ) -> Result<(Self, Vec<VcpuFd>)> {
        Ok((
            Self::new(kvm, vm)?,
            cpu::create_vcpus(kvm, vm, config.cpus, boot::load_guest(config, memory)?)?,
        ))
    }

    pub fn save(&self, vm: &VmFd, vcpus: &[VcpuFd]) -> Result<ProcessorState> {
        let chip = |chip_id: u32| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).map(|()| chip).during("read the interrupt controller")
        };
        let chips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC].map(chip);
        Ok(ProcessorState {
            vcpus: vcpus
                .iter()
                .map(|vcpu| Registers::read(vcpu, &self.saved_msrs))
                .collect::<Result<_>>()?,
            chips: chips.into_iter().collect::<Result<_>>()?,
            nanoseconds: vm.get_clock().during("read the guest's clock")?.clock,
        })
    }

    pub fn restore(kvm: &Kvm, vm: &VmFd, state: &ProcessorState) -> Result<(Self, Vec<VcpuFd>)> {
        let this = Self::new(kvm, vm)?;
        let create = |index: usize| vm.create_vcpu(index as u64).during("create a vCPU");
        let vcpus: Vec<VcpuFd> = (0..state.vcpus.len()).map(create).collect::<Result<_>>()?;
        // Give every vCPU the same TSC value, which tells KVM to keep them synchronized.
        let counter = state.vcpus.iter().map(Registers::time_stamp_counter).max().unwrap_or(0);
        state.vcpus.iter().zip(&vcpus).try_for_each(|(saved, vcpu)| saved.write(vcpu, counter))?;
        for chip in &state.chips {
            vm.set_irqchip(chip).during("restore the interrupt controller")?;
        }
        let clock = kvm_clock_data { clock: state.nanoseconds, ..Default::default() };
        vm.set_clock(&clock).during("restore the guest's clock")?;
        Ok((this, vcpus))
    }
}

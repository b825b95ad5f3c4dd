//! The vCPUs, and the state in which the first one starts.

use std::mem::offset_of;

use kvm_bindings::{
    KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2, KVM_REG_ARM_CORE, KVM_REG_ARM64,
    KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_U64, kvm_regs, kvm_vcpu_init,
};
use kvm_ioctls::{VcpuFd, VmFd};

use super::boot::Entry;
use crate::error::{During, Result};

const REGISTER: u64 = KVM_REG_ARM64 | KVM_REG_SIZE_U64;
/// Op0 is 3, and op2 is 5.
const MPIDR: u64 = REGISTER | KVM_REG_ARM64_SYSREG as u64 | 3 << 14 | 5;
const AFFINITY_BITS: u64 = 0xff_00ff_ffff;

/// All but the first are off, until the guest turns them on by PSCI.
pub fn create_vcpus(vm: &VmFd, count: u8) -> Result<Vec<VcpuFd>> {
    let mut model = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut model).during("read the CPU's model")?;
    let create = |index: u8| {
        let (vcpu, mut model) = (vm.create_vcpu(index.into()).during("create a vCPU")?, model);
        model.features[0] |=
            1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(index > 0) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&model).during("reset a vCPU")?;
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// The number by which PSCI and the GIC know a CPU.
pub fn affinity(vcpu: &VcpuFd) -> Result<u64> {
    let mut value = [0; 8];
    vcpu.get_one_reg(MPIDR, &mut value).during("read a vCPU's identity")?;
    Ok(u64::from_le_bytes(value) & AFFINITY_BITS)
}

/// A reset has already left it at EL1, with interrupts masked and the MMU off.
pub fn enter(vcpu: &VcpuFd, entry: &Entry) -> Result<()> {
    let first_argument = offset_of!(kvm_regs, regs.regs);
    for (offset, value) in
        [(offset_of!(kvm_regs, regs.pc), entry.kernel), (first_argument, entry.device_tree)]
    {
        let register = REGISTER | u64::from(KVM_REG_ARM_CORE) | offset as u64 / 4;
        vcpu.set_one_reg(register, &value.to_le_bytes()).during("set a vCPU's registers")?;
    }
    Ok(())
}

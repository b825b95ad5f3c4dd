//! The vCPUs: the state in which they start, and their saved registers.

use std::mem::offset_of;

use kvm_bindings::{
    KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2, KVM_REG_ARM_CORE, KVM_REG_ARM64,
    KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_MASK, KVM_REG_SIZE_SHIFT, KVM_REG_SIZE_U64, RegList,
    kvm_mp_state, kvm_regs, kvm_vcpu_init,
};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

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
        let vcpu = vm.create_vcpu(index.into()).during("create a vCPU")?;
        let mut model = model;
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

#[derive(Serialize, Deserialize)]
pub struct Registers {
    /// In KVM's order.
    all: Vec<(u64, Vec<u8>)>,
    activity: kvm_mp_state,
}

fn read_register(vcpu: &VcpuFd, register: u64) -> Result<Vec<u8>> {
    let mut value = vec![0; 1 << ((register & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)];
    vcpu.get_one_reg(register, &mut value).map(|_| value).during("read a vCPU's registers")
}

impl Registers {
    pub fn read(vcpu: &VcpuFd) -> Result<Self> {
        // The most that the bindings allow. Without SVE and a PMU, KVM has about 300.
        let mut list = RegList::new(500).during("list a vCPU's registers")?;
        vcpu.get_reg_list(&mut list).during("list a vCPU's registers")?;
        let all = list.as_slice().iter().map(|id| Ok((*id, read_register(vcpu, *id)?)));
        Ok(Self {
            all: all.collect::<Result<_>>()?,
            activity: vcpu.get_mp_state().during("read a vCPU's state")?,
        })
    }

    pub fn write(&self, vcpu: &VcpuFd) -> Result<()> {
        for (register, value) in &self.all {
            // Many describe the processor, and cannot be written.
            if read_register(vcpu, *register)? != *value {
                vcpu.set_one_reg(*register, value)
                    .during(format_args!("restore a vCPU's register {register:#x}"))?;
            }
        }
        vcpu.set_mp_state(self.activity).during("restore a vCPU's state")
    }
}

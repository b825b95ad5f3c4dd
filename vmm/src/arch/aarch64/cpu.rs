//! The vCPUs: the state in which they start, and their saved registers.

use std::mem::offset_of;

use kvm_bindings::{
    KVM_ARM_VCPU_PMU_V3, KVM_ARM_VCPU_PMU_V3_CTRL, KVM_ARM_VCPU_PMU_V3_INIT,
    KVM_ARM_VCPU_PMU_V3_IRQ, KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2, KVM_ARM_VCPU_SVE,
    KVM_REG_ARM_CORE, KVM_REG_ARM64, KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_MASK, KVM_REG_SIZE_SHIFT,
    KVM_REG_SIZE_U64, KVMIO, kvm_device_attr, kvm_mp_state, kvm_reg_list, kvm_regs, kvm_vcpu_init,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmm_sys_util::ioctl::ioctl_with_mut_ptr;
use vmm_sys_util::ioctl_iowr_nr;

use super::boot::Entry;
use super::layout::PMU_INTERRUPT;
use crate::error::{During, Result};

const REGISTER: u64 = KVM_REG_ARM64 | KVM_REG_SIZE_U64;
/// Op0 is 3, and op2 is 5.
const MPIDR: u64 = REGISTER | KVM_REG_ARM64_SYSREG as u64 | 3 << 14 | 5;
const AFFINITY_BITS: u64 = 0xff_00ff_ffff;

/// The GIC's number for the first private peripheral interrupt.
const FIRST_PPI: u32 = 16;
const MAX_REGISTERS: usize = 4096;

ioctl_iowr_nr!(KVM_GET_REG_LIST, KVMIO, 0xb0, kvm_reg_list);

/// Optional vCPU features. A restored vCPU must have the same ones.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extensions {
    sve: bool,
    pub pmu: bool,
}

impl Extensions {
    pub fn of_this_host(vm: &VmFd) -> Self {
        Self { sve: vm.check_extension(Cap::ArmSve), pmu: vm.check_extension(Cap::ArmPmuV3) }
    }
}

/// Every vCPU but the first is powered off until the guest starts it through PSCI.
pub fn create_vcpus(vm: &VmFd, count: u8, extensions: Extensions) -> Result<Vec<VcpuFd>> {
    let mut model = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut model).during("read the CPU's model")?;
    model.features[0] |= u32::from(extensions.sve) << KVM_ARM_VCPU_SVE
        | u32::from(extensions.pmu) << KVM_ARM_VCPU_PMU_V3;
    let create = |index: u8| {
        let vcpu = vm.create_vcpu(index.into()).during("create a vCPU")?;
        let mut model = model;
        model.features[0] |=
            1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(index > 0) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&model).during("reset a vCPU")?;
        if extensions.sve {
            vcpu.vcpu_finalize(&(KVM_ARM_VCPU_SVE as i32)).during("turn on SVE")?;
        }
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// KVM allows this only once the GIC is initialized.
pub fn start_pmu(vcpu: &VcpuFd) -> Result<()> {
    let interrupt = FIRST_PPI + PMU_INTERRUPT;
    let addr = (&raw const interrupt).expose_provenance() as u64;
    [KVM_ARM_VCPU_PMU_V3_IRQ, KVM_ARM_VCPU_PMU_V3_INIT].into_iter().try_for_each(|attr| {
        let group = KVM_ARM_VCPU_PMU_V3_CTRL;
        vcpu.set_device_attr(&kvm_device_attr { flags: 0, group, attr: attr.into(), addr })
            .during("turn on the performance counters")
    })
}

/// The number by which PSCI and the GIC know a CPU.
pub fn affinity(vcpu: &VcpuFd) -> Result<u64> {
    let mut value = [0; 8];
    vcpu.get_one_reg(MPIDR, &mut value).during("read a vCPU's identity")?;
    Ok(u64::from_le_bytes(value) & AFFINITY_BITS)
}

/// Sets the boot registers. The reset has already left the vCPU at EL1, with interrupts masked and
/// the MMU off.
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
    /// Each register's ID and value, in KVM's order.
    all: Vec<(u64, Vec<u8>)>,
    activity: kvm_mp_state,
}

fn read_register(vcpu: &VcpuFd, register: u64) -> Result<Vec<u8>> {
    let mut value = vec![0; 1 << ((register & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)];
    vcpu.get_one_reg(register, &mut value).map(|_| value).during("read a vCPU's registers")
}

/// Calls the ioctl directly, because kvm-bindings' list holds only 500 registers and newer kernels
/// come close to that.
fn list_registers(vcpu: &VcpuFd) -> Result<Vec<u64>> {
    let mut list = vec![MAX_REGISTERS as u64; 1 + MAX_REGISTERS];
    // SAFETY: this is a `kvm_reg_list`: a count, and room for that many, which KVM keeps within.
    if unsafe { ioctl_with_mut_ptr(vcpu, KVM_GET_REG_LIST(), list.as_mut_ptr()) } < 0 {
        return Err(std::io::Error::last_os_error()).during("list a vCPU's registers");
    }
    Ok(list[1..=list[0] as usize].into())
}

impl Registers {
    pub fn read(vcpu: &VcpuFd) -> Result<Self> {
        let all = list_registers(vcpu)?.into_iter().map(|id| Ok((id, read_register(vcpu, id)?)));
        Ok(Self {
            all: all.collect::<Result<_>>()?,
            activity: vcpu.get_mp_state().during("read a vCPU's state")?,
        })
    }

    pub fn write(&self, vcpu: &VcpuFd) -> Result<()> {
        for (register, value) in &self.all {
            // Many registers describe the processor and are read-only, so only changed values are
            // written.
            if read_register(vcpu, *register)? != *value {
                vcpu.set_one_reg(*register, value)
                    .during(format_args!("restore a vCPU's register {register:#x}"))?;
            }
        }
        vcpu.set_mp_state(self.activity).during("restore a vCPU's state")
    }
}

//! Each vCPU's CPUID, and the state in which the first vCPU starts.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2,
    kvm_msr_entry, kvm_regs, kvm_segment,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

use super::{features, layout};
use crate::error::{During, Error, Result};

const MSR_MISC_ENABLE: u32 = 0x1a0;
pub const MSR_MTRR_DEFAULT_TYPE: u32 = 0x2ff;

/// The first vCPU starts at `entry`; the others wait for the guest to wake them.
pub fn create_vcpus(kvm: &Kvm, vm: &VmFd, count: u8, entry: u64) -> Result<Vec<VcpuFd>> {
    if !kvm.check_extension(Cap::TscDeadlineTimer) {
        return Err(Error::new("use /dev/kvm", "it has no TSC deadline timer"));
    }
    let supported =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("read the CPU's features")?;
    let msr = |index: u32, data: u64| kvm_msr_entry { index, data, ..Default::default() };
    // What firmware would set: fast string copies, and write-back caching for all memory.
    let msrs =
        Msrs::from_entries(&[msr(MSR_MISC_ENABLE, 1), msr(MSR_MTRR_DEFAULT_TYPE, 1 << 11 | 6)]);
    let msrs = msrs.during("list a vCPU's registers")?;
    let create = |index: u8| {
        let vcpu = vm.create_vcpu(index.into()).during("create a vCPU")?;
        let leaves = describe(supported.as_slice(), index.into(), count.into());
        vcpu.set_cpuid2(&CpuId::from_entries(&leaves).during("describe a vCPU")?)
            .during("describe a vCPU")?;
        vcpu.set_msrs(&msrs).during("set a vCPU's registers")?;
        if index == 0 {
            enter_pvh(&vcpu, entry).during("set a vCPU's registers")?;
        }
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// The host's features, on one socket of `count` cores with a thread each.
fn describe(supported: &[kvm_cpuid_entry2], index: u32, count: u32) -> Vec<kvm_cpuid_entry2> {
    const TSC_DEADLINE: u32 = 1 << 24;
    const HYPERVISOR: u32 = 1 << 31;
    const SEVERAL_CORES: u32 = 1 << 28;
    let core_bits = count.next_power_of_two().ilog2();
    // Only the third level of cache is shared.
    let with_sharers =
        |eax: u32| eax & 0x3fff | if eax >> 5 & 7 == 3 { (count - 1) << 14 } else { 0 };

    let mut leaves = Vec::new();
    for mut leaf in features::offered(supported) {
        match leaf.function {
            1 => {
                leaf.ebx =
                    leaf.ebx & 0xffff | index << 24 | count.next_power_of_two().min(255) << 16;
                leaf.ecx |= TSC_DEADLINE | HYPERVISOR;
                leaf.edx |= SEVERAL_CORES;
            }
            4 if leaf.eax != 0 => leaf.eax = with_sharers(leaf.eax) | (count - 1).min(63) << 26,
            0xb | 0x1f if leaf.index == 0 => {
                // Shift, processors and type of each level: thread, core, end.
                for (level, (eax, ebx, kind)) in
                    (0..).zip([(0, 1, 1), (core_bits, count, 2), (0, 0, 0)])
                {
                    let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
                    let ecx = kind << 8 | level;
                    leaves.push(kvm_cpuid_entry2 {
                        index: level,
                        flags,
                        eax,
                        ebx,
                        ecx,
                        edx: index,
                        ..leaf
                    });
                }
                continue;
            }
            0xb | 0x1f => continue,
            0x8000_0008 => leaf.ecx = core_bits << 12 | (count - 1),
            0x8000_001d if leaf.eax != 0 => leaf.eax = with_sharers(leaf.eax),
            0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (index, index, 0),
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// Flat 32-bit protected mode without paging, and the start information's address in EBX.
fn enter_pvh(vcpu: &VcpuFd, entry: u64) -> std::result::Result<(), kvm_ioctls::Error> {
    let flat = |selector: u16, type_: u8| kvm_segment {
        limit: u32::MAX,
        selector,
        type_,
        present: 1,
        db: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let mut special = vcpu.get_sregs()?;
    let data = flat(0x10, 0x3);
    special.cs = flat(0x08, 0xb);
    special.ds = data;
    special.es = data;
    special.fs = data;
    special.gs = data;
    special.ss = data;
    special.tr =
        kvm_segment { limit: 0x67, selector: 0x18, type_: 0xb, present: 1, ..Default::default() };
    (special.cr0, special.cr4) = (1, 0);
    vcpu.set_sregs(&special)?;
    vcpu.set_regs(&kvm_regs {
        rip: entry,
        rbx: layout::START_INFO,
        rflags: 2,
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_vcpu_is_a_core_of_one_socket_without_nested_virtualization() {
        let host = [1, 0xb, 0x8000_0001].map(|function| kvm_cpuid_entry2 {
            function,
            ecx: !0,
            ..Default::default()
        });
        let leaves = describe(&host, 2, 3);
        let [basic, thread, core, end, extended] = leaves[..] else { panic!("{leaves:?}") };
        assert_eq!((basic.ebx >> 24, basic.ecx >> 5 & 1, extended.ecx >> 2 & 1), (2, 0, 0));
        assert_eq!((thread.eax, thread.ebx, thread.ecx, thread.edx), (0, 1, 0x100, 2));
        assert_eq!((core.eax, core.ebx, core.ecx), (2, 3, 0x201));
        assert_eq!((end.ebx, end.ecx), (0, 2));
    }
}

//! The state that KVM holds for one vCPU.

use std::collections::BTreeMap;

use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state,
    kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};

use super::cpu::MSR_MTRR_DEFAULT_TYPE;
use crate::error::{During, Error, Result};

const MSR_TIME_STAMP_COUNTER: u32 = 0x10;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
const MSR_ASYNC_FAULTS: u32 = 0x4b56_4d02;
const MSR_ASYNC_FAULT_VECTOR: u32 = 0x4b56_4d06;
const READING: &str = "read a vCPU's registers";
const WRITING: &str = "restore a vCPU's registers";

#[derive(Serialize, Deserialize)]
pub struct Registers {
    activity: kvm_mp_state,
    features: Vec<kvm_cpuid_entry2>,
    kilohertz: u32,
    general: kvm_regs,
    special: kvm_sregs,
    vectors: kvm_xsave,
    extended: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: BTreeMap<u32, u64>,
    events: kvm_vcpu_events,
}

pub fn msrs_to_save(kvm: &Kvm) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().during("list a vCPU's registers")?;
    // The guest is offered neither nested virtualization nor Hyper-V's interface.
    let is_offered = |index: &u32| !matches!(index, 0x480..=0x493 | 0x4000_0000..=0x4000_ffff);
    Ok(listed
        .as_slice()
        .iter()
        .copied()
        .filter(is_offered)
        .chain([MSR_MTRR_DEFAULT_TYPE])
        .collect())
}

fn one_msr(index: u32, data: u64) -> Option<Msrs> {
    Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]).ok()
}

/// Returns `None` for an MSR that KVM lists but this vCPU lacks.
fn read_msr(vcpu: &VcpuFd, index: u32) -> Option<u64> {
    let mut msrs = one_msr(index, 0)?;
    (vcpu.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
}

/// A deadline is zero once it has passed, which it may have done just after the APIC was read. So
/// the timer is made to fire at once: an interrupt too many does no harm, and a lost one stops the
/// vCPU.
fn restored_value(index: u32, saved: u64, time_stamp_counter: u64) -> u64 {
    match (index, saved) {
        (MSR_TIME_STAMP_COUNTER, _) | (MSR_TSC_DEADLINE, 0) => time_stamp_counter,
        _ => saved,
    }
}

impl Registers {
    /// The MP state is read first, because reading it may deliver a start-up IPI. The events are
    /// read last.
    pub fn read(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        // Tell the guest that it was paused, or its watchdogs would report a hang. This fails if
        // the guest has no KVM clock yet.
        let _ = vcpu.kvmclock_ctrl();
        Ok(Self {
            activity: vcpu.get_mp_state().during(READING)?,
            features: vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).during(READING)?.as_slice().into(),
            kilohertz: vcpu.get_tsc_khz().during(READING)?,
            general: vcpu.get_regs().during(READING)?,
            special: vcpu.get_sregs().during(READING)?,
            vectors: vcpu.get_xsave().during(READING)?,
            extended: vcpu.get_xcrs().during(READING)?,
            debug: vcpu.get_debug_regs().during(READING)?,
            apic: vcpu.get_lapic().during(READING)?,
            msrs: msrs.iter().filter_map(|index| Some((*index, read_msr(vcpu, *index)?))).collect(),
            events: vcpu.get_vcpu_events().during(READING)?,
        })
    }

    pub fn time_stamp_counter(&self) -> u64 {
        self.msrs.get(&MSR_TIME_STAMP_COUNTER).copied().unwrap_or(0)
    }

    /// Each part is checked against the earlier ones: the timer's deadline needs the APIC's mode
    /// and the counter, and the APIC needs its base from the special registers.
    pub fn write(&self, vcpu: &VcpuFd, time_stamp_counter: u64) -> Result<()> {
        vcpu.set_cpuid2(&CpuId::from_entries(&self.features).during(WRITING)?).during(WRITING)?;
        if vcpu.get_tsc_khz() != Ok(self.kilohertz) {
            vcpu.set_tsc_khz(self.kilohertz).during("restore a vCPU's TSC frequency")?;
        }
        vcpu.set_mp_state(self.activity).during(WRITING)?;
        vcpu.set_regs(&self.general).during(WRITING)?;
        vcpu.set_sregs(&self.special).during(WRITING)?;
        // SAFETY: KVM reads more than this structure only in a process that has asked for AMX.
        unsafe { vcpu.set_xsave(&self.vectors) }.during(WRITING)?;
        vcpu.set_xcrs(&self.extended).during(WRITING)?;
        vcpu.set_debug_regs(&self.debug).during(WRITING)?;
        vcpu.set_lapic(&self.apic).during(WRITING)?;
        let mut msrs = Vec::from_iter(self.msrs.clone());
        // Restore the vector first: enabling asynchronous page faults wakes their waiters through
        // it.
        msrs.sort_by_key(|(index, _)| {
            if *index == MSR_ASYNC_FAULT_VECTOR { MSR_ASYNC_FAULTS - 1 } else { *index }
        });
        for (index, saved) in msrs {
            let value = restored_value(index, saved, time_stamp_counter);
            // Some MSRs are read-only, so only changed values are written.
            if read_msr(vcpu, index) != Some(value)
                && one_msr(index, value).is_none_or(|msr| vcpu.set_msrs(&msr) != Ok(1))
            {
                return Err(Error::new(
                    WRITING,
                    format!("this host's KVM refuses the MSR {index:#x}"),
                ));
            }
        }
        vcpu.set_vcpu_events(&self.events).during(WRITING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_deadline_that_has_passed_is_set_again() {
        let saved = [(MSR_TSC_DEADLINE, 0), (MSR_TSC_DEADLINE, 9), (MSR_ASYNC_FAULTS, 0)];
        assert_eq!(saved.map(|(index, value)| restored_value(index, value, 7)), [7, 9, 0]);
    }
}

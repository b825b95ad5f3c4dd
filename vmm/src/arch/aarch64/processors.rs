//! The vCPUs with the interrupt controller that KVM runs around them.

use std::collections::BTreeSet;
use std::fs;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::boot;
use super::cpu::{self, Extensions, Registers};
use super::gic::{Gic, GicState};
use crate::error::{During, Result};
use crate::{Memory, VmConfig};

pub struct Processors {
    gic: Gic,
    affinities: Vec<u64>,
    extensions: Extensions,
}

#[derive(Serialize, Deserialize)]
pub struct ProcessorState {
    vcpus: Vec<Registers>,
    gic: GicState,
    /// The first release enabled no extensions, and did not save this field.
    #[serde(default)]
    extensions: Extensions,
}

impl Processors {
    fn new(vm: &VmFd, count: u8, extensions: Extensions) -> Result<(Self, Vec<VcpuFd>)> {
        let vcpus = cpu::create_vcpus(vm, count, extensions)?;
        let affinities = vcpus.iter().map(cpu::affinity).collect::<Result<_>>()?;
        // KVM allows no more vCPUs once the GIC exists.
        let gic = Gic::create(vm)?;
        if extensions.pmu {
            vcpus.iter().try_for_each(cpu::start_pmu)?;
        }
        Ok((Self { gic, affinities, extensions }, vcpus))
    }

    pub fn boot(
        _: &Kvm,
        vm: &VmFd,
        config: &VmConfig,
        memory: &Memory,
    ) -> Result<(Self, Vec<VcpuFd>)> {
        let (this, vcpus) = Self::new(vm, config.cpus, Extensions::of_this_host(vm))?;
        let entry = boot::load_guest(config, memory, &this.affinities, this.extensions.pmu)?;
        cpu::enter(&vcpus[0], &entry)?;
        Ok((this, vcpus))
    }

    pub fn save(&self, _: &VmFd, vcpus: &[VcpuFd]) -> Result<ProcessorState> {
        let vcpus = vcpus.iter().map(Registers::read).collect::<Result<_>>()?;
        Ok(ProcessorState {
            vcpus,
            gic: self.gic.save(&self.affinities)?,
            extensions: self.extensions,
        })
    }

    pub fn restore(_: &Kvm, vm: &VmFd, state: &ProcessorState) -> Result<(Self, Vec<VcpuFd>)> {
        let (this, vcpus) = Self::new(vm, state.vcpus.len() as u8, state.extensions)?;
        state.vcpus.iter().zip(&vcpus).try_for_each(|(saved, vcpu)| saved.write(vcpu))?;
        this.gic.restore(&state.gic)?;
        Ok((this, vcpus))
    }
}

/// The lines of `/proc/cpuinfo` that describe the kinds of cores and the timer's frequency.
#[derive(Clone, Serialize, Deserialize)]
pub struct Model(BTreeSet<String>);

impl Model {
    pub fn of_this_host() -> Result<Self> {
        let text = fs::read_to_string("/proc/cpuinfo").during("read the CPU's features")?;
        let keys = ["CPU implementer", "CPU part", "Features", "BogoMIPS"];
        let lines = text.lines().filter(|line| keys.iter().any(|key| line.starts_with(key)));
        Ok(Self(lines.map(String::from).collect()))
    }

    pub fn is_compatible_with(&self, saved: &Self) -> bool {
        self.0 == saved.0
    }
}

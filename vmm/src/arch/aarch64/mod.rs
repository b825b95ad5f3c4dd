mod boot;
mod cpu;
mod device_tree;
mod gic;
mod layout;
mod platform;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use self::layout::{bar_address, ram_ranges};
pub use self::platform::Platform;
use crate::error::Result;
use crate::{Memory, VmConfig};

pub const MAX_CPUS: u8 = u8::MAX;
/// The chip whose pins are the lowest interrupt lines, and how many it has.
pub const WIRED_INTERRUPTS: (u32, u32) = (0, 32);
/// The GIC translates a message by a table of its sender's.
pub const MESSAGES_NAME_THEIR_DEVICE: bool = true;

/// Creates the vCPUs and the interrupt controller, ready to boot the guest.
pub fn prepare(_: &Kvm, vm: &VmFd, config: &VmConfig, memory: &Memory) -> Result<Vec<VcpuFd>> {
    let vcpus = cpu::create_vcpus(vm, config.cpus)?;
    // KVM takes no further vCPU after this.
    gic::create(vm)?;
    let affinities = vcpus.iter().map(cpu::affinity).collect::<Result<Vec<_>>>()?;
    cpu::enter(&vcpus[0], &boot::load_guest(config, memory, &affinities)?)?;
    Ok(vcpus)
}

//! What runs a guest. A backend only starts it, stops it, and serves the agent's socket.

mod builder;
mod kvm;
mod process;
mod qemu;
mod select;

use anyhow::Result;
use slipway_vmm::VmConfig;

pub use self::builder::Builder;
pub use self::kvm::{VMM_ARGUMENT, run_vmm_process};
pub use self::process::{Ending, Killer, Vm};
pub use self::select::{Selection, select};
use crate::config::values::choice;

choice!(
    /// What the user asks for.
    BackendChoice, "a backend", { Auto = "auto", Kvm = "kvm", Vz = "vz", Qemu = "qemu" }
);
choice!(Backend, "a backend", { Kvm = "kvm", Qemu = "qemu" });

/// After a panic the guest resets at once, which ends the VMM's process. The rest saves boot time.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=acpi 8250.nr_uarts=1 \
                                pci=lastbus=0 no_timer_check cryptomgr.notests audit=0 \
                                rcupdate.rcu_expedited=1 cgroup_no_v1=all \
                                systemd.show_status=error TERM=dumb";

impl Backend {
    /// Also if the host is itself a guest of QEMU's emulator.
    pub fn is_emulated(self) -> bool {
        let hypervisor = std::arch::x86_64::__cpuid(0x4000_0000);
        self == Self::Qemu || hypervisor.ebx.to_le_bytes() == *b"TCGT"
    }

    pub fn kernel_command_line(self) -> String {
        // An emulated CPU does not speculate, and clears memory too slowly to do it twice.
        let emulated = if self.is_emulated() { " mitigations=off init_on_alloc=0" } else { "" };
        format!("{KERNEL_ARGUMENTS}{emulated}")
    }

    /// The guest dies with the calling thread.
    pub fn start(self, config: &VmConfig) -> Result<Vm> {
        match self {
            Self::Kvm => kvm::start(config),
            Self::Qemu => qemu::start(config),
        }
    }
}

//! What runs a guest. A backend only starts it, stops it, and serves the agent's socket.

mod builder;
mod clock;
#[cfg(target_os = "linux")]
mod kvm;
mod orders;
mod process;
#[cfg(target_os = "linux")]
mod qemu;
mod qemu_version;
mod select;
mod vz;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use slipway_images::{Architecture, Cache, Progress};
use slipway_vmm::VmConfig;
use slipway_vz::Mac;

pub use self::builder::Builder;
pub use self::clock::Slowdown;
#[cfg(target_os = "linux")]
use self::kvm::run_guest;
pub use self::orders::Order;
pub use self::process::{Ending, Handle, Vm};
use self::qemu_version::QemuVersion;
pub use self::select::{Selection, select};
#[cfg(target_os = "macos")]
use self::vz::run_guest;
use crate::config::values::choice;
use crate::host;

choice!(
    /// What the user asks for.
    BackendChoice, "a backend", { Auto = "auto", Kvm = "kvm", Vz = "vz", Qemu = "qemu" }
);
choice!(Backend, "a backend", { Kvm = "kvm", Vz = "vz", Qemu = "qemu" });

pub const VMM_ARGUMENT: &str = "__vmm";

/// Most of these save boot time. With the BPF security module, systemd would read all of the
/// kernel's type information.
const KERNEL_ARGUMENTS: &str = "quiet cryptomgr.notests audit=0 rcupdate.rcu_expedited=1 \
    cgroup_no_v1=all lsm=landlock,yama transparent_hugepage=madvise \
    modprobe.blacklist=autofs4,qemu_fw_cfg systemd.show_status=error TERM=dumb";

impl Backend {
    /// Also if the host is itself a guest of QEMU's emulator.
    pub fn is_emulated(self) -> bool {
        self == Self::Qemu || host::is_emulated()
    }

    pub fn can_slow_clock(self) -> bool {
        self == Self::Qemu && Architecture::HOST == Architecture::Amd64
    }

    pub fn has_foreign_file_server(self) -> bool {
        self == Self::Vz
    }

    /// Whether it takes a disk of [layers](slipway_vmm::disk).
    pub fn takes_layers(self) -> bool {
        self != Self::Vz
    }

    /// Apple's boot loader takes no `vmlinux`.
    pub fn boots_an_own_kernel(self) -> bool {
        self != Self::Vz
    }

    pub fn forks_memory(self) -> bool {
        self == Self::Kvm
    }

    /// Why it cannot save a guest's memory.
    pub fn obstacle_to_saving(self) -> Option<&'static str> {
        match self {
            Self::Kvm => None,
            Self::Vz => Mac::this()?.obstacle_to_saving(),
            Self::Qemu => Some("the qemu backend cannot save a machine's memory"),
        }
    }

    /// Fails if it is known now that the memory in `directory` cannot be restored.
    pub fn check_saved(self, directory: &Path) -> Result<()> {
        let choice = self.to_string().parse().map_err(anyhow::Error::msg)?;
        select(choice)?;
        #[cfg(target_os = "linux")]
        if self == Self::Kvm {
            slipway_vmm::check_saved(directory)?;
        }
        anyhow::ensure!(directory.is_dir(), "{} is missing", directory.display());
        Ok(())
    }

    pub fn kernel_command_line(self, slowdown: Slowdown) -> String {
        // After a panic the guest resets, which ends the VMM's process. Apple's would boot it again.
        let own = match (self, Architecture::HOST) {
            (Self::Vz, _) => "console=hvc0 panic=0",
            (Self::Qemu, Architecture::Arm64) => "console=ttyAMA0 panic=-1",
            (Self::Kvm, Architecture::Arm64) => "console=ttyS0 panic=-1 8250.nr_uarts=1",
            (_, Architecture::Amd64) => {
                "console=ttyS0 panic=-1 8250.nr_uarts=1 reboot=acpi pci=lastbus=0 no_timer_check"
            }
        };
        // An emulated CPU does not speculate. QEMU cannot see what a lent device writes, and would
        // run its translation of a page's former code unless the CPU had cleared the page first.
        let emulated = if self.is_emulated() { " mitigations=off init_on_alloc=1" } else { "" };
        let clock = if self.can_slow_clock() { slowdown.kernel_arguments() } else { String::new() };
        format!("{own} {KERNEL_ARGUMENTS}{emulated}{clock}")
    }

    /// Does all that can fail before a start. `rosetta` is only a wish.
    pub fn prepare(
        self,
        config: VmConfig,
        rosetta: bool,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Launch> {
        let runner = match self {
            Self::Kvm => Runner::Kvm,
            Self::Qemu => Runner::Qemu(QemuVersion::of_host().map_err(anyhow::Error::msg)?),
            Self::Vz => Runner::Vz(vz::Helper::prepare(&config, rosetta, cache, progress)?.into()),
        };
        Ok(Launch { config, saved: None, runner })
    }
}

/// A guest that is ready to start, in this process or in another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub config: VmConfig,
    /// The directory of a saved guest to go on from, in place of a boot.
    pub saved: Option<PathBuf>,
    runner: Runner,
}

#[derive(Clone, Serialize, Deserialize)]
enum Runner {
    Kvm,
    Qemu(QemuVersion),
    Vz(Box<vz::Helper>),
}

impl Launch {
    pub fn has_rosetta(&self) -> bool {
        matches!(&self.runner, Runner::Vz(helper) if helper.description.rosetta.is_some())
    }

    /// The guest dies with the calling thread, or on a Mac with this process.
    pub fn start(&self) -> Result<Vm> {
        match &self.runner {
            Runner::Vz(helper) => helper.start(self.saved.as_deref()),
            #[cfg(target_os = "linux")]
            Runner::Kvm => kvm::start(&self.config, self.saved.as_deref()),
            #[cfg(target_os = "linux")]
            Runner::Qemu(version) => qemu::start(&self.config, *version),
            #[cfg(not(target_os = "linux"))]
            _ => anyhow::bail!(select::ONLY_ON_LINUX),
        }
    }
}

/// The whole life of `slipway __vmm MACHINE [SAVED]`: a second copy of this program, which holds nothing but
/// the guest.
pub fn run_vmm_process() -> ExitCode {
    let [machine, saved] = [2, 3].map(|position| std::env::args().nth(position));
    run_guest(&machine.unwrap_or_default(), saved.as_deref().map(Path::new)).unwrap_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "{error:#}");
            ExitCode::FAILURE
        },
    )
}

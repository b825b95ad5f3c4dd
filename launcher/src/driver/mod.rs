//! What runs a guest. A driver only starts it, stops it, and serves the agent's socket.

mod builder;
mod child;
mod clock;
mod commands;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod device_process;
mod ending;
mod kvm;
mod process;
mod qemu;
mod select;
mod vz;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use slipway_images::{Cache, Progress};
use slipway_share::Transport;
use slipway_vmm::VmConfig;
pub use slipway_vz::Options as MacOptions;

pub use self::builder::Builder;
pub use self::commands::{Stopped, VmCommand};
pub use self::ending::{EMULATOR_RACE, Ending};
#[cfg(target_os = "linux")]
use self::kvm::run_guest;
pub use self::process::{Handle, Vm};
pub use self::select::{Selection, select};
#[cfg(target_os = "macos")]
use self::vz::run_guest;
use crate::model::backend::{Backend, Features, Slowdown};
use crate::model::error::{ErrorCode, Failure};
use crate::model::stall_timer::StallTimer;
use crate::store::Record;
use crate::store::snapshot::Snapshot;

pub const VMM_ARGUMENT: &str = "__vmm";
pub const DEVICES_ARGUMENT: &str = "__devices";
/// After a panic the guest resets, which ends the VMM's process.
const X86_CONSOLE_ARGUMENTS: &str =
    "console=ttyS0 panic=-1 8250.nr_uarts=1 reboot=acpi pci=lastbus=0 no_timer_check";

/// Most of these save boot time. With the BPF security module, systemd would read all of the
/// kernel's type information.
const KERNEL_ARGUMENTS: &str = "quiet cryptomgr.notests audit=0 rcupdate.rcu_expedited=1 \
    cgroup_no_v1=all lsm=landlock,yama transparent_hugepage=madvise \
    modprobe.blacklist=autofs4,qemu_fw_cfg systemd.show_status=error TERM=dumb";

fn only_on_linux() -> Failure {
    unusable("the kvm and qemu backends need Linux", "use `--backend auto`")
}

fn unusable(cause: impl Into<String>, hint: impl Into<String>) -> Failure {
    Failure::new(ErrorCode::NoVirtualization, cause, hint)
}

/// All that differs between backends.
pub trait Driver: Sync {
    fn features(&self) -> Features;

    /// The kernel's arguments for its console, and for what a panic does.
    fn console_arguments(&self) -> &'static str;

    /// Why this backend cannot save a guest's memory, if it cannot.
    fn why_cannot_save(&self) -> Option<&'static str> {
        None
    }

    /// Fails if it is known now that the memory in `directory` cannot be restored.
    fn check_saved(&self, _directory: &Path) -> Result<()> {
        Ok(())
    }

    /// Does the fallible work that precedes a start, and records the results in `launch`.
    fn prepare(
        &self,
        _launch: &mut Launch,
        _cache: &Cache,
        _progress: &dyn Progress,
    ) -> Result<()> {
        Ok(())
    }

    /// The guest dies with the calling thread, or on a Mac with this process.
    fn start(&self, launch: &Launch) -> Result<Vm>;
}

pub fn of(backend: Backend) -> &'static dyn Driver {
    match backend {
        Backend::Kvm => &kvm::Kvm,
        Backend::Qemu => &qemu::Qemu,
        Backend::Vz => &vz::Vz,
    }
}

impl dyn Driver {
    pub fn kernel_command_line(&self, slowdown: Slowdown) -> String {
        let features = self.features();
        // An emulated CPU does not speculate. QEMU cannot see what a vhost-user device writes, and
        // would run its translation of a page's former code unless the CPU had cleared the page first.
        let emulated = if features.is_emulated { " mitigations=off init_on_alloc=1" } else { "" };
        let clock = features.can_slow_clock.then(|| clock::kernel_arguments(slowdown));
        format!(
            "{} {KERNEL_ARGUMENTS}{emulated}{}",
            self.console_arguments(),
            clock.unwrap_or_default()
        )
    }
}

/// What a machine's backend can do, given how its shares reach the guest.
pub fn features_of(record: &Record) -> Features {
    let features = of(record.backend).features();
    match record.share_transport {
        Transport::Relay => {
            Features { has_foreign_file_server: false, max_cached_files: None, ..features }
        }
        Transport::Virtio { .. } => features,
    }
}

/// The transport that gives a guest Slipway's own file server. `SLIPWAY_TEST_RELAY` makes the `qemu`
/// backend use that of a Mac.
pub fn share_transport(backend: Backend, cpus: u8) -> Transport {
    let is_rehearsal = backend == Backend::Qemu && std::env::var_os("SLIPWAY_TEST_RELAY").is_some();
    match of(backend).features().has_foreign_file_server || is_rehearsal {
        true => Transport::Relay,
        false => Transport::Virtio { queues: cpus.min(Transport::MAX_QUEUES) },
    }
}

pub fn stall_timer(record: &Record) -> StallTimer {
    StallTimer::new(of(record.backend).features(), record.clock_slowdown)
}

/// Fails with the cause if a snapshot has memory that this host cannot restore.
pub fn check_memory(snapshot: &Snapshot) -> Result<()> {
    let Some(backend) = snapshot.manifest()?.memory_of else { return Ok(()) };
    select(backend.to_string().parse().map_err(anyhow::Error::msg)?)?;
    of(backend).check_saved(snapshot.directory())
}

/// A guest that is ready to start, in this process or in another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub backend: Backend,
    pub config: VmConfig,
    /// The directory of a saved guest to restore instead of booting.
    pub saved: Option<PathBuf>,
    /// The program that runs the VMM.
    pub helper: PathBuf,
    pub mac_options: MacOptions,
    /// Set by [`Driver::prepare`].
    pub has_rosetta: bool,
    /// The driver's private data, from [`Driver::prepare`].
    details: serde_json::Value,
}

impl Launch {
    pub fn new(backend: Backend, config: VmConfig, helper: &Path, mac_options: MacOptions) -> Self {
        Self {
            backend,
            config,
            saved: None,
            helper: helper.into(),
            mac_options,
            has_rosetta: false,
            details: ().into(),
        }
    }

    pub fn prepared(mut self, cache: &Cache, progress: &dyn Progress) -> Result<Self> {
        of(self.backend).prepare(&mut self, cache, progress)?;
        Ok(self)
    }

    /// A saved guest stays paused until it gets [`VmCommand::Resume`], so after a failure it has not run.
    pub fn start(&self) -> Result<Vm> {
        let vm = of(self.backend).start(self)?;
        if self.saved.is_none() {
            return Ok(vm);
        }
        match vm.handle().send(&VmCommand::Ping) {
            Ok(()) => return Ok(vm),
            // The VMM has exited, and its output gives the cause.
            Err(cause) if cause.is::<commands::Stopped>() => {}
            Err(cause) => return Err(cause),
        }
        match vm.follow(Duration::MAX, |_| {})? {
            Ending::Failed(cause) => bail!(cause),
            _ => bail!("the VMM exited before it had loaded the machine"),
        }
    }
}

/// The main function of `slipway __vmm MACHINE [SAVED]` and `slipway __devices MACHINE [SAVED]`.
/// These child processes hold nothing but the guest.
pub fn run_guests_process(role: &str) -> ExitCode {
    let [machine, saved] = [2, 3].map(|position| std::env::args().nth(position));
    let machine = machine.unwrap_or_default();
    let saved = saved.as_deref().map(Path::new);
    let outcome = match role {
        #[cfg(target_os = "linux")]
        DEVICES_ARGUMENT => qemu::devices::serve(&machine, saved),
        _ => run_guest(&machine, saved),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "{error:#}");
        ExitCode::FAILURE
    })
}

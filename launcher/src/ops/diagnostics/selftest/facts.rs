//! What a report says of its host. None of it names the user or the computer.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use serde::Serialize;
use slipway_vz::Mac;

use crate::config::MachineSpec;
use crate::model::backend::Backend;
use crate::model::engine::EngineKind;
use crate::ops::diagnostics::doctor::this_host;
use crate::platform::host;
use crate::platform::paths::{self, Paths};

/// Facts about the host. A fact that the host does not report is left unset.
#[derive(Serialize)]
pub struct HostFacts {
    /// Slipway's version, with the processor and the C library that it is built for.
    pub slipway: String,
    /// The distribution, or the version of macOS.
    pub system: Option<String>,
    /// The kernel's name and release.
    pub kernel: String,
    /// The CPU model.
    pub processor: Option<String>,
    /// The number of CPUs that Slipway may use.
    pub cpus: usize,
    /// The host's total memory.
    pub memory_bytes: u64,
    /// The file system that holds the machine's disk and its share.
    pub file_system: Option<String>,
    /// The limit on open files per process.
    pub open_files: u64,
    /// Not set if no backend is usable.
    pub backend: Option<Backend>,
    /// The machine's container engine.
    pub engine: EngineKind,
}

/// Returns the value from the first line of `text` that starts with `key` and `separator`.
fn value_of(text: &str, key: &str, separator: char) -> Option<String> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    let (_, value) = pairs.find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches('"').into())
}

impl HostFacts {
    pub(super) fn gather(
        backend: Option<Backend>,
        spec: &MachineSpec,
        paths: &Paths,
    ) -> Result<Self> {
        let linux = this_host()?;
        let mac = Mac::this();
        let cpu = linux.read("/proc/cpuinfo");
        let arm = value_of(&cpu, "CPU implementer", ':').zip(value_of(&cpu, "CPU part", ':'));
        let uname = nix::sys::utsname::uname()?;
        let library = if cfg!(target_env = "musl") { ", musl" } else { "" };
        Ok(Self {
            slipway: format!("{} ({}{library})", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH),
            system: (mac.map(|mac| format!("macOS {}", mac.version)))
                .or_else(|| value_of(&linux.read("/etc/os-release"), "PRETTY_NAME", '=')),
            kernel: format!("{} {}", uname.sysname().display(), uname.release().display()),
            processor: (mac
                .map(|mac| if mac.is_apple_silicon { "Apple silicon" } else { "Intel" }.into()))
            .or_else(|| value_of(&cpu, "model name", ':'))
            .or_else(|| arm.map(|(maker, part)| format!("implementer {maker}, part {part}"))),
            cpus: std::thread::available_parallelism()?.get(),
            memory_bytes: host::memory_bytes(),
            file_system: linux.file_system_of(&paths::resolved(&paths.machines)),
            open_files: getrlimit(Resource::RLIMIT_NOFILE)?.0,
            backend,
            engine: spec.engine,
        })
    }
}

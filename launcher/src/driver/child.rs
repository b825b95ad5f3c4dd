//! How a process that serves a guest is started.

use std::process::Command;

/// A guest may compromise the process, so it inherits only these variables and `SLIPWAY_*`.
const PASSED_VARIABLES: [&str; 11] = [
    "HOME",
    "HOSTALIASES",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "LOCALDOMAIN",
    "PATH",
    "QEMU_MODULE_DIR",
    "RES_OPTIONS",
    "RUST_BACKTRACE",
    "TMPDIR",
    "TZ",
];

/// Filters the child's environment. On Linux the child also dies with the calling thread.
pub(super) fn isolate(command: &mut Command) {
    let is_passed = |name: &str| PASSED_VARIABLES.contains(&name) || name.starts_with("SLIPWAY_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_passed)) {
        command.env_remove(name);
    }
    #[cfg(target_os = "linux")]
    {
        use std::os::unix::process::CommandExt;
        let die_with_us = || Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?);
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        unsafe { command.pre_exec(die_with_us) };
    }
}

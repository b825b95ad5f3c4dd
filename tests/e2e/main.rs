//! End-to-end tests, through the real binary and the stock clients.
//!
//! The `kvm` tests use this machine's KVM if it is hardware virtualization, and otherwise run in
//! the emulated host. On a Mac the backend is `vz`. The long tests run only with `--ignored`.
//!
//! To add a test, write a function that takes a `Rig`, and declare it in `table.rs`.

mod base_layer;
mod binds;
mod clusters;
mod coherence;
mod compatibility;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod conformance;
mod customized;
mod dashboard;
mod debug;
mod default_path;
mod docker;
mod engines;
mod exhaustion;
mod faults;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod file_suites;
mod files;
mod forks;
mod grants;
mod guides;
mod host_access;
mod idle;
mod image;
mod kubernetes;
mod lifecycle;
mod load;
mod locks;
#[cfg(target_os = "linux")]
mod mac_rehearsal;
mod names;
mod network;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod network_volumes;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod oldest_qemu;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod outside;
mod port_ranges;
mod ports;
mod posix;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod real_clients;
mod relay;
mod resets;
mod rig;
mod sandboxes;
mod scheduler;
mod selftest;
mod services;
mod sleep;
mod snapshots;
mod ssh;
mod stack;
mod table;
mod terminal;
mod tools;
mod upgrades;
mod volumes;
mod workday;

pub use rig::{Rig, saves_memory};

const IS_MAC: bool = cfg!(target_os = "macos");

fn main() -> std::process::ExitCode {
    scheduler::main()
}

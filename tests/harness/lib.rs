//! The rig of the end-to-end tests and the benchmark.

pub mod cluster;
pub mod corporate_proxy;
mod emulated_host;
pub mod hub;
mod kit;
pub mod name_server;
#[cfg(target_os = "linux")]
pub mod offline;
mod sandbox;
pub mod stock;
pub mod tls;

pub use emulated_host::{EmulatedHost, System, bochs, has_hardware_kvm};
pub use kit::{Kit, Options, debian_source, extract, packages, packages_for};
pub use sandbox::{Outcome, Run, Sandbox, free_port, seed, unshared_directory};
pub use slipway_probe as traffic;

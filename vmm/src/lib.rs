//! A KVM micro-VMM: direct kernel boot, and virtio devices on a PCI bus.
//!
//! A [`Machine`] boots a [`VmConfig`], and can be saved and restored. The devices also work without
//! KVM: behind [`virtio::VirtioPci`] with any [`pci::Wiring`], or for another VMM through
//! [`virtio::vhost_user`]. Other systems than Linux get only the configuration and [`disk`].

// The print macros panic when the log's disk is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

#[cfg(target_os = "linux")]
mod arch;
#[cfg(target_os = "linux")]
mod bus;
mod config;
#[cfg(target_os = "linux")]
mod confinement;
#[cfg(target_os = "linux")]
mod console;
#[cfg(target_os = "linux")]
pub mod devices;
pub mod disk;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
mod exit;
#[cfg(target_os = "linux")]
mod interrupt;
#[cfg(target_os = "linux")]
mod machine;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
pub mod pci;
#[cfg(target_os = "linux")]
mod saved;
#[cfg(target_os = "linux")]
mod vcpu;
#[cfg(target_os = "linux")]
pub mod virtio;
#[cfg(target_os = "linux")]
mod wiring;

pub use config::{Disk, VmConfig, Vsock};
#[cfg(target_os = "linux")]
pub use {
    confinement::confine, error::Error, exit::Exit, machine::Machine, memory::Memory,
    saved::check_saved,
};

/// Poisoning is ignored: a panic is reported where its thread is joined.
#[cfg(target_os = "linux")]
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

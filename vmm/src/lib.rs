//! A KVM micro-VMM: direct kernel boot, and virtio devices on a PCI bus.
//!
//! [`run`] boots a [`VmConfig`]. The devices also work without KVM: behind [`virtio::VirtioPci`]
//! with any [`pci::Wiring`], or for another VMM through [`virtio::vhost_user`].

mod arch;
mod config;
mod console;
mod error;
mod machine;
mod memory;
pub mod pci;
mod vcpu;
pub mod virtio;
mod wiring;

pub use config::{Disk, VmConfig, Vsock};
pub use error::Error;
pub use machine::{Exit, run};
pub use memory::Memory;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Poisoning is ignored: a panic is reported where its thread is joined.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

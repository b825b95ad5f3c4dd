//! Hosts with a real `/dev/kvm`, on a machine that has none: a Debian kernel on an emulated processor.

pub mod bochs;
mod console;
mod qemu;
mod system;

pub use self::qemu::{EmulatedHost, has_hardware_kvm};
pub use self::system::System;

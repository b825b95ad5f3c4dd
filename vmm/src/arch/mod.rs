//! All that depends on the processor's architecture.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod generation;
mod initramfs;
mod uart;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
pub use self::generation::announce_new_generation;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

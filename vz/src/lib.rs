//! Runs a guest on Apple's Virtualization framework.
//!
//! Only `apple` calls the framework, and it decides nothing. The rest builds everywhere, and is
//! tested on Linux.

// The print macros panic when the log's disk is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

#[cfg(target_os = "macos")]
mod apple;
mod changes;
pub mod description;
mod failure;
mod mac;
pub mod services;
pub mod signing;

#[cfg(target_os = "macos")]
pub use apple::{Machine, exclude_from_backups};
pub use description::{Description, Options};
pub use failure::Failure;
pub use mac::Mac;

impl Mac {
    /// Inspects the Mac that this program runs on. Returns `None` on any other system.
    pub fn this() -> Option<Self> {
        #[cfg(target_os = "macos")]
        return Some(apple::inspect());
        #[cfg(not(target_os = "macos"))]
        None
    }
}

//! One task owns the guest and its [phase](super::phase). Everything else sends it messages.

pub mod expiry;
pub mod idle;
mod mailbox;
pub mod merging;
mod saving;
mod shutdown;
mod task;
mod vmm;

pub use self::mailbox::{Lifecycle, Mailbox};
pub use self::task::Task;

//! Limits a guest that took over the VMM to the open files, its shares and the network.

mod calls;
mod files;

use crate::VmConfig;
use crate::error::{During, Result};

/// Permanently confines the calling thread and all threads that it starts. If the kernel lacks
/// Landlock or seccomp, that part is skipped.
pub fn confine(config: &VmConfig) -> Result<()> {
    files::restrict(config).during("confine the VMM with Landlock")?;
    calls::restrict().during("confine the VMM with seccomp")
}

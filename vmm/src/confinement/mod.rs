//! What a guest would have if it took over the VMM: the files that are open, its shares, and the network.

mod calls;
mod files;

use crate::VmConfig;
use crate::error::{During, Result};

/// For good, on the calling thread and all that it starts. A kernel without Landlock or seccomp
/// goes without that half.
pub fn confine(config: &VmConfig) -> Result<()> {
    files::restrict(config).during("confine the VMM with Landlock")?;
    calls::restrict().during("confine the VMM with seccomp")
}

//! VMGENID: tells a restored guest that it may be one of several, so that it reseeds its random
//! numbers.

use std::io;

use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress};

use super::{GENERATION_ID, GENERATION_LINE};
use crate::Memory;
use crate::error::{During, Error, Result};

pub fn announce_new_generation(vm: &VmFd, memory: &Memory) -> Result<()> {
    const ACTION: &str = "notify the guest that it was restored";
    let mut identifier = [0_u8; 16];
    // SAFETY: the kernel writes at most `identifier.len()` bytes to `identifier`.
    if unsafe { libc::getrandom(identifier.as_mut_ptr().cast(), identifier.len(), 0) } < 0 {
        return Err(Error::new(ACTION, io::Error::last_os_error()));
    }
    memory.write_slice(&identifier, GuestAddress(GENERATION_ID)).during(ACTION)?;
    [true, false]
        .into_iter()
        .try_for_each(|level| vm.set_irq_line(GENERATION_LINE, level))
        .during(ACTION)
}

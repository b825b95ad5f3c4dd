use std::fs::File;
use std::ops::Range;
use std::path::Path;

use vm_memory::{Bytes, GuestAddress};

use crate::Memory;
use crate::error::{During, Error, Result};

/// Places the file as high in `room` as it fits, and returns where.
pub fn load(path: &Path, memory: &Memory, room: Range<u64>) -> Result<Range<u64>> {
    let action = format!("load the initramfs {}", path.display());
    let mut file = File::open(path).during(&action)?;
    let size = file.metadata().during(&action)?.len();
    let Some(start) =
        room.end.checked_sub(size).map(|at| at & !0xfff).filter(|at| *at >= room.start)
    else {
        return Err(Error::new(
            action,
            "it does not fit beside the kernel; give the machine more memory",
        ));
    };
    memory
        .read_exact_volatile_from(GuestAddress(start), &mut file, size as usize)
        .during(&action)?;
    Ok(start..start + size)
}

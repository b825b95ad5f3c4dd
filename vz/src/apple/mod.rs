//! The calls to Apple's framework.

mod configuration;
mod machine;

use std::path::Path;

use objc2::available;
use objc2::rc::Retained;
use objc2_foundation::{NSError, NSProcessInfo, NSString, NSURL};
use objc2_virtualization::{
    VZLinuxRosettaAvailability, VZLinuxRosettaDirectoryShare, VZVirtualMachine,
    VZVirtualMachineConfiguration,
};

pub use self::machine::Machine;
use crate::{Failure, Mac};

pub fn inspect() -> Mac {
    let is_apple_silicon = cfg!(target_arch = "aarch64");
    let mut translated = 0;
    let mut length = size_of::<libc::c_int>();
    // SAFETY: `sysctlbyname` writes at most `length` bytes, and none on a Mac that lacks the name.
    // The rest are properties of classes, and Rosetta's class is named only where it exists.
    unsafe {
        let name = c"sysctl.proc_translated".as_ptr();
        let value = (&raw mut translated).cast();
        libc::sysctlbyname(name, value, &raw mut length, std::ptr::null_mut(), 0);
        Mac {
            version: NSProcessInfo::processInfo().operatingSystemVersion().majorVersion as u32,
            is_apple_silicon,
            is_translated: translated == 1_i32,
            can_virtualize: VZVirtualMachine::isSupported(),
            has_rosetta: is_apple_silicon
                && available!(macos = 13.0)
                && VZLinuxRosettaDirectoryShare::availability()
                    == VZLinuxRosettaAvailability::Installed,
            max_cpus: VZVirtualMachineConfiguration::maximumAllowedCPUCount(),
            max_memory_bytes: VZVirtualMachineConfiguration::maximumAllowedMemorySize(),
        }
    }
}

/// Slipway refuses paths that are not UTF-8 long before this.
fn url(path: &Path) -> Retained<NSURL> {
    NSURL::fileURLWithPath(&NSString::from_str(&path.to_string_lossy()))
}

fn failure(error: impl AsRef<NSError>) -> Failure {
    let error = error.as_ref();
    let text = error.localizedDescription().to_string();
    let reason = error.localizedFailureReason().map(|reason| reason.to_string());
    Failure {
        domain: error.domain().to_string(),
        code: error.code(),
        text: match reason.filter(|reason| !text.contains(reason)) {
            Some(reason) => format!("{text} {reason}"),
            None => text,
        },
        underlying: error.underlyingErrors().to_vec().into_iter().map(failure).collect(),
    }
}

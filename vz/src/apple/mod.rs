//! The calls to Apple's framework.

mod configuration;
mod machine;

use std::ffi::CStr;
use std::path::Path;

use objc2::available;
use objc2::rc::Retained;
use objc2_foundation::{
    NSError, NSNumber, NSProcessInfo, NSString, NSURL, NSURLIsExcludedFromBackupKey,
};
use objc2_virtualization::{
    VZLinuxRosettaAvailability, VZLinuxRosettaDirectoryShare, VZVirtualMachine,
    VZVirtualMachineConfiguration,
};

pub use self::machine::Machine;
use crate::{Failure, Mac};

/// Reads an integer sysctl. Returns zero if this Mac lacks it.
fn sysctl(name: &CStr) -> libc::c_int {
    let mut value: libc::c_int = 0;
    let mut length = size_of_val(&value);
    let place = (&raw mut value).cast();
    // SAFETY: this writes at most `length` bytes.
    unsafe { libc::sysctlbyname(name.as_ptr(), place, &raw mut length, std::ptr::null_mut(), 0) };
    value
}

/// Time Machine would copy each disk whole whenever the guest has written to it.
pub fn exclude_from_backups(directory: &Path) -> Result<(), Failure> {
    let yes = NSNumber::new_bool(true);
    // SAFETY: the key is a constant of Foundation's, and takes a boolean number.
    unsafe {
        url(directory).setResourceValue_forKey_error(Some(&yes), NSURLIsExcludedFromBackupKey)
    }
    .map_err(failure)
}

pub fn inspect() -> Mac {
    let is_apple_silicon = cfg!(target_arch = "aarch64");
    // SAFETY: these are properties of classes, and Rosetta's class is named only where it exists.
    unsafe {
        Mac {
            version: NSProcessInfo::processInfo().operatingSystemVersion().majorVersion as u32,
            is_apple_silicon,
            is_translated: sysctl(c"sysctl.proc_translated") == 1,
            can_virtualize: VZVirtualMachine::isSupported(),
            has_rosetta: is_apple_silicon
                && available!(macos = 13.0)
                && VZLinuxRosettaDirectoryShare::availability()
                    == VZLinuxRosettaAvailability::Installed,
            max_open_files: sysctl(c"kern.maxfilesperproc") as u64,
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

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A whole machine. It always has an entropy source and a balloon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmConfig {
    pub cpus: u8,
    /// A multiple of 1 MiB.
    pub memory_bytes: u64,
    /// Uncompressed: on x86-64 an ELF file with a PVH entry point, and on ARM an `Image`.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub command_line: String,
    /// In the order in which the guest finds them.
    pub disks: Vec<Disk>,
    pub network: Option<slipway_net::Config>,
    pub vsock: Option<Vsock>,
    pub shares: Vec<slipway_share::Config>,
    /// The only directory that the machine can be saved into. It must exist.
    pub save_directory: Option<PathBuf>,
}

/// A raw disk image, or a directory of [layers](crate::disk).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    pub path: PathBuf,
    pub read_only: bool,
}

/// Each connection to a Unix socket of the host becomes a stream to one port of the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vsock {
    pub socket: PathBuf,
    pub guest_port: u32,
}

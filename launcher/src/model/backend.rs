//! The backends, and the features that each supports.

use serde::{Deserialize, Serialize};

use super::scalar::choice;

choice!(
    /// What the user asks for.
    BackendChoice, "a backend", { Auto = "auto", Kvm = "kvm", Vz = "vz", Qemu = "qemu" }
);
choice!(/// What runs a guest.
 Backend, "a backend", { Kvm = "kvm", Vz = "vz", Qemu = "qemu" });

/// What a backend's driver can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    /// Also set if the host is itself a guest of QEMU's emulator.
    pub is_emulated: bool,
    pub can_slow_clock: bool,
    /// virtio-fs is served by the operating system instead of Slipway's own file server.
    pub has_foreign_file_server: bool,
    /// The limit on cached files across all shares, if their file server has one.
    pub max_cached_files: Option<u64>,
    /// The backend has no VMGENID device to tell a restored guest to reseed its random numbers.
    pub needs_reseeding: bool,
    /// The backend supports a disk of [layers](slipway_vmm::disk).
    pub takes_layers: bool,
    /// The backend's network stack accepts the client connections of published ports, and resets
    /// them after a restore.
    pub takes_clients: bool,
    pub boots_own_kernel: bool,
}

/// How many of the host's seconds make one of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Slowdown(pub u8);

impl Default for Slowdown {
    fn default() -> Self {
        Self::NONE
    }
}

impl Slowdown {
    /// The host's own speed.
    pub const NONE: Self = Self(1);
    /// The largest allowed factor.
    pub const MAX: u8 = 32;
    const STEP: u64 = 4;

    /// The slowdown at which nodes of this `weight` can share `cpus`. A worker weighs 1. With no
    /// nodes, the clock is not slowed.
    pub fn for_nodes(weight: u64, cpus: u8) -> Self {
        let steps = weight.div_ceil(2 * u64::from(cpus.max(1)));
        Self((steps * Self::STEP).clamp(1, Self::MAX.into()) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_nodes_to_a_cpu_get_a_slower_clock() {
        let cases = [(0, 2), (2, 2), (4, 2), (6, 2), (9, 2), (9, 4), (500, 1)];
        let chosen = cases.map(|(weight, cpus)| Slowdown::for_nodes(weight, cpus).0);
        assert_eq!(chosen, [1, 4, 4, 8, 12, 8, 32]);
    }
}

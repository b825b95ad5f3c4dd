//! The CPU model and features that a saved guest depends on.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use crate::error::{During, Result};

/// The leaves of CPUID with features in them, each with its index and a mask for each register.
const FEATURES: [(u32, u32, [u32; 4]); 7] = [
    (1, 0, [0, 0, !0, !0]),
    (7, 0, [0, !0, !0, !0]),
    (7, 1, [!0, 0, 0, !0]),
    (0xd, 0, [!0, 0, 0, !0]),
    (0xd, 1, [!0, 0, !0, !0]),
    (0x4000_0001, 0, [!0, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, !0, !0]),
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Model {
    /// The vendor, and the family and model without the stepping.
    identity: (u32, u32),
    features: Vec<u32>,
}

impl Model {
    pub fn of_this_host() -> Result<Self> {
        let supported = Kvm::new().and_then(|kvm| kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES));
        Ok(Self::of(supported.during("read the CPU's features")?.as_slice()))
    }

    fn of(leaves: &[kvm_cpuid_entry2]) -> Self {
        let leaf = |function: u32, index: u32| {
            let found = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
            found.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
        };
        let features = FEATURES.into_iter().flat_map(|(function, index, masks)| {
            leaf(function, index).into_iter().zip(masks).map(|(bits, mask)| bits & mask)
        });
        Self { identity: (leaf(0, 0)[1], leaf(1, 0)[0] >> 4), features: features.collect() }
    }

    pub fn is_compatible_with(&self, saved: &Self) -> bool {
        self.identity == saved.identity
            && self.features.iter().zip(&saved.features).all(|(here, needed)| needed & !here == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_may_gain_features_but_not_lose_them_or_change_its_model() {
        let model = |eax, ecx| {
            Model::of(&[kvm_cpuid_entry2 { function: 1, eax, ecx, ..Default::default() }])
        };
        let saved = model(0x651, 0b011);
        assert!(model(0x652, 0b111).is_compatible_with(&saved));
        assert!(!model(0x651, 0b110).is_compatible_with(&saved));
        assert!(!model(0x661, 0b011).is_compatible_with(&saved));
    }
}

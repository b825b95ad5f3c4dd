//! The features of the host's processor that a guest is not offered.

use kvm_bindings::kvm_cpuid_entry2;

/// The parts of XSAVE that fit into the 4 KiB of a saved vCPU: x87, SSE, AVX, MPX, AVX-512 and
/// PKRU.
const XSAVE_COMPONENTS: u32 = 0b10_1111_1111;
/// The legacy area and the header, which hold the first two.
const XSAVE_BASE_BYTES: u32 = 576;
const XSAVE_LEAF: u32 = 0xd;
/// These leaves describe AMX's tiles.
const HIDDEN_LEAVES: [u32; 2] = [0x1d, 0x1e];

/// Each leaf and index of CPUID, with the bits to clear in EAX, EBX, ECX and EDX.
const HIDDEN_BITS: [(u32, u32, [u32; 4]); 9] = [
    // VMX and SVM: a nested guest's state is not saved.
    (1, 0, [0, 0, 1 << 5, 0]),
    (0x8000_0001, 0, [0, 0, 1 << 2, 0]),
    // AMX. Linux 5.17 to 6.3 offers one half of its state, which a guest faults on enabling.
    (7, 0, [0, 0, 0, 1 << 22 | 1 << 24 | 1 << 25]),
    (7, 1, [1 << 21, 0, 0, 1 << 8]),
    // CET: the shadow stack's pointer is not saved.
    (7, 0, [0, 0, 1 << 7, 1 << 20]),
    // APX, whose registers are no part of the components above.
    (7, 1, [0, 0, 0, 1 << 21]),
    // The hybrid flag, since a vCPU moves between the kinds of cores.
    (7, 0, [0, 0, 0, 1 << 15]),
    // All other components: the user's, and then the supervisor's, with XFD, which only AMX uses.
    (XSAVE_LEAF, 0, [!XSAVE_COMPONENTS, 0, 0, !0]),
    (XSAVE_LEAF, 1, [1 << 4, 0, !0, !0]),
];

fn is_listed(leaf: &kvm_cpuid_entry2) -> bool {
    match leaf.function {
        XSAVE_LEAF => XSAVE_COMPONENTS.checked_shr(leaf.index).is_some_and(|rest| rest & 1 == 1),
        other => !HIDDEN_LEAVES.contains(&other),
    }
}

/// `supported` is what KVM could offer.
pub fn offered(supported: &[kvm_cpuid_entry2]) -> Vec<kvm_cpuid_entry2> {
    let mut leaves: Vec<_> = supported.iter().copied().filter(is_listed).collect();
    let components = leaves.iter().filter(|leaf| leaf.function == XSAVE_LEAF && leaf.index > 1);
    // A component's leaf has its size and its offset.
    let xsave_bytes = components.map(|leaf| leaf.eax + leaf.ebx).fold(XSAVE_BASE_BYTES, u32::max);
    for leaf in &mut leaves {
        for (function, index, [eax, ebx, ecx, edx]) in HIDDEN_BITS {
            if (leaf.function, leaf.index) == (function, index) {
                leaf.eax &= !eax;
                leaf.ebx &= !ebx;
                leaf.ecx &= !ecx;
                leaf.edx &= !edx;
            }
        }
        if (leaf.function, leaf.index) == (XSAVE_LEAF, 0) {
            leaf.ecx = xsave_bytes;
        }
    }
    leaves
}

#[cfg(test)]
mod tests {
    use super::*;

    type Leaf = (u32, u32, [u32; 4]);

    fn filtered(table: &[Leaf]) -> Vec<Leaf> {
        let entry = |&(function, index, [eax, ebx, ecx, edx]): &Leaf| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        };
        let leaves = offered(&table.iter().map(entry).collect::<Vec<_>>());
        leaves
            .iter()
            .map(|leaf| (leaf.function, leaf.index, [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]))
            .collect()
    }

    /// AVX, AVX-512 and PKRU, where Intel's processors have them.
    const COMPONENTS: [Leaf; 5] = [
        (0xd, 2, [256, 576, 0, 0]),
        (0xd, 5, [64, 1088, 0, 0]),
        (0xd, 6, [512, 1152, 0, 0]),
        (0xd, 7, [1024, 1664, 0, 0]),
        (0xd, 9, [8, 2688, 0, 0]),
    ];

    #[test]
    fn half_of_amx_and_all_of_cet_are_taken_away_and_the_rest_stays() {
        let host = [
            (7, 0, [1, !0, !0, !0]),
            (0xd, 0, [0x2_02e7, 2816, 2816, 0]),
            (0xd, 1, [0x1f, 0, 0x1800, 0]),
            (0xd, 11, [16, 0, 1, 0]),
            (0xd, 17, [64, 2752, 2, 0]),
            (0xd, 62, [128, 832, 0, 0]),
            (0x1d, 0, [1, 0, 0, 0]),
        ];
        let guest = [
            (7, 0, [1, !0, !0x80, !0x0350_8000]),
            (0xd, 0, [0x2e7, 2816, 2696, 0]),
            (0xd, 1, [0xf, 0, 0, 0]),
        ];
        assert_eq!(
            filtered(&[&host[..], &COMPONENTS].concat()),
            [&guest[..], &COMPONENTS].concat()
        );
    }

    #[test]
    fn a_processor_without_them_loses_only_nested_virtualization() {
        let table = |vmx: u32, svm: u32| {
            [
                (1, 0, [!0, !0, !(1 << 5) | vmx, !0]),
                (0xd, 0, [7, 832, 832, 0]),
                COMPONENTS[0],
                (0x8000_0001, 0, [!0, !0, !(1 << 2) | svm, !0]),
                (0x8000_0007, 0, [0, 0, 0, 1 << 8]),
            ]
        };
        assert_eq!(filtered(&table(1 << 5, 1 << 2)), table(0, 0));
    }

    /// `host` has leaves 7 and 0xD, and `guest` those of them that change. Those of `gone` are left
    /// out.
    fn check_recorded(host: &[Leaf], guest: &[Leaf], gone: &[u32]) {
        let kept = host.iter().filter(|leaf| leaf.0 != 0xd || !gone.contains(&leaf.1));
        let changed = |leaf: &Leaf| {
            guest.iter().find(|offered| (offered.0, offered.1) == (leaf.0, leaf.1)).copied()
        };
        assert_eq!(
            filtered(host),
            kept.map(|leaf| changed(leaf).unwrap_or(*leaf)).collect::<Vec<_>>()
        );
    }

    /// As a guest of Linux 6.1 sees it, by the Firecracker project's record.
    #[test]
    fn sapphire_rapids_loses_amx() {
        let host = [
            (7, 0, [2, 0xf1bf_27eb, 0x1b41_5f4e, 0xafc1_4410]),
            (7, 1, [0x30, 0, 0, 0]),
            (0xd, 0, [0x6_02e7, 576, 11_008, 0]),
            (0xd, 1, [0x1f, 576, 0, 0]),
            (0xd, 17, [64, 2752, 2, 0]),
            (0xd, 18, [8192, 2816, 6, 0]),
        ];
        let guest = [
            (7, 0, [2, 0xf1bf_27eb, 0x1b41_5f4e, 0xac81_4410]),
            (0xd, 0, [0x2e7, 576, 2696, 0]),
            (0xd, 1, [0xf, 576, 0, 0]),
        ];
        check_recorded(&[&host[..], &COMPONENTS].concat(), &guest, &[17, 18]);
    }

    /// Genoa as a guest of Linux 6.18 sees it, by the same record. Its components lie closer than
    /// Intel's.
    #[test]
    fn zen_4_loses_its_shadow_stacks() {
        let host = [
            (7, 0, [1, 0xf1bf_07ab, 0x0041_5fce, 0x9c00_0010]),
            (7, 1, [0x20, 0, 0, 0]),
            (0xd, 0, [0x2e7, 576, 2440, 0]),
            (0xd, 1, [0xf, 576, 0x1800, 0]),
            (0xd, 2, [256, 576, 0, 0]),
            (0xd, 5, [64, 832, 0, 0]),
            (0xd, 6, [512, 896, 0, 0]),
            (0xd, 7, [1024, 1408, 0, 0]),
            (0xd, 9, [8, 2432, 0, 0]),
            (0xd, 11, [16, 0, 1, 0]),
            (0xd, 12, [24, 0, 1, 0]),
        ];
        let guest =
            [(7, 0, [1, 0xf1bf_07ab, 0x0041_5f4e, 0x9c00_0010]), (0xd, 1, [0xf, 576, 0, 0])];
        check_recorded(&host, &guest, &[11, 12]);
    }

    /// A Core i9-12900K, by the libcpuid project's record. It is of the bare processor, of which
    /// KVM offers less.
    #[test]
    fn a_hybrid_core_loses_that_flag_and_the_supervisors_state() {
        let host = [
            (7, 0, [1, 0x239c_a7eb, 0x98c0_27ac, 0xfc1c_c410]),
            (7, 1, [0x40_0810, 0, 0, 0]),
            (0xd, 0, [0x207, 832, 2696, 0]),
            (0xd, 1, [0xf, 976, 0x1_9900, 0]),
            (0xd, 2, [256, 576, 0, 0]),
            (0xd, 8, [128, 0, 1, 0]),
            (0xd, 9, [8, 2688, 0, 0]),
            (0xd, 11, [16, 0, 1, 0]),
            (0xd, 12, [24, 0, 1, 0]),
            (0xd, 15, [808, 0, 1, 0]),
            (0xd, 16, [8, 0, 1, 0]),
        ];
        let guest =
            [(7, 0, [1, 0x239c_a7eb, 0x98c0_272c, 0xfc0c_4410]), (0xd, 1, [0xf, 976, 0, 0])];
        check_recorded(&host, &guest, &[8, 11, 12, 15, 16]);
    }
}

//! A driver that writes nonsense may break its own device, but not the host.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use slipway_vmm::virtio::{BAR_BYTES, Balloon, Entropy, Fs, Net, Vsock};
use vm_memory::{Bytes, GuestAddress};

use crate::block;
use crate::driver::{Driver, EVENT_IDX, MEMORY_BYTES};

/// Mostly plausible, so that it gets past the first checks.
fn descriptor() -> impl Strategy<Value = [u64; 2]> {
    let address = prop_oneof![4 => 0x1_0000..0x4_0000_u64, 1 => MEMORY_BYTES - 64..MEMORY_BYTES + 64, 1 => any::<u64>()];
    let length = prop_oneof![4 => 0..2048_u32, 1 => any::<u32>()];
    (address, length, 0..8_u64, 0..20_u64).prop_map(|(address, length, flags, next)| {
        [address, u64::from(length) | flags << 32 | next << 48]
    })
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]
    #[test]
    fn every_device_survives_and_resets(
        kind in 0..6,
        descriptors in vec(descriptor(), 16),
        heads in vec(0..20_u16, 8),
        available in prop_oneof![0..9_u16, any::<u16>()],
        writes in vec((prop_oneof![0..0x40_u32, 0..BAR_BYTES], vec(any::<u8>(), 0..9)), 0..30),
    ) {
        let (disk, directory) = (block::disk(), tempfile::tempdir().unwrap());
        let vsock = slipway_vmm::Vsock { socket: directory.path().join("s"), guest_port: 1 };
        let mut driver = match kind {
            0 => Driver::start(block::open(&disk, false), EVENT_IDX),
            1 => Driver::start(Net::new(Default::default()), EVENT_IDX),
            2 => Driver::start(Vsock::listen(&vsock).unwrap(), EVENT_IDX),
            3 => Driver::start(Balloon, EVENT_IDX),
            4 => Driver::start(Fs::open(&slipway_share::Config {
                tag: "tag".into(),
                root: directory.path().into(),
                access: slipway_share::Access::Writable,
                exceptions: Vec::new(),
                owner: (0, 0),
                changes_socket: vsock.socket,
            }).unwrap(), EVENT_IDX),
            _ => Driver::start(Entropy, EVENT_IDX),
        };
        for queue in 0..driver.get(0x12, 2) as usize {
            let base = driver.ring_base(queue);
            for (index, descriptor) in (0..).zip(&descriptors) {
                driver.memory.write_obj(*descriptor, GuestAddress(base + 16 * index)).unwrap();
            }
            for (index, word) in (0..).zip([0, available].iter().chain(&heads)) {
                driver.memory.write_obj(*word, GuestAddress(base + 0x4000 + 2 * index)).unwrap();
            }
            driver.kick(queue);
        }
        // A device that starts looks at its queues at once, and saving waits for it.
        let state = driver.pci.save();
        driver.pci.restore(state).unwrap();
        for (offset, data) in writes {
            driver.pci.write_bar(offset as usize, &data);
            driver.pci.read_bar(offset as usize, &mut data.clone());
            driver.pci.write_config(offset as usize % 300, &data);
        }
        driver.set(0x14, 0, 1);
        prop_assert_eq!(driver.get(0x14, 1), 0);
        prop_assert_eq!(disk.as_file().metadata().unwrap().len(), 4096 * 512);
    }
}

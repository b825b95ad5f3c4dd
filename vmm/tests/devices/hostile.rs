//! A driver that writes nonsense may break its own device, but not the host.

use std::path::PathBuf;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use slipway_vmm::virtio::{BAR_BYTES, Balloon, Device, Entropy, Fs, Net, Vsock};
use vm_memory::{Bytes, GuestAddress};

use crate::block;
use crate::driver::{Driver, EVENT_IDX, MEMORY_BYTES};

pub const KINDS: [&str; 6] = ["block", "vsock", "net", "fs", "balloon", "entropy"];

/// All that the devices have of the host. It has no network.
pub struct Host {
    disk: tempfile::NamedTempFile,
    directory: tempfile::TempDir,
}

impl Host {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("share")).unwrap();
        Self { disk: block::disk(), directory }
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("socket")
    }

    pub fn device(&self, kind: &str) -> Box<dyn Device> {
        let network =
            slipway_net::Config { egress: slipway_net::EgressPolicy::Closed, ..Default::default() };
        let vsock = slipway_vmm::Vsock { socket: self.socket(), guest_port: 1024 };
        let share = slipway_share::Config::new(
            "tag",
            self.directory.path().join("share"),
            slipway_share::Access::Writable,
            self.socket(),
        );
        match kind {
            "block" => Box::new(block::open(&self.disk, false)),
            "block without io_uring" => Box::new(block::open(&self.disk, false).without_io_uring()),
            "vsock" => Box::new(Vsock::listen(&vsock).unwrap()),
            "net" => Box::new(Net::new(network).unwrap()),
            "fs" => Box::new(Fs::open(&share).unwrap()),
            "balloon" => Box::new(Balloon),
            _ => Box::new(Entropy),
        }
    }

    pub fn reset_and_check(&self, driver: &mut Driver) {
        driver.set(0x14, 0, 1);
        assert_eq!(driver.get(0x14, 1), 0);
        assert_eq!(self.disk.as_file().metadata().unwrap().len(), 4096 * 512);
    }
}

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
        kind in 0..KINDS.len(),
        descriptors in vec(descriptor(), 16),
        heads in vec(0..20_u16, 8),
        available in prop_oneof![0..9_u16, any::<u16>()],
        writes in vec((prop_oneof![0..0x40_u32, 0..BAR_BYTES], vec(any::<u8>(), 0..9)), 0..30),
    ) {
let host = Host::new();
let kind = KINDS[kind];
        let mut driver = Driver::start_boxed(host.device(kind), EVENT_IDX);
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
        driver.pci.resume();
        for (offset, data) in writes {
            driver.pci.write_bar(offset as usize, &data);
            driver.pci.read_bar(offset as usize, &mut data.clone());
            driver.pci.write_config(offset as usize % 300, &data);
        }
        host.reset_and_check(&mut driver);
    }
}

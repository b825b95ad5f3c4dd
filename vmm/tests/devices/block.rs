use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use slipway_vmm::virtio::Block;
use slipway_vmm::{Disk, disk};
use tempfile::NamedTempFile;

use crate::driver::{Buffer, Driver, EVENT_IDX, MEMORY_BYTES};

const FEATURES: u64 = EVENT_IDX | 1 << 9;
const SECTORS: u64 = 4096;
const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 4;
const DISCARD: u64 = 11;

pub fn disk() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(SECTORS * 512).unwrap();
    file
}

pub fn open(file: &NamedTempFile, read_only: bool) -> Block {
    Block::open(&Disk { path: file.path().into(), read_only }).unwrap()
}

fn submit(driver: &mut Driver, kind: u64, sector: u64, data: &[Buffer]) {
    let header = driver.bytes([kind, sector].map(u64::to_le_bytes).as_flattened());
    let status = (driver.bytes(&[0xff]).0, 1, true);
    driver.submit(0, &[&[header], data, &[status]].concat());
}

fn next_status(driver: &mut Driver) -> u8 {
    let (chain, _) = driver.wait(0);
    driver.read(*chain.last().unwrap())[0]
}

fn request(driver: &mut Driver, kind: u64, sector: u64, data: &[Buffer]) -> u8 {
    submit(driver, kind, sector, data);
    next_status(driver)
}

fn with_each_engine(test: impl Fn(&mut Driver, &NamedTempFile)) {
    for engine in [std::convert::identity, Block::without_io_uring] {
        let file = disk();
        test(&mut Driver::start(engine(open(&file, false)), FEATURES), &file);
    }
}

#[test]
fn scattered_writes_are_flushed_and_read_back() {
    with_each_engine(|driver, file| {
        assert_eq!(driver.device_config(), SECTORS);
        let pieces = [driver.bytes(&[1; 100]), driver.bytes(&[2; 924])];
        assert_eq!(request(driver, WRITE, 3, &pieces), 0);
        assert_eq!(request(driver, FLUSH, 0, &[]), 0);
        let expected = [&[1; 100][..], &[2; 924]].concat();
        assert_eq!(fs::read(file).unwrap()[3 * 512..5 * 512], expected);

        let space = driver.space(1024);
        assert_eq!(request(driver, READ, 3, &[space]), 0);
        assert_eq!(driver.read(space), expected);
    });
}

#[test]
fn many_requests_at_once_all_complete() {
    with_each_engine(|driver, file| {
        for round in 0..10 {
            for sector in round * 80..round * 80 + 80 {
                let data = driver.bytes(&[sector as u8; 512]);
                submit(driver, WRITE, sector, &[data]);
            }
            assert!((0..80).all(|_| next_status(driver) == 0));
        }
        assert!(
            fs::read(file)
                .unwrap()
                .chunks(512)
                .take(800)
                .enumerate()
                .all(|(sector, bytes)| bytes == [sector as u8; 512])
        );
    });
}

#[test]
fn a_discard_gives_the_space_back() {
    with_each_engine(|driver, file| {
        let data = driver.bytes(&vec![7; 1 << 20]);
        let range = driver.bytes([8_u64, 2040].map(u64::to_le_bytes).as_flattened());
        assert_eq!(request(driver, WRITE, 0, &[data]), 0);
        assert_eq!(request(driver, DISCARD, 0, &[range]), 0);
        assert!(file.as_file().metadata().unwrap().blocks() < 256);
        assert_eq!(fs::read(file).unwrap().iter().position(|byte| *byte == 0), Some(4096));
    });
}

#[test]
fn what_lies_outside_the_disk_or_the_memory_is_refused() {
    with_each_engine(|driver, file| {
        let data = driver.bytes(&[9; 1024]);
        let odd = driver.bytes(&[9; 100]);
        for (sector, data) in [(SECTORS - 1, data), (u64::MAX, data), (1 << 55, data), (0, odd)] {
            assert_eq!(request(driver, WRITE, sector, &[data]), 1);
        }
        assert_eq!(request(driver, 99, 0, &[]), 2);
        assert_eq!(request(driver, WRITE, 0, &[(MEMORY_BYTES - 512, 1024, false)]), 0xff);
        assert_eq!(fs::read(file).unwrap(), vec![0; SECTORS as usize * 512]);
    });
}

#[test]
fn a_read_only_disk_is_shared_and_a_writable_one_is_not() {
    let file = disk();
    let mut driver = Driver::start(open(&file, true), FEATURES);
    let _second = open(&file, true);
    let data = driver.bytes(&[9; 512]);
    assert_eq!(request(&mut driver, WRITE, 0, &[data]), 1);
    let writer = Block::open(&Disk { path: file.path().into(), read_only: false });
    assert!(writer.err().unwrap().to_string().contains("another machine"));
}

#[test]
fn a_saved_device_goes_on_where_it_stopped() {
    let before = disk();
    let after = disk();
    let mut driver = Driver::start(open(&before, false), FEATURES);
    let data = driver.bytes(&[5; 512]);
    let space = driver.space(512);
    assert_eq!(request(&mut driver, WRITE, 1, &[data]), 0);
    driver.migrate(|| {
        fs::copy(&before, &after).unwrap();
        Box::new(open(&after, false))
    });
    assert_eq!(request(&mut driver, READ, 1, &[space]), 0);
    assert_eq!(driver.read(space), [5; 512]);
}

/// Sectors, each filled with one byte.
fn sectors(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap().chunks(512).map(|sector| sector[0]).collect()
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]
    /// Each step writes, and then flushes, or flushes and opens the disk anew, or does neither.
    #[test]
    fn layers_read_like_one_file_and_never_change_their_base(
        steps in vec((0..SECTORS + 200, 1..300_u64, 1..=255_u8, 0..4), 1..12),
        uses_threads: bool,
    ) {
        let root = tempfile::tempdir().unwrap();
        let [base, layers, flat] = ["base", "layers", "flat"].map(|name| root.path().join(name));
        let original: Vec<u8> = (0..SECTORS).map(|sector| sector as u8).collect();
        fs::write(&base, original.iter().flat_map(|byte| [*byte; 512]).collect::<Vec<_>>()).unwrap();
        fs::create_dir(&layers).unwrap();
        disk::layer_over(&base, &layers).unwrap();
let mut model = original.clone();
let grown = SECTORS + 512;
        model.resize(grown as usize, 0);
        fs::File::options().write(true).open(disk::written_file(&layers)).unwrap().set_len(grown * 512).unwrap();
        let start = || {
            let device = Block::open(&Disk { path: layers.clone(), read_only: false }).unwrap();
            Driver::start(if uses_threads { device.without_io_uring() } else { device }, FEATURES)
        };

        let mut driver = start();
        for (first, count, byte, then) in steps {
            let data = driver.bytes(&vec![byte; count as usize * 512]);
            prop_assert_eq!(request(&mut driver, WRITE, first, &[data]), 0);
            model[first as usize..][..count as usize].fill(byte);
            if then < 2 {
                prop_assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);
            }
            if then == 0 {
                drop(driver);
                driver = start();
            }
            let space = driver.space(grown as usize * 512);
            prop_assert_eq!(request(&mut driver, READ, 0, &[space]), 0);
            prop_assert!(driver.read(space).chunks(512).zip(&model).all(|(own, byte)| own == [*byte; 512]));
        }
        prop_assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);
        disk::copy(&layers, &flat).unwrap();
        prop_assert!(sectors(&flat) == model && sectors(&base) == original);
    }
}

use std::fs;
use std::os::unix::fs::MetadataExt;

use slipway_vmm::Disk;
use slipway_vmm::virtio::Block;
use tempfile::NamedTempFile;

use crate::driver::{Buffer, Driver, EVENT_IDX, MEMORY_BYTES};

pub const FEATURES: u64 = EVENT_IDX | 1 << 9;
const SECTORS: u64 = 4096;
pub const READ: u64 = 0;
pub const WRITE: u64 = 1;
pub const FLUSH: u64 = 4;
pub const DISCARD: u64 = 11;
pub const WRITE_ZEROES: u64 = 13;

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

pub fn request(driver: &mut Driver, kind: u64, sector: u64, data: &[Buffer]) -> u8 {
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
fn a_discard_or_a_write_of_zeros_gives_the_space_back() {
    const UNMAP: u64 = 1 << 32;
    with_each_engine(|driver, file| {
        let data = driver.bytes(&vec![7; 1 << 20]);
        let mut range =
            |flags: u64| driver.bytes([8, 2040 | flags].map(u64::to_le_bytes).as_flattened());
        let [plain, unmapping, unknown] = [0, UNMAP, UNMAP << 1].map(&mut range);
        for (kind, range) in [(DISCARD, plain), (WRITE_ZEROES, plain), (WRITE_ZEROES, unmapping)] {
            assert_eq!(request(driver, WRITE, 0, &[data]), 0);
            assert_eq!(request(driver, kind, 0, &[range]), 0);
            assert!(file.as_file().metadata().unwrap().blocks() < 256);
            assert_eq!(fs::read(file).unwrap().iter().position(|byte| *byte == 0), Some(4096));
        }
        assert_eq!(request(driver, DISCARD, 0, &[unmapping]), 2);
        assert_eq!(request(driver, WRITE_ZEROES, 0, &[unknown]), 2);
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

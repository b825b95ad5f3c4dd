//! A disk of layers, beside a list of the one byte that fills each sector.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use slipway_vmm::Disk;
use slipway_vmm::disk::{self, Merge};
use slipway_vmm::virtio::Block;

use crate::block::{FEATURES, FLUSH, READ, WRITE, WRITE_ZEROES, request};
use crate::driver::Driver;

const SECTORS: usize = 512;

fn sectors(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap().chunks(512).map(|sector| sector[0]).collect()
}

fn flattened(disk: &Path) -> Vec<u8> {
    let scratch = tempfile::tempdir().unwrap();
    disk::copy(disk, &scratch.path().join("flat")).unwrap();
    sectors(&scratch.path().join("flat"))
}

fn sealed(disk: &Path, root: &Path) -> PathBuf {
    let directory = tempfile::tempdir_in(root).unwrap().keep();
    disk::layer_over(disk, &directory).unwrap();
    directory
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]
    /// Each step writes or zeroes some sectors, and then does one of the things that can happen to
    /// a disk.
    #[test]
    fn layers_read_like_one_file_whatever_is_sealed_grown_or_merged(
        steps in vec((any::<usize>(), 1..200_usize, prop_oneof![Just(0), any::<u8>()], 0..9_usize), 1..16),
        uses_threads: bool,
    ) {
        let root = tempfile::tempdir().unwrap();
        let base = root.path().join("base");
        let mut model: Vec<u8> = (0..SECTORS).map(|sector| sector as u8).collect();
        fs::write(&base, model.iter().flat_map(|byte| [*byte; 512]).collect::<Vec<_>>()).unwrap();
        let mut kept = Some((base.clone(), model.clone()));
        let mut path = sealed(&base, root.path());
        let start = |path: &Path| {
            let device = Block::open(&Disk { path: path.into(), read_only: false }).unwrap();
            Driver::start(if uses_threads { device.without_io_uring() } else { device }, FEATURES)
        };

        let mut driver = start(&path);
        for (place, count, byte, then) in steps {
            let first = place % (model.len() - count);
            let status = if byte == 0 {
                let range = driver.bytes([first, count].map(usize::to_le_bytes).as_flattened());
                request(&mut driver, WRITE_ZEROES, 0, &[range])
            } else {
                let data = driver.bytes(&vec![byte; count * 512]);
                request(&mut driver, WRITE, first as u64, &[data])
            };
            prop_assert_eq!(status, 0);
            model[first..][..count].fill(byte);
            let layers = disk::layers(&path).unwrap();
            match then {
                0 | 1 => {
                    prop_assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);
                    drop(driver);
                    model.resize(model.len() + then * count, 0);
                    let top = fs::File::options().write(true).open(disk::written_file(&path)).unwrap();
                    top.set_len(model.len() as u64 * 512).unwrap();
                    driver = start(&path);
                }
                2..=4 => driver.replace_disk(|| {
                    kept = Some((path.clone(), model.clone()));
                    path = sealed(&path, root.path());
                    disk::open_files(&path, true).unwrap()
                }),
                // The guest goes on with the files that it has. One merge in three ends halfway.
                5..=7 if layers.len() > 2 => {
                    let [lower, upper, ..] = &layers[place % (layers.len() - 2)..] else { unreachable!() };
                    let outcome = Merge::open(lower, upper).unwrap().run(|_| then != 5);
                    prop_assert_eq!(outcome.is_ok(), then != 5);
                    outcome.iter().for_each(|()| upper.remove().unwrap());
                    kept = None;
                }
                _ => {}
            }
            let space = driver.space(model.len() * 512);
            prop_assert_eq!(request(&mut driver, READ, 0, &[space]), 0);
            prop_assert!(driver.read(space).chunks(512).zip(&model).all(|(sector, byte)| sector == [*byte; 512]));
            prop_assert!(kept.iter().all(|(disk, contents)| flattened(disk) == *contents));
        }
        prop_assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);
        prop_assert!(flattened(&path) == model);
    }
}

#[test]
fn a_merge_frees_what_the_guest_has_discarded() {
    use std::os::unix::fs::MetadataExt;

    let root = tempfile::tempdir().unwrap();
    let base = root.path().join("base");
    fs::write(&base, vec![1; 1 << 20]).unwrap();
    let path = sealed(&base, root.path());
    let mut driver = Driver::start(
        Block::open(&Disk { path: path.clone(), read_only: false }).unwrap(),
        FEATURES,
    );
    let range = driver.bytes([8_u64, 2040].map(u64::to_le_bytes).as_flattened());
    assert_eq!(request(&mut driver, crate::block::DISCARD, 0, &[range]), 0);
    assert_eq!(request(&mut driver, FLUSH, 0, &[]), 0);
    let layers = disk::layers(&path).unwrap();
    Merge::open(&layers[0], &layers[1]).unwrap().run(|_| true).unwrap();
    assert!(fs::metadata(&base).unwrap().blocks() < 256);
    assert_eq!(sectors(&base)[7..9], [1, 0]);
}

//! Tests that give damaged and oversized archives to each reader of packages and bundles.

use std::fs;
use std::io::{self, Write};

use slipway_fuzzing::fields;
use tar::EntryType;

use crate::cpio::Initramfs;
use crate::debian::deb;
use crate::kernel::Kernel;
use crate::unpacking::Bounded;
use crate::{Architecture, Cache, Mirrors, Silent, bundle};

fn tar(files: &[(&str, EntryType, &[u8])]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, kind, contents) in files {
        let mut header = crate::archive::header(*kind, 0o644, contents.len() as u64);
        header.set_link_name("target").unwrap();
        tar.append_data(&mut header, path, *contents).unwrap();
    }
    tar.into_inner().unwrap()
}

fn package(member: &str, bytes: &[u8]) -> Vec<u8> {
    let mut package = ar::Builder::new(Vec::new());
    package.append(&ar::Header::new(member.into(), bytes.len() as u64), bytes).unwrap();
    package.into_inner().unwrap()
}

/// Repairs the tar headers' checksums, which a fuzzer would never guess.
fn with_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..262] == *b"ustar") {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

#[test]
fn what_is_too_large_or_too_deep_is_refused() {
    let error = io::copy(&mut Bounded::new(io::repeat(0)), &mut io::sink()).unwrap_err();
    assert!(error.to_string().contains("limit of 1 GiB"));

    let mut file = tempfile::NamedTempFile::new().unwrap();
    let deep = tar(&[(&format!("{}a", "a/".repeat(100_000)), EntryType::Regular, b"")]);
    file.write_all(&package("data.tar", &deep)).unwrap();
    let error = Initramfs::new(io::sink()).package(file.path()).unwrap_err();
    assert!(format!("{error:#}").contains("a path of more than"));

    let module_tree = [("/a.ko".into(), b"depends=a".to_vec())].into();
    let error = Kernel { bz_image: Vec::new(), module_tree }.modules(&["a"]).unwrap_err();
    assert!(error.to_string().contains("needs itself"));
}

#[test]
fn a_damaged_package_is_refused() {
    let whole = package("debian-binary", b"2.0");
    let named = |name: &str| [&whole[..8], format!("{name:16}").as_bytes(), &whole[24..]].concat();
    let read = |bytes: &[u8]| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        deb::decompress(file.path()).map_err(|error| error.root_cause().to_string())
    };
    let twice = [&named("debian-binary/"), &whole[8..]].concat();
    assert_eq!(read(&twice).unwrap().len(), twice.len());
    for long_name in ["/999999", "//", "#1/9999999999999"] {
        assert_eq!(read(&named(long_name)).unwrap_err(), "a member has a damaged header");
    }
    assert_eq!(read(&whole[..69]).unwrap_err(), "it is cut short");
    assert_eq!(read(b"<html>").unwrap_err(), "it is not a Debian package");
}

/// The first byte says whether the rest is a package, the tar archive in one, or a bundle's.
#[test]
fn fuzz_archives() {
    let mut kernel = vec![0; 0x250];
    (kernel[0x248], kernel[0x24c]) = (0x50, 13);
    kernel.extend(zstd::encode_all(&b"code"[..], 0).unwrap());
    let files = tar(&[
        ("usr/lib", EntryType::Directory, b""),
        ("usr/lib/modules/a.ko", EntryType::Regular, b"\0depends=b\0"),
        (
            "usr/lib/modules/b.ko.xz",
            EntryType::Regular,
            &liblzma::encode_all(&b"b"[..], 0).unwrap(),
        ),
        ("boot/vmlinuz-1", EntryType::Regular, &kernel),
        (&"long/link".repeat(12), EntryType::Symlink, b""),
        ("hard", EntryType::Link, b""),
    ]);
    let manifest = serde_json::json!({
        "format": 1,
        "architecture": Architecture::HOST.to_string(),
        "slipway": "1",
        "images": { "guest-1": { "a": crate::digest::of_file("/dev/null".as_ref()).unwrap() } },
    });
    let images = tar(&[
        ("manifest.json", EntryType::Regular, manifest.to_string().as_bytes()),
        ("guest-1/a", EntryType::Regular, b""),
    ]);
    let seeds = [
        (0, package("data.tar.xz", &liblzma::encode_all(&files[..], 0).unwrap())),
        (0, package("data.tar.zst", &zstd::encode_all(&files[..], 0).unwrap())),
        (1, files),
        (2, images),
    ];
    slipway_fuzzing::run(&seeds.map(|(kind, bytes)| [vec![kind], bytes].concat()), |input| {
        let ([kind], bytes) = fields(input);
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("file");
        let contents = match kind % 3 {
            0 => bytes.into(),
            1 => package("data.tar", &with_checksums(bytes)),
            _ => zstd::encode_all(&with_checksums(bytes)[..], -5).unwrap(),
        };
        fs::write(&file, contents).unwrap();
        if kind % 3 == 2 {
            let cache = Cache::new(root.path().join("cache"), Mirrors::default());
            let _ = bundle::import(&file, None, &cache, &Silent);
        } else {
            let mut kernel = Kernel { bz_image: Vec::new(), module_tree: Default::default() };
            let _ = (Initramfs::new(io::sink()).package(&file), deb::decompress(&file));
            let _ = (kernel.add_package(&file), kernel.uncompressed(), kernel.modules(&["a"]));
        }
        for entry in fs::read_dir(&root).unwrap().flatten() {
            assert!(entry.file_name() == "file" || entry.file_name() == "cache");
        }
    });
}

//! Built images in one file, for a host that cannot or need not build them.
//!
//! It is a tar archive packed with zstd: a manifest, and then each image's files in its order.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::archive::header;
use crate::{Architecture, Cache, Progress, digest};

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const MAX_MANIFEST_BYTES: u64 = 1 << 20;
const MAX_FILE_BYTES: u64 = 16 << 30;
const DAMAGED: &str = "it is damaged, or not from `slipway image export`; get it again";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    architecture: String,
    /// The version of Slipway that wrote the bundle.
    pub slipway: String,
    /// The SHA-256 of each file, by the image's name in the cache and then by file name.
    pub images: BTreeMap<String, BTreeMap<String, String>>,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Writes the cache's directories `images` to `bundle` atomically. Returns the bundle's SHA-256.
pub fn export(images: &[PathBuf], bundle: &Path, progress: &dyn Progress) -> Result<String> {
    progress.step("Packing the images");
    let images: BTreeMap<String, &PathBuf> =
        images.iter().map(|path| (name_of(path), path)).collect();
    let mut manifest = Manifest {
        format: FORMAT,
        architecture: Architecture::HOST.to_string(),
        slipway: env!("CARGO_PKG_VERSION").into(),
        images: BTreeMap::new(),
    };
    for (name, directory) in &images {
        for file in fs::read_dir(directory)? {
            let file = file?.path();
            manifest
                .images
                .entry(name.clone())
                .or_default()
                .insert(name_of(&file), digest::of_file(&file)?);
        }
    }
    let partial = tempfile::Builder::new()
        .make_in(std::path::absolute(bundle)?.with_file_name(""), |path| File::create_new(path))?;
    let mut archive = tar::Builder::new(zstd::Encoder::new(partial.as_file(), 0)?);
    let mut add = |path: &str, size: u64, contents: &mut dyn Read| {
        archive.append_data(&mut header(tar::EntryType::Regular, 0o644, size), path, contents)
    };
    let text = serde_json::to_vec(&manifest)?;
    add(MANIFEST, text.len() as u64, &mut text.as_slice())?;
    for (image, files) in &manifest.images {
        for name in files.keys() {
            let mut file = File::open(images[image].join(name))?;
            add(&format!("{image}/{name}"), file.metadata()?.len(), &mut file)?;
        }
    }
    archive.into_inner()?.finish()?.sync_all()?;
    partial.persist(bundle).map_err(|failure| failure.error)?;
    Ok(digest::of_file(bundle)?)
}

impl Manifest {
    fn read(text: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(text).context(DAMAGED)?;
        let format = value["format"].as_u64().context(DAMAGED)?;
        ensure!(
            format <= FORMAT.into(),
            "it has format {format}, from a newer Slipway; upgrade Slipway"
        );
        let manifest: Self = serde_json::from_value(value).context(DAMAGED)?;
        let theirs = &manifest.architecture;
        let ours = Architecture::HOST.to_string();
        ensure!(*theirs == ours, "it is for {theirs}; get the one for {ours}");

        let is_plain = |name: &String| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        // The cache also holds programs that the host runs, and a bundle may bring none of those.
        let is_an_image = |name: &String| name.starts_with("guest-") || name.starts_with("node-");
        let mut images = manifest.images.iter();
        ensure!(
            images.all(|(name, files)| is_an_image(name)
                && is_plain(name)
                && files.keys().all(is_plain)),
            DAMAGED
        );
        Ok(manifest)
    }
}

/// Adds the images of `bundle` that the cache lacks, each one atomically.
pub fn import(
    bundle: &Path,
    sha256: Option<&str>,
    cache: &Cache,
    progress: &dyn Progress,
) -> Result<Manifest> {
    progress.step("Unpacking the images");
    if let Some(expected) = sha256 {
        let actual = digest::of_file(bundle)?;
        ensure!(actual == expected, "its SHA-256 is {actual}, not {expected}; get it again");
    }
    let mut archive = tar::Archive::new(zstd::Decoder::new(File::open(bundle)?)?);
    // Entries are read raw, so that no long-name record is loaded into memory.
    let mut entries = archive.entries().context(DAMAGED)?.raw(true);
    let mut next = |limit: u64| {
        let entry = entries.next().context(DAMAGED)?.context(DAMAGED)?;
        ensure!(entry.size() <= limit, DAMAGED);
        Ok(entry)
    };
    let mut text = Vec::new();
    next(MAX_MANIFEST_BYTES)?.read_to_end(&mut text).context(DAMAGED)?;
    let manifest = Manifest::read(&text)?;
    for (image, files) in &manifest.images {
        let mut unread = files.iter();
        cache.entry(image, progress, |directory| {
            unread.try_for_each(|(name, expected)| {
                let path = directory.join(name);
                match io::copy(&mut next(MAX_FILE_BYTES)?, &mut File::create(&path)?) {
                    Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
                    copied => {
                        ensure!(copied.is_ok() && digest::of_file(&path)? == *expected, DAMAGED)
                    }
                }
                Ok(())
            })
        })?;
        unread.try_for_each(|_| next(MAX_FILE_BYTES).map(drop))?;
    }
    Ok(manifest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Mirrors, Silent};

    fn bundle_of(root: &Path, names: &[&str]) -> (PathBuf, String) {
        let cache = Cache::new(root.join("from"), Mirrors::default());
        let fill = |name: &&str| {
            cache.entry(name, &Silent, |image| {
                Ok(["a", "b"]
                    .iter()
                    .try_for_each(|file| fs::write(image.join(file), format!("{name}{file}")))?)
            })
        };
        let images = names.iter().map(fill).collect::<Result<Vec<_>>>().unwrap();
        (root.join("bundle"), export(&images, &root.join("bundle"), &Silent).unwrap())
    }

    #[test]
    fn images_arrive_whole_beside_those_that_are_there() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path().join("to"), Mirrors::default());
        for names in [&["guest-1"][..], &["node-2", "guest-1"]] {
            let (bundle, sha256) = bundle_of(root.path(), names);
            assert_eq!(
                import(&bundle, Some(&sha256), &cache, &Silent).unwrap().images.len(),
                names.len()
            );
        }
        assert_eq!(fs::read(root.path().join("to/images/node-2/b")).unwrap(), b"node-2b");
    }

    #[test]
    fn a_bad_bundle_is_named_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path().join("to"), Mirrors::default());
        let (bundle, _) = bundle_of(root.path(), &["guest-1"]);
        let tar = zstd::decode_all(File::open(&bundle).unwrap()).unwrap();
        let altered = |from: &str, to: &str| {
            let at = tar.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
            zstd::encode_all(&[&tar[..at], to.as_bytes(), &tar[at + to.len()..]].concat()[..], 0)
                .unwrap()
        };
        for (bytes, words) in [
            (altered("guest-1b", "guest-1c"), DAMAGED),
            (altered("guest-1", "../../x"), DAMAGED),
            (altered("guest-1", "vz-help"), DAMAGED),
            (altered("\"format\":1", "\"format\":9"), "newer Slipway"),
            (altered(&Architecture::HOST.to_string(), "s390x"), "for s390x"),
            (zstd::encode_all(&tar[..2048], 0).unwrap(), DAMAGED),
            (b"<html>".to_vec(), DAMAGED),
        ] {
            fs::write(&bundle, bytes).unwrap();
            let error = format!("{:#}", import(&bundle, None, &cache, &Silent).err().unwrap());
            assert!(error.contains(words), "{error}");
            assert_eq!(fs::read_dir(root.path().join("to/images")).map_or(0, Iterator::count), 0);
        }
        assert!(
            import(&bundle, Some("0"), &cache, &Silent)
                .err()
                .unwrap()
                .to_string()
                .contains("SHA-256")
        );
    }
}

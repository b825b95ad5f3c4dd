//! Asks the guest what a run has changed in one output. The guest may lie, so the answer only
//! selects among paths that the host has found itself, and among the guest's own files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::below;
use crate::integrations::ssh;
use crate::store::sandbox::upper_directory;
use crate::store::{Machine, Record};

const SCRIPT: &str = include_str!("changes.sh");
/// The script gives the output this name in its archive.
const ITEM: &str = "item";
const MAX_LISTING_BYTES: u64 = 512 << 20;
/// The pax record of a directory that was renamed. Its files stay in the lower layer.
const RENAMED: &[u8] = b"SCHILY.xattr.trusted.overlay.redirect";

/// Its methods take paths that are relative to the output.
pub struct Changes {
    /// The output's path in the guest.
    source: PathBuf,
    /// The guest's output is not an overlay of its destination, so it replaces all of it.
    is_replacement: bool,
    /// Every path in the guest's output, each with whether it is a directory.
    present: BTreeMap<PathBuf, bool>,
    /// The paths in the overlay's upper directory, each with its ctime. This field and the
    /// following ones hold absolute paths.
    upper: BTreeMap<PathBuf, f64>,
    renamed: BTreeSet<PathBuf>,
    /// Each cache hides the host's files at its path.
    caches: Vec<PathBuf>,
}

async fn run_script(
    machine: &Machine,
    action: &str,
    source: &Path,
    input: Option<File>,
) -> Result<File> {
    let mut output = tempfile::tempfile_in(&machine.directory)?;
    let (source, upper) = (source.to_string_lossy(), upper_directory());
    let argv: [&str; 8] = ["sudo", "bash", "-c", SCRIPT, "changes", action, &source, &upper];
    ssh::transfer(machine, &argv.map(String::from), input, Some(output.try_clone()?)).await?;
    output.rewind()?;
    Ok(output)
}

/// Reads records up to an empty one. A truncated list must not be mistaken for deletions.
fn read_list(listing: &mut impl BufRead) -> Result<Vec<Vec<u8>>> {
    let mut records = Vec::new();
    loop {
        let mut record = Vec::new();
        listing.read_until(0, &mut record)?;
        ensure!(record.pop() == Some(0), "it is incomplete or too long; name a smaller output");
        if record.is_empty() {
            return Ok(records);
        }
        records.push(record);
    }
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Changes {
    /// `is_elsewhere` says that the output does not go to the working directory, but to a shard's.
    pub async fn ask(
        machine: &Machine,
        record: &Record,
        source: &Path,
        is_elsewhere: bool,
    ) -> Result<Self> {
        let listing = run_script(machine, "list", source, None).await?;
        let listing = BufReader::new(listing.take(MAX_LISTING_BYTES));
        let mut changes = Self::parse(listing, &record.isolation.directory, source)
            .context("cannot read the guest's list of changes")?;
        changes.is_replacement |= is_elsewhere;
        changes.caches.clone_from(&record.spec.caches);
        Ok(changes)
    }

    fn parse(mut listing: impl BufRead, directory: &Path, source: &Path) -> Result<Self> {
        let real_path = read_list(&mut listing)?.concat();
        let mut changes = Self {
            source: source.into(),
            // The script has followed a symbolic link.
            is_replacement: path_of(&real_path) != source,
            present: BTreeMap::new(),
            upper: BTreeMap::new(),
            renamed: BTreeSet::new(),
            caches: Vec::new(),
        };
        for record in read_list(&mut listing)? {
            changes.present.insert(path_of(&record[1..]).into(), record[0] == b'd');
        }
        for record in read_list(&mut listing)? {
            let space =
                record.iter().position(|byte| *byte == b' ').context("a time is missing")?;
            let changed = str::from_utf8(&record[..space])?.parse()?;
            changes.upper.insert(below(directory, path_of(&record[space + 1..])), changed);
        }
        let mut directories = tar::Archive::new(listing);
        for entry in directories.entries()? {
            let mut entry = entry?;
            let is_renamed = entry.pax_extensions()?.is_some_and(|records| {
                records.flatten().any(|record| record.key_bytes() == RENAMED)
            });
            if is_renamed {
                changes.renamed.insert(below(directory, &entry.path()?));
            }
        }
        Ok(changes)
    }

    /// `None` if the guest does not have the output.
    pub fn is_directory(&self) -> Option<bool> {
        self.present.get(Path::new("")).copied()
    }

    pub fn has(&self, relative: &Path) -> bool {
        self.present.contains_key(relative)
    }

    fn is_in_a_cache(&self, path: &Path) -> bool {
        self.caches.iter().any(|cache| path.starts_with(cache))
    }

    fn is_written(&self, relative: &Path) -> bool {
        let path = below(&self.source, relative);
        self.is_replacement
            || self.upper.contains_key(&path)
            || path.ancestors().any(|directory| self.renamed.contains(directory))
            || self.is_in_a_cache(&path)
    }

    /// When `provision` wrote the file, if the run has left it alone since `at_start`.
    pub fn prepared_at(&self, relative: &Path, at_start: &Self) -> Option<f64> {
        let path = below(&self.source, relative);
        let changed =
            self.upper.get(&path).filter(|_| self.present.get(relative) == Some(&false))?;
        (at_start.upper.get(&path) == Some(changed)).then_some(*changed)
    }

    /// Whether the run deleted a path that the host had when the run began.
    pub fn is_deleted(&self, relative: &Path) -> bool {
        let path = below(&self.source, relative);
        if self.has(relative) || self.is_in_a_cache(&path) {
            return false;
        }
        if self.is_replacement {
            return self.is_directory().is_some();
        }
        path.ancestors().any(|above| self.upper.contains_key(above))
    }

    /// Unpacks into `scratch` what the run has written. Returns the output's path there, if there
    /// is any.
    pub async fn fetch(
        &self,
        machine: &Machine,
        scratch: &Path,
        is_outdated: impl Fn(&Path) -> bool,
    ) -> Result<Option<PathBuf>> {
        let mut names: Vec<u8> = Vec::new();
        for relative in self
            .present
            .keys()
            .filter(|relative| self.is_written(relative) && !is_outdated(relative))
        {
            names.extend(below(Path::new("."), relative).as_os_str().as_bytes());
            names.push(0);
        }
        if names.is_empty() {
            return Ok(None);
        }
        let mut input = tempfile::tempfile_in(&machine.directory)?;
        input.write_all(&names)?;
        input.rewind()?;
        let archive = run_script(machine, "pack", &self.source, Some(input)).await?;
        tar::Archive::new(BufReader::new(archive)).unpack(scratch)?;
        Ok(Some(scratch.join(ITEM)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing() -> Vec<u8> {
        let lists = "/p/out\0\0d\0fsame\0fnew\0dmoved\0fmoved/file\0dcache\0fcache/entry\0\0\
                     1.5 out\x002 out/new\x002 out/gone\x002 out/moved\0\0";
        let mut archive = tar::Builder::new(lists.as_bytes().to_vec());
        let key = str::from_utf8(RENAMED).unwrap();
        archive.append_pax_extensions([(key, &b"old"[..])]).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Directory);
        header.set_size(0);
        archive.append_data(&mut header, "./out/moved/", std::io::empty()).unwrap();
        archive.into_inner().unwrap()
    }

    fn parse(listing: &[u8]) -> Result<Changes> {
        Changes::parse(listing, Path::new("/p"), Path::new("/p/out"))
    }

    #[test]
    fn the_upper_directory_tells_what_is_written_and_a_cache_deletes_nothing() {
        let mut changes = parse(&listing()).unwrap();
        changes.caches = vec!["/p/out/cache".into()];
        let written = ["same", "new", "moved/file", "cache/entry"];
        assert_eq!(
            written.map(|name| changes.is_written(name.as_ref())),
            [false, true, true, true]
        );
        let deleted = ["same", "gone/file", "cache/hidden"];
        assert_eq!(deleted.map(|name| changes.is_deleted(name.as_ref())), [false, true, false]);
    }

    #[test]
    fn a_file_that_the_run_has_left_alone_has_the_time_of_preparing() {
        let (at_start, mut at_end) = (parse(&listing()).unwrap(), parse(&listing()).unwrap());
        assert_eq!(at_end.prepared_at("new".as_ref(), &at_start), Some(2.0));
        at_end.upper.insert("/p/out/new".into(), 3.0);
        assert_eq!(at_end.prepared_at("new".as_ref(), &at_start), None);
    }

    #[test]
    fn a_list_that_is_cut_short_is_refused() {
        assert!((0..40).all(|length| parse(&listing()[..length]).is_err()));
    }
}

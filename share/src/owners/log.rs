//! The owners of files that can have no readable extended attribute, such as symbolic links.
//!
//! After the header, each line is `INODE SECONDS NANOSECONDS RECORD`, with the file's birth time,
//! or only `INODE` for a record that has been removed. Device numbers are left out, because they
//! can change when the host restarts.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use foldhash::HashMap;

use super::record::Record;
use crate::host::{Generation, Status};

const HEADER: &str = "slipway owners 1\n";
/// At this limit, all records are dropped. Most are then of files that the host has deleted.
const MAX_RECORDS: usize = 1 << 20;

#[derive(Default)]
pub struct Log {
    records: HashMap<u64, (Generation, Record)>,
    file: Option<File>,
    lacks_header: bool,
}

fn line(inode: u64, ((seconds, nanoseconds), record): (Generation, Record)) -> String {
    format!("{inode} {seconds} {nanoseconds} {record}\n")
}

impl Log {
    /// Reads the log, and rewrites it without the lines that later ones replace.
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let mut log = Self::default();
        let Some(path) = path else { return Ok(log) };
        let text = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            text => text?,
        };
        let text = String::from_utf8_lossy(&text);
        if text.starts_with("slipway owners ") && !text.starts_with(HEADER) {
            let path = path.display();
            return Err(io::Error::other(format!(
                "{path} was written by a newer Slipway; upgrade Slipway"
            )));
        }
        // A crash can leave half a line.
        for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            log.apply(line);
        }
        // On a full disk, the machine must still start. The longer log is as good.
        let _ = log.compact(path, text.len());
        let file = File::options().create(true).append(true).open(path)?;
        log.lacks_header = file.metadata()?.len() == 0;
        log.file = Some(file);
        Ok(log)
    }

    fn compact(&self, path: &Path, old_length: usize) -> io::Result<()> {
        let lines = self.records.iter().map(|(inode, stored)| line(*inode, *stored));
        let whole: String = std::iter::once(HEADER.into()).chain(lines).collect();
        if whole.len() >= old_length {
            return Ok(());
        }
        let staged = path.with_extension("new");
        fs::write(&staged, whole)?;
        File::open(&staged)?.sync_all()?;
        fs::rename(staged, path)
    }

    fn apply(&mut self, line: &str) -> Option<()> {
        let mut fields = line.split(' ');
        let inode = fields.next()?.parse().ok()?;
        self.records.remove(&inode);
        let generation = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        if self.records.len() == MAX_RECORDS {
            self.records.clear();
        }
        self.records.insert(inode, (generation, Record::parse(fields.next()?)?));
        Some(())
    }

    /// If the host's disk is full, the record still lasts until the machine stops.
    fn append(&mut self, line: &str) {
        self.apply(line.trim_end());
        if let Some(file) = &mut self.file {
            let header = if self.lacks_header { HEADER } else { "" };
            self.lacks_header &= file.write_all([header, line].concat().as_bytes()).is_err();
        }
    }

    pub fn get(&self, status: &Status) -> Option<Record> {
        let (generation, record) = self.records.get(&status.identity.1)?;
        (*generation == status.generation()).then_some(*record)
    }

    pub fn insert(&mut self, status: &Status, record: Record) {
        self.append(&line(status.identity.1, (status.generation(), record)));
    }

    pub fn contains(&self, inode: u64) -> bool {
        self.records.contains_key(&inode)
    }

    pub fn remove(&mut self, inode: u64) {
        if self.contains(inode) {
            self.append(&format!("{inode}\n"));
        }
    }
}

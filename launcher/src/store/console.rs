//! The guest's console log, which cannot fill the host's disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use super::Machine;
use crate::model::text;

/// At this size the log takes the place of `console.log.old`, as it does at each start.
const MAX_BYTES: usize = 4 << 20;
const LINES_IN_AN_ERROR: usize = 20;

pub struct ConsoleLog {
    path: PathBuf,
    file: File,
    length: usize,
}

impl ConsoleLog {
    pub fn begin(path: PathBuf) -> io::Result<Self> {
        let _ = fs::rename(&path, path.with_extension("log.old"));
        Ok(Self { file: File::create(&path)?, path, length: 0 })
    }

    /// A guest goes on running when its log cannot be written.
    pub fn add(&mut self, line: &str) {
        if self.length >= MAX_BYTES
            && let Ok(fresh) = Self::begin(self.path.clone())
        {
            *self = fresh;
        }
        self.length += line.len() + 1;
        let _ = self.file.write_all(format!("{line}\n").as_bytes());
    }
}

/// Grows with each line, and so shows progress.
pub fn length(machine: &Machine) -> u64 {
    fs::metadata(machine.console_log()).map_or(0, |log| log.len())
}

/// `problem`, followed by the end of the console.
pub fn explain(machine: &Machine, problem: &str) -> String {
    let log = fs::read_to_string(machine.console_log()).unwrap_or_default();
    format!(
        "{problem}.\nThe last console lines (`{}` has all):\n{}",
        machine.command("logs"),
        text::last_lines(&log, LINES_IN_AN_ERROR)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_never_stops_talking_leaves_two_bounded_files() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = ConsoleLog::begin(directory.path().join("console.log")).unwrap();
        (0..4 * 1024).for_each(|_| log.add(&"x".repeat(4095)));
        let sizes: Vec<u64> = fs::read_dir(&directory)
            .unwrap()
            .map(|f| f.unwrap().metadata().unwrap().len())
            .collect();
        assert_eq!(sizes, [MAX_BYTES as u64; 2]);
    }
}

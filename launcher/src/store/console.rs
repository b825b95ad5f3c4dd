//! Reads the guest's console log.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};

use super::Machine;
use crate::model::console::shows_progress;
use crate::model::text;

const LINES_IN_AN_ERROR: usize = 20;
/// How much of the end of the log is searched for progress.
const RECENT_BYTES: u64 = 64 << 10;

/// Returns a number that grows with each console line that shows progress.
pub fn progress(machine: &Machine) -> u64 {
    File::open(machine.console_log()).and_then(length_before_stall_reports).unwrap_or(0)
}

fn length_before_stall_reports(mut log: impl Read + Seek) -> io::Result<u64> {
    let start = log.seek(SeekFrom::End(0))?.saturating_sub(RECENT_BYTES);
    let mut recent = Vec::new();
    log.seek(SeekFrom::Start(start))?;
    log.read_to_end(&mut recent)?;
    let lines = recent.split_inclusive(|byte| *byte == b'\n').rev();
    let reports = lines.take_while(|line| !shows_progress(&String::from_utf8_lossy(line)));
    Ok(start + (recent.len() - reports.map(<[u8]>::len).sum::<usize>()) as u64)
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
    fn reports_of_a_stall_are_no_progress() {
        let progress = |log: &str| length_before_stall_reports(io::Cursor::new(log)).unwrap();
        let report = "[   21.563249] rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:\n";
        for earlier in [String::new(), "a line\n".into(), "a line\n".repeat(20_000)] {
            let stalled = earlier.clone() + &report.repeat(3);
            assert_eq!(progress(&stalled), progress(&earlier));
            assert!(progress(&(stalled + "a line\n")) > progress(&earlier));
        }
    }
}

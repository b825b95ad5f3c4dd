//! Reads the guest's console log.

use std::fs;

use super::Machine;
use crate::model::text;

const LINES_IN_AN_ERROR: usize = 20;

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

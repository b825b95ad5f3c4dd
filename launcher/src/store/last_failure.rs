//! Why a machine last stopped without being asked to. Its supervisor leaves that for the next command.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::Machine;
use crate::model::error::{ErrorCode, Failure};
use crate::platform::files;

pub fn write(machine: &Machine, error: &anyhow::Error) -> Result<()> {
    files::replace(&machine.failure_file(), &serde_json::to_vec(&Failure::of(error))?)
}

pub fn read(machine: &Machine) -> Option<Failure> {
    let failure = read_file(&machine.failure_file())?;
    Some(Failure { hint: machine.qualify_commands(&failure.hint), ..failure })
}

/// For a sandbox whose directory is gone.
pub fn of_removed_sandbox(machine: &Machine) -> Option<Failure> {
    read_file(&machine.last_failure_file())
}

/// The file holds JSON, or only the cause if a supervisor of an earlier release wrote it.
fn read_file(path: &Path) -> Option<Failure> {
    let text = fs::read_to_string(path).ok()?;
    let only_cause = |_| Failure::new(ErrorCode::Failed, text.trim(), "");
    Some(serde_json::from_str(&text).unwrap_or_else(only_cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_read_with_its_code_or_as_plain_text() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("failure.txt");
        let crash = Failure::new(ErrorCode::GuestCrashed, "the guest panicked", "start it again");
        fs::write(&file, serde_json::to_vec(&crash).unwrap()).unwrap();
        assert_eq!(read_file(&file).unwrap().code, ErrorCode::GuestCrashed);

        fs::write(&file, "the VMM was killed\n").unwrap();
        let failure = read_file(&file).unwrap();
        assert_eq!(failure.code, ErrorCode::Failed);
        assert_eq!(failure.to_string(), "the VMM was killed");
    }
}

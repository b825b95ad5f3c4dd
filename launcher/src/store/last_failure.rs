//! Why a machine last stopped without being asked to. Its supervisor leaves that for the next command.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::Machine;
use crate::model::error::Failure;
use crate::platform::files;

pub fn write(machine: &Machine, error: &anyhow::Error) -> Result<()> {
    files::replace(&machine.failure_file(), &serde_json::to_vec(&Failure::of(error))?)
}

pub fn read(machine: &Machine) -> Option<Failure> {
    read_file(&machine.failure_file())
}

/// For a sandbox whose directory is gone.
pub fn of_removed_sandbox(machine: &Machine) -> Option<Failure> {
    read_file(&machine.last_failure_file())
}

fn read_file(path: &Path) -> Option<Failure> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

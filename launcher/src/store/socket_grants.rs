//! `sockets.json`: the host's Unix sockets that the user has mounted into the machine's containers. The
//! guest keeps a list too, but only this one lets it connect.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Machine;
use crate::platform::files;

const FILE: &str = "sockets.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Grants {
    format: u32,
    paths: Vec<PathBuf>,
}

/// A file that is missing, damaged or of a newer format grants nothing.
pub fn read(machine: &Machine) -> Vec<PathBuf> {
    let bytes = std::fs::read(machine.directory.join(FILE)).unwrap_or_default();
    let grants = serde_json::from_slice::<Grants>(&bytes).ok();
    grants.filter(|grants| grants.format == FORMAT).map(|grants| grants.paths).unwrap_or_default()
}

pub fn write(machine: &Machine, paths: &[PathBuf]) -> Result<()> {
    let grants = Grants { format: FORMAT, paths: paths.into() };
    files::replace(&machine.directory.join(FILE), &serde_json::to_vec(&grants)?)
}

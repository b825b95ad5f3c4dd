//! `sockets.json`: the host's Unix sockets that the user has mounted into the machine's containers.
//! The guest keeps a list too, but only the host's list authorises a connection.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Machine;
use crate::platform::files;

const FILE: &str = "sockets.json";
const FORMAT: u32 = 1;

/// Maps each path that the user has mounted to its real path at that time.
pub type Grants = BTreeMap<PathBuf, PathBuf>;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    grants: Grants,
}

/// A file that is missing, damaged or of a newer format grants nothing.
pub fn read(machine: &Machine) -> Grants {
    let bytes = std::fs::read(machine.directory.join(FILE)).unwrap_or_default();
    let stored = serde_json::from_slice::<Stored>(&bytes).ok();
    stored.filter(|stored| stored.format == FORMAT).map(|stored| stored.grants).unwrap_or_default()
}

pub fn write(machine: &Machine, grants: Grants) -> Result<()> {
    if grants == read(machine) {
        return Ok(());
    }
    let stored = Stored { format: FORMAT, grants };
    files::replace(&machine.directory.join(FILE), &serde_json::to_vec(&stored)?)
}

//! A paused machine as two files in a directory. Its disks are the caller's to keep.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::arch::{self, PlatformState, ProcessorState};
use crate::error::{During, Error, Result};
use crate::memory::image::Chunks;
use crate::virtio::VirtioPciState;

/// Covers both files, and the machine's layout: its addresses, devices and their order.
const FORMAT: u32 = 1;
const STATE: &str = "state.json";
pub const MEMORY: &str = "memory";
pub const RESTORING: &str = "restore the machine";

#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    format: u32,
    processor: arch::Model,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    #[serde(flatten)]
    pub origin: Origin,
    /// The number of CPUs, and the bytes of memory.
    pub size: (u8, u64),
    pub chunks: Chunks,
    pub processors: ProcessorState,
    pub platform: PlatformState,
    pub devices: Vec<VirtioPciState>,
}

impl Origin {
    pub fn here() -> Result<Self> {
        Ok(Self { format: FORMAT, processor: arch::Model::of_this_host()? })
    }
}

fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    serde_json::from_slice(text)
        .map_err(|error| Error::new(RESTORING, format!("its state is damaged: {error}")))
}

fn read_if_usable(directory: &Path) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let text = fs::read(directory.join(STATE)).during(RESTORING)?;
    let Versioned { format } = parse(&text)?;
    if format != FORMAT {
        return Err(Error::new(
            RESTORING,
            format!("its memory has format {format}, and this Slipway reads {FORMAT}"),
        ));
    }
    let (saved, here): (Origin, _) = (parse(&text)?, Origin::here()?);
    if !here.processor.is_compatible_with(&saved.processor) {
        let cause =
            "it was saved on another processor, or on one with features that this one lacks";
        return Err(Error::new(RESTORING, cause));
    }
    Ok(text)
}

/// Whether this host could restore the machine that was saved in `directory`. It runs no guest.
pub fn check_saved(directory: &Path) -> Result<()> {
    read_if_usable(directory).map(drop)
}

impl State {
    pub fn read(directory: &Path) -> Result<Self> {
        parse(&read_if_usable(directory)?)
    }

    pub fn write(&self, directory: &Path) -> std::io::Result<()> {
        let mut file = BufWriter::new(File::create_new(directory.join(STATE))?);
        serde_json::to_writer(&mut file, self)?;
        file.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn another_format_is_refused_before_anything_else_is_read() {
        let directory = tempfile::tempdir().unwrap();
        for (text, words) in
            [(r#"{"format": 2, "processor": 7}"#, "has format 2"), ("{", "damaged")]
        {
            fs::write(directory.path().join(STATE), text).unwrap();
            assert!(
                check_saved(directory.path())
                    .unwrap_err()
                    .source()
                    .unwrap()
                    .to_string()
                    .contains(words)
            );
        }
    }
}

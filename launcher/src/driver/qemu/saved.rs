//! What a host must provide to restore a guest that QEMU has saved.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::version::QemuVersion;
use super::vsock_slot::Registers;
use crate::driver::clock;

/// Covers all files of a saved guest, and QEMU's command line.
const FORMAT: u64 = 1;
const MANIFEST: &str = "qemu.json";
/// The guest's clock may run this much faster or slower than it did.
const CLOCK_TOLERANCE_PERCENT: u64 = 10;

#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// The board has no versions, so another release may lay it out otherwise.
    version: QemuVersion,
    /// The guest's clock follows the host's time stamp counter.
    counter_khz: u64,
}

impl Origin {
    pub fn of(version: QemuVersion) -> Self {
        Self { version, counter_khz: clock::counter_khz() }
    }

    pub fn check(&self, here: &Self) -> Result<()> {
        let QemuVersion(major, minor) = self.version;
        ensure!(self.version == here.version, "it was saved by another QEMU, {major}.{minor}");
        ensure!(
            self.counter_khz.abs_diff(here.counter_khz)
                <= here.counter_khz * CLOCK_TOLERANCE_PERCENT / 100,
            "it was saved on another processor, whose clock runs at a different speed"
        );
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    pub origin: Origin,
    pub vsock: Registers,
}

impl Manifest {
    pub fn new(origin: Origin, vsock: Registers) -> Self {
        Self { format: FORMAT, origin, vsock }
    }

    pub fn read(directory: &Path) -> Result<Self> {
        const DAMAGED: &str = "its state is damaged";
        let text = fs::read(directory.join(MANIFEST)).context(DAMAGED)?;
        let stored: serde_json::Value = serde_json::from_slice(&text).context(DAMAGED)?;
        let format = stored["format"].as_u64().context(DAMAGED)?;
        ensure!(
            format == FORMAT,
            "its memory has format {format}, and this Slipway reads {FORMAT}"
        );
        serde_json::from_value(stored).context(DAMAGED)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        Ok(File::create_new(directory.join(MANIFEST))?.write_all(&serde_json::to_vec(self)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(minor: u32, counter_khz: u64) -> Origin {
        Origin { version: QemuVersion(10, minor), counter_khz }
    }

    #[test]
    fn a_saved_guest_needs_its_format_its_qemu_and_a_clock_of_its_speed() {
        let directory = tempfile::tempdir().unwrap();
        Manifest::new(origin(0, 2000), Registers::default()).write(directory.path()).unwrap();
        let refusal = |here| {
            let outcome =
                Manifest::read(directory.path()).and_then(|manifest| manifest.origin.check(&here));
            outcome.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(refusal(origin(0, 2100)), "");
        assert!(refusal(origin(1, 2000)).ends_with("another QEMU, 10.0"));
        assert!(refusal(origin(0, 2600)).contains("another processor"));
        for (text, words) in [(r#"{"format": 2}"#, "has format 2"), ("{", "damaged")] {
            fs::write(directory.path().join(MANIFEST), text).unwrap();
            assert!(refusal(origin(0, 2000)).contains(words));
        }
    }
}

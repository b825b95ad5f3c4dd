//! `scenarios` and `bench`: build the harness's programs, and hand over to them.

use std::fs;

use anyhow::Result;

use crate::process::{Run, cargo, command, target_directory};
use crate::setup;

pub fn scenarios(names: &[String]) -> Result<()> {
    setup::install(&[])?;
    cargo("build").run()?;
    command(target_directory()?.join("debug/slipway-scenarios")).args(names).replace_xtask()
}

pub fn bench(parts: &[String]) -> Result<()> {
    setup::install(&["mmdebstrap:mmdebstrap", "fakeroot:fakeroot"])?;
    cargo("build").run()?;

    // The benchmark measures the program of a release archive.
    let archive = command("packaging/archive").text()?;
    let unpacked = target_directory()?.join("benchmarked");
    fs::create_dir_all(&unpacked)?;
    command("tar")
        .args(["-x", "-z", "-f", archive.as_str(), "--strip-components", "1", "-C"])
        .arg(&unpacked)
        .run()?;
    command(target_directory()?.join("debug/slipway-bench"))
        .args(parts)
        .env("SLIPWAY_TEST_PROGRAM", unpacked.join("slipway"))
        .replace_xtask()
}

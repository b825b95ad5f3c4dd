//! What is done only once: a host's first `up`.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use slipway_tests::{Kit, Run, Sandbox};

use crate::ROUNDS;
use crate::machines::cpus;
use crate::report::{Row, Sample, Target};
use crate::turns::IN_TIME;

/// Names the `slipway` of an earlier release.
const RELEASE_VARIABLE: &str = "SLIPWAY_TEST_RELEASE";

pub fn earlier_release() -> Result<PathBuf> {
    let program = env::var_os(RELEASE_VARIABLE).with_context(|| {
        format!("set {RELEASE_VARIABLE} to the `slipway` of the release to compare with")
    })?;
    fs::canonicalize(program).with_context(|| format!("{RELEASE_VARIABLE} names no program"))
}

/// Runs `script` in a new home whose cache has only downloads.
fn first_up(kit: &Kit, cache: &Path, program: &Path, script: &str) -> Result<f64> {
    let images = cache.join("images");
    if images.exists() {
        fs::remove_dir_all(images)?;
    }
    let home = Sandbox::with_program(kit, program);
    let mut up = home.shell(&format!("{script}\n{IN_TIME} slipway up --cpus {}", cpus()));
    let start = Instant::now();
    up.env("SLIPWAY_CACHE", cache).env("KIT", &kit.directory).text();
    ensure!(home.ping_docker(), "docker does not answer after the `up` of {}", program.display());
    Ok(start.elapsed().as_secs_f64())
}

pub fn up_beside_a_release(kit: &Kit) -> Result<Vec<Row>> {
    let (ours, earlier) = (kit.program("slipway"), earlier_release()?);
    let cache = Kit::cached("first-up", |_| Ok(()))?;
    Sandbox::new(kit).words("slipway image export").arg(kit.directory.join("guest.tar.zst")).text();
    // What a release's program does once it has fetched that file.
    let import = r#"slipway image import "$KIT/guest.tar.zst""#;
    let mut rounds: Vec<[f64; 3]> = Vec::new();
    // The first round makes the downloads.
    for round in 0..=ROUNDS {
        let times = [
            first_up(kit, &cache, &ours, import)?,
            first_up(kit, &cache, &ours, "")?,
            first_up(kit, &cache, &earlier, "")?,
        ];
        eprintln!("Round {round}: imported, built, and by the earlier release {times:.0?} s");
        if round > 0 {
            rounds.push(times);
        }
    }
    let row = |(index, measure)| {
        let peer = Sample::column("the earlier release", &rounds, 2);
        Row::new(measure, "s", Sample::column("Slipway", &rounds, index), peer, Target::AtMost(0.5))
    };
    let measures = ["The first `up`, with a release's guest", "The first `up`, building the guest"];
    Ok(measures.into_iter().enumerate().map(row).collect())
}

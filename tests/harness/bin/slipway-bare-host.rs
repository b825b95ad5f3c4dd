//! `slipway-bare-host bare|alpine|zfs ARCHIVE [COMMAND...]` takes a release archive to an emulated host with only
//! BusyBox, and runs `first-up.sh` or a command there.

use std::fs;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use slipway_images::Architecture;
use slipway_tests::{EmulatedHost, Kit, System, extract, packages_for};

const USAGE: &str = "usage: slipway-bare-host bare|alpine|zfs ARCHIVE [COMMAND...]";

fn main() -> Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let system = match arguments.next().as_deref() {
        Some("bare") => System::Bare,
        Some("alpine") => System::Alpine,
        Some("zfs") => System::Zfs,
        _ => bail!(USAGE),
    };
    let archive = arguments.next().context(USAGE)?;
    let [native, foreign] = match archive.ends_with("aarch64.tar.gz") {
        true => [Architecture::Arm64, Architecture::Amd64],
        false => [Architecture::Amd64, Architecture::Arm64],
    };
    let kit = Kit::for_a_bare_host(native)?;
    let file = |name: &str| kit.directory.join(name);
    fs::copy(&archive, file("release.tar.gz")).with_context(|| format!("cannot read {archive}"))?;
    fs::write(file("first-up.sh"), include_str!("../first-up.sh"))?;
    extract(
        &packages_for(foreign)?.0,
        "busybox-static",
        "usr/bin/busybox",
        &file("foreign-busybox"),
    )?;

    let mut argv: Vec<String> = arguments.collect();
    if argv.is_empty() {
        argv = ["sh", "/work/first-up.sh", foreign.processor()].map(String::from).into();
    }
    let host = EmulatedHost { kit: &kit, system, silence_limit: Duration::from_secs(3600) };
    Ok(host.run(&argv)?.into())
}

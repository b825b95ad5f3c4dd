//! Registers emulators with binfmt_misc, so that programs for other CPU architectures run.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use slipway_guest::boot::{BootConfig, ROSETTA_TAG};

use crate::amd64_probe;
use crate::mounting::attach;

const RULES: &str = "/usr/share/qemu/binfmt.d";
const REGISTRY: &str = "/proc/sys/fs/binfmt_misc";
const ROSETTA: &str = "/.slipway/rosetta";
const ROSETTA_FAILURE: &str = "/.slipway/rosetta-failure";
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

/// Why Rosetta is not used, if it was offered.
pub fn rosetta_failure() -> Option<String> {
    fs::read_to_string(ROSETTA_FAILURE).ok()
}

/// The kernel opens each emulator now, so it also serves containers that do not have it.
pub fn register(config: &BootConfig) -> Result<()> {
    attach("binfmt_misc", REGISTRY, "binfmt_misc", MsFlags::empty(), "")?;
    for rule in fs::read_dir(RULES)? {
        add(&fs::read_to_string(rule?.path())?).context("cannot register an emulator")?;
    }
    if config.has_rosetta
        && let Err(error) = prefer_rosetta()
    {
        println!("slipway-agent: QEMU will run amd64 programs, since Rosetta cannot: {error:#}");
        fs::write(ROSETTA_FAILURE, format!("{error:#}"))?;
    }
    Ok(())
}

fn add(rule: &str) -> std::io::Result<()> {
    fs::write(format!("{REGISTRY}/register"), rule.trim())
}

/// If two rules match, the kernel uses the one that was registered later.
fn prefer_rosetta() -> Result<()> {
    attach(ROSETTA_TAG, ROSETTA, "virtiofs", MsFlags::MS_NODEV, "")?;
    // Rosetta aborts on some kernels, such as those whose vDSO has no `DT_HASH`.
    amd64_probe::check(format!("{ROSETTA}/rosetta").as_ref(), "/run".as_ref(), PROBE_TIMEOUT)?;
    let qemu_rule = fs::read_to_string(format!("{RULES}/qemu-x86_64.conf"))?;
    Ok(add(&rosettas_rule(&qemu_rule).context("QEMU's rule for amd64 is damaged")?)?)
}

/// Matches the same programs as QEMU's rule, with the flags that Apple prescribes.
fn rosettas_rule(qemu_rule: &str) -> Option<String> {
    let [_, _, kind, offset, magic, mask, ..] = qemu_rule.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(format!(":rosetta:{kind}:{offset}:{magic}:{mask}:{ROSETTA}/rosetta:CF"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rosetta_takes_the_programs_that_qemu_would() {
        let rule = super::rosettas_rule(":qemu-x86_64:M::\\x7fELF:\\xff:/usr/bin/qemu:OPF\n");
        assert_eq!(rule.unwrap(), ":rosetta:M::\\x7fELF:\\xff:/.slipway/rosetta/rosetta:CF");
    }
}

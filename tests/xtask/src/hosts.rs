//! `hosts`: tries Slipway on an emulated host.

use anyhow::Result;
use clap::ValueEnum;

use crate::process::{Run, cargo, command, target_directory, with_target};
use crate::setup;

const MUSL: &str = "x86_64-unknown-linux-musl";
const ARM: &str = "aarch64-unknown-linux-gnu";

#[derive(Clone, Copy, ValueEnum)]
pub enum Host {
    /// Alpine's musl, cgroups and limits
    Alpine,
    /// An aarch64 processor
    Arm,
    /// An Intel processor, with only the VMM and a small guest
    Intel,
    /// A home directory on ZFS
    Zfs,
}

pub fn run(host: Host, host_command: &[String]) -> Result<()> {
    let musl_tools = ["musl-gcc:musl-tools"];
    let arm_tools =
        ["qemu-system-aarch64:qemu-system-arm", "aarch64-linux-gnu-gcc:crossbuild-essential-arm64"];
    match host {
        Host::Alpine => try_release("alpine", MUSL, &musl_tools, host_command),
        Host::Arm => try_release("bare", ARM, &arm_tools, host_command),
        Host::Intel => try_intel(),
        Host::Zfs => try_release("zfs", MUSL, &musl_tools, host_command),
    }
}

/// Builds a release archive for `target`, and boots `system` with it.
fn try_release(system: &str, target: &str, tools: &[&str], host_command: &[String]) -> Result<()> {
    setup::install(tools)?;
    let mut build_archive = with_target(target);
    build_archive.args(["packaging/archive", target, "--ignore-rust-version"]);
    if target == ARM {
        build_archive.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    }
    let archive = build_archive.text()?;
    cargo("build").run()?;
    command(target_directory()?.join("debug/slipway-bare-host"))
        .args([system, archive.as_str()])
        .args(host_command)
        .replace_xtask()
}

fn try_intel() -> Result<()> {
    setup::install(&[
        "bochs:bochs bochs-term bochsbios vgabios",
        "xorrisofs:xorriso",
        "/usr/lib/ISOLINUX/isolinux.bin:isolinux",
        "/usr/lib/syslinux/modules/bios/ldlinux.c32:syslinux-common",
    ])?;
    cargo("build").run()?;
    command(target_directory()?.join("debug/slipway-intel-host")).replace_xtask()
}

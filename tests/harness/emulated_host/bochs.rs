//! Bochs emulates an Intel processor with VMX and EPT. It is too slow for more than a small guest.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_images::Architecture;
use slipway_images::cpio::Initramfs;

use super::{System, console};

/// The CPU is a Haswell, because Bochs's Skylake model has a bug in XSAVE.
const SETTINGS: &str = "\
megs: 1024
cpu: model=corei7_haswell_4770, count=1, ips=200000000, ignore_bad_msrs=1
display_library: term
ata0-master: type=cdrom, path=host.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=/dev/stdout
sound: driver=dummy
log: /dev/null
panic: action=fatal
";
const BOOT_ENTRY: &str =
    "default /vmlinuz initrd=/initrd console=ttyS0,115200 quiet panic=-1 mitigations=off\n";
/// The paths of ISOLINUX's files on Debian.
const BOOT_LOADER: [&str; 2] =
    ["/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"];

/// Runs `argv` as an unprivileged user, with each of `files` under its name in `/work`. Returns its exit code.
pub fn run(files: &[(&str, PathBuf)], argv: &[String]) -> Result<u8> {
    let scratch = tempfile::tempdir()?;
    let disc = scratch.path().join("disc");
    fs::create_dir(&disc)?;
    let system = System::Debian(&["libc"]);
    let kernel = system.kernel(Architecture::Amd64)?;
    let mut initramfs = Initramfs::new(BufWriter::new(File::create(disc.join("initrd"))?));
    system.write(&mut initramfs, Architecture::Amd64, &kernel.modules(&["kvm-intel"])?, argv)?;
    for (name, file) in files {
        initramfs.file(&format!("work/{name}"), 0o755, &fs::read(file)?)?;
    }
    initramfs.finish()?;
    fs::write(disc.join("vmlinuz"), &kernel.bz_image)?;
    fs::write(disc.join("isolinux.cfg"), BOOT_ENTRY)?;

    let mut xorriso = Command::new("xorrisofs");
    xorriso.args(["-quiet", "-o", "host.iso", "-b", "isolinux.bin", "-no-emul-boot"]);
    xorriso.args(["-boot-load-size", "4", "-boot-info-table", "disc"]).current_dir(&scratch);
    for file in BOOT_LOADER.map(PathBuf::from) {
        fs::copy(&file, disc.join(file.file_name().unwrap_or_default()))
            .with_context(|| format!("cannot read {}", file.display()))?;
    }
    ensure!(xorriso.status().context("cannot run xorrisofs")?.success(), "xorrisofs failed");

    fs::write(scratch.path().join("bochsrc"), SETTINGS)?;
    // Debian's build begins in its debugger.
    fs::write(scratch.path().join("continue"), "c\n")?;
    let mut bochs = Command::new("bochs");
    bochs.args(["-q", "-f", "bochsrc", "-rc", "continue"]).current_dir(&scratch);
    bochs.env("TERM", "vt100").stdin(Stdio::null());
    Ok(console::follow(&mut bochs, Duration::from_secs(1800))?.0)
}

//! QEMU emulates an AMD processor with SVM, or an ARM one with EL2.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_images::Architecture;
use slipway_images::cpio::Initramfs;

use super::{System, console};
use crate::Kit;

/// Whether guests may run on this machine's own KVM. PVM does not count.
pub fn has_hardware_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    (Architecture::HOST == Architecture::Arm64
        || cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"))
        && !Path::new("/sys/module/kvm_pvm").exists()
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// Pins QEMU to one core. On several cores, QEMU 10.0 has deadlocked or reset the emulated host.
#[cfg(target_os = "linux")]
fn confine(qemu: &mut Command) -> Result<()> {
    use std::os::unix::process::CommandExt;

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    use nix::sys::signal::Signal;
    use nix::unistd::Pid;
    let mut one_core = CpuSet::new();
    one_core.set(sched_getcpu()?)?;
    // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
    unsafe {
        qemu.pre_exec(move || {
            sched_setaffinity(Pid::from_raw(0), &one_core)?;
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
        });
    }
    Ok(())
}

pub struct EmulatedHost<'a> {
    /// Becomes `/work`, whose `bin` is on the path.
    pub kit: &'a Kit,
    pub system: System<'a>,
    /// The host is killed when its console is silent for this long. Slowness alone is no failure.
    pub silence_limit: Duration,
}

impl EmulatedHost<'_> {
    /// Runs `argv` as an unprivileged user, on this process's terminal. Returns its exit code.
    pub fn run(&self, argv: &[String]) -> Result<u8> {
        Ok(self.transcribe(argv)?.0)
    }

    /// Like `run`, but also returns the console's output.
    pub fn transcribe(&self, argv: &[String]) -> Result<(u8, String)> {
        let scratch = tempfile::tempdir_in(self.kit.directory.with_file_name(""))?;
        let file = |name: &str| scratch.path().join(name);
        let kernel = self.system.kernel(self.kit.architecture)?;
        fs::write(file("vmlinux"), kernel.uncompressed()?)?;
        let modules: &[&str] = match self.kit.architecture {
            Architecture::Amd64 => &["virtio_blk", "kvm-amd"],
            Architecture::Arm64 => &["virtio_blk"],
        };
        let mut initramfs = Initramfs::new(BufWriter::new(File::create(file("initramfs"))?));
        self.system.write(
            &mut initramfs,
            self.kit.architecture,
            &kernel.modules(modules)?,
            argv,
        )?;
        initramfs.finish()?;
        let mut mke2fs = Command::new("mke2fs");
        mke2fs.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH")?));
        mke2fs.args([
            "-q",
            "-t",
            "ext4",
            "-O",
            "^has_journal",
            "-E",
            "assume_storage_prezeroed=1",
            "-d",
        ]);
        let made = mke2fs
            .args([&self.kit.directory, &file("disk")])
            .arg("32G")
            .stdout(Stdio::null())
            .status();
        ensure!(made.context("cannot run mke2fs; install e2fsprogs")?.success(), "mke2fs failed");

        let (board, processor, console) = match self.kit.architecture {
            Architecture::Amd64 => {
                ("q35", "max,erms=off,fsrm=off,la57=off,pku=off,smap=off", "ttyS0 tsc=reliable")
            }
            Architecture::Arm64 => (
                "virt,virtualization=on,gic-version=3",
                "max,pauth=off,sve128=on,sme=off,lpa2=off",
                "ttyAMA0",
            ),
        };
        let mut qemu = Command::new(format!("qemu-system-{}", self.kit.architecture.processor()));
        qemu.args(["-M", board, "-accel", "tcg", "-cpu", processor, "-smp", "1", "-m", "12G"])
            .args([
                "-nodefaults",
                "-no-reboot",
                "-display",
                "none",
                "-serial",
                "stdio",
                "-device",
                "virtio-rng-pci",
            ])
            .args([
                "-kernel",
                "vmlinux",
                "-initrd",
                "initramfs",
                "-append",
                &format!("console={console} quiet panic=-1 mitigations=off init_on_alloc=0"),
            ])
            .args(["-drive", "file=disk,format=raw,if=virtio,cache=unsafe,discard=unmap"])
            .current_dir(&scratch);
        #[cfg(target_os = "linux")]
        confine(&mut qemu)?;
        console::follow(&mut qemu, self.silence_limit)
    }
}

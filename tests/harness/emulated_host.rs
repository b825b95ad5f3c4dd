//! A host with a real `/dev/kvm`, on a machine that has none: QEMU emulates an AMD processor with
//! SVM or an ARM one with EL2, and runs a Debian kernel on it.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slipway_images::cpio::Initramfs;
use slipway_images::kernel::Kernel;
use slipway_images::{Architecture, Silent};

use crate::Kit;

const EXIT_REPORT: &str = "emulated-host: exit ";

/// Whether guests may run on this machine's own KVM. PVM does not count.
pub fn has_hardware_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    (Architecture::HOST == Architecture::Arm64
        || cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"))
        && !Path::new("/sys/module/kvm_pvm").exists()
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// With its threads on several cores, QEMU 10.0 has let such a host deadlock or reset.
#[cfg(target_os = "linux")]
fn confine(qemu: &mut Command) -> Result<()> {
    use std::os::unix::process::CommandExt;

    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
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
    /// Sets of `tests/fixtures/packages.toml` to unpack beside BusyBox. With none the host is bare, like a
    /// small Alpine: it also has cgroup v1, and a home without extended attributes.
    pub sets: &'a [&'a str],
    /// It is ended when its console shows nothing for this long. A slow machine is no failure.
    pub silence_limit: Duration,
}

impl EmulatedHost<'_> {
    /// Runs `argv` as an unprivileged user, on this process's terminal. Returns its exit code.
    pub fn run(&self, argv: &[String]) -> Result<u8> {
        Ok(self.transcribe(argv)?.0)
    }

    /// Also returns all that its console has shown.
    pub fn transcribe(&self, argv: &[String]) -> Result<(u8, String)> {
        let scratch = tempfile::tempdir_in(self.kit.directory.with_file_name(""))?;
        let file = |name: &str| scratch.path().join(name);
        self.write_system(&file("vmlinux"), &file("initramfs"), argv)?;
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
                "max,pauth=off,sve=off,lpa2=off",
                "ttyAMA0",
            ),
        };
        let program = format!("qemu-system-{}", self.kit.architecture.processor());
        let mut qemu = Command::new(&program);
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
            .current_dir(&scratch)
            .stdout(Stdio::piped());
        #[cfg(target_os = "linux")]
        confine(&mut qemu)?;
        let mut qemu = qemu.spawn().with_context(|| format!("cannot run {program}; install it"))?;

        let (progress, watchdog) = mpsc::channel::<()>();
        let limit = self.silence_limit;
        let pid = Pid::from_raw(qemu.id() as i32);
        std::thread::spawn(move || {
            let end = std::iter::repeat_with(|| watchdog.recv_timeout(limit)).find_map(Result::err);
            (end == Some(RecvTimeoutError::Timeout)).then(|| kill(pid, Signal::SIGKILL))
        });
        let mut console = qemu.stdout.take().context("no console")?;
        let mut transcript = Vec::new();
        let mut buffer = [0; 4096];
        while let count @ 1.. = console.read(&mut buffer)? {
            let _ = progress.send(());
            transcript.extend_from_slice(&buffer[..count]);
            std::io::stdout()
                .write_all(&buffer[..count])
                .and_then(|()| std::io::stdout().flush())?;
        }
        drop(progress);
        let status = qemu.wait()?;
        let transcript = String::from_utf8_lossy(&transcript);
        let code = transcript
            .rsplit_once(EXIT_REPORT)
            .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
        code.map(|code| (code, transcript.into())).with_context(|| {
            format!(
                "the emulated host ended before its command did ({status}); it is killed after \
                 {limit:?} of silence"
            )
        })
    }

    fn write_system(&self, kernel_file: &Path, initramfs: &Path, argv: &[String]) -> Result<()> {
        let (lock, cache) = crate::packages_for(self.kit.architecture)?;
        let kernel = Kernel::fetch(&lock, &cache, &Silent)?;
        fs::write(kernel_file, kernel.uncompressed()?)?;

        let mut archive = Initramfs::new(BufWriter::new(File::create(initramfs)?));
        for directory in ["bin", "lib", "lib64"] {
            archive.symlink(directory, &format!("usr/{directory}"))?;
        }
        for (_, package) in lock.fetch(&[&["busybox"], self.sets].concat(), &cache, &Silent)? {
            archive.package(&package)?;
        }
        let modules: &[&str] = match self.kit.architecture {
            Architecture::Amd64 => &["virtio_blk", "kvm-amd"],
            Architecture::Arm64 => &["virtio_blk"],
        };
        archive.modules("modules", &kernel.modules(modules)?)?;
        if self.sets.is_empty() {
            archive.file("bare", 0o644, b"")?;
        }
        let words: Vec<String> =
            argv.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        archive.file(
            "command",
            0o644,
            format!("export PATH=/work/bin:/usr/bin; exec {}\n", words.join(" ")).as_bytes(),
        )?;
        archive.file("init", 0o755, include_bytes!("emulated-host-init.sh"))?;
        Ok(archive.finish().map(drop)?)
    }
}

//! The VMM beside QEMU, each with the same tiny guest.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use slipway_images::Silent;
use slipway_images::cpio::Initramfs;
use slipway_images::kernel::{Kernel, KernelFlavor};
use slipway_tests::Kit;
use slipway_vmm::{Disk, VmConfig, Vsock};

use crate::ROUNDS;
use crate::report::{Row, Sample, Target};
use crate::turns::ended_by;
use crate::usage::mib_after;

const MEMORY_MIB: u64 = 512;
const DISK_BYTES: usize = 256 << 20;
/// Every VMM gets this command line: the kernel's options from Slipway's own.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 8250.nr_uarts=1 pci=lastbus=0 no_timer_check \
    cryptomgr.notests audit=0 rcupdate.rcu_expedited=1";

/// Once the clock has stopped, this starts the devices, so that their memory is counted.
const INIT: &str = "#!/busybox sh
echo init has started
for module in /modules/*; do /busybox insmod $module; done
/busybox ip link set eth0 up
echo devices have started
/busybox mount -t devtmpfs devtmpfs /dev
[ ! -e /probe ] || echo rates: $(/probe disk /dev/vdb)
exec /busybox sleep 600
";
const DRIVERS: [&str; 6] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "virtio-rng",
    "virtio_balloon",
];
/// The same devices as our VMM has, except vsock, for which QEMU needs a helper.
const MICROVMS_DEVICES: &str = "-device virtio-blk-device,drive=a -device virtio-blk-device,drive=b \
    -netdev user,id=n,restrict=on -device virtio-net-device,netdev=n -device virtio-rng-device \
    -device virtio-balloon-device";

pub fn prepare(kit: &Kit) -> Result<()> {
    let (lock, cache) = slipway_tests::packages()?;
    let file = |name: &str| kit.directory.join(name);
    let kernel = Kernel::fetch(&lock, KernelFlavor::Cloud, &cache, &Silent)?;
    fs::write(file("vmlinux"), kernel.elf()?)?;
    for name in ["initramfs", "with-probe"] {
        let mut archive = Initramfs::new(File::create(file(name))?);
        archive.file("busybox", 0o755, &fs::read(kit.program("busybox"))?)?;
        archive.file("init", 0o755, INIT.as_bytes())?;
        archive.modules("modules", &kernel.modules(&DRIVERS)?)?;
        if name == "with-probe" {
            archive.file("probe", 0o755, &fs::read(kit.program("slipway-probe"))?)?;
            archive.symlink("lib64", "usr/lib64")?;
            for (package, deb) in lock.fetch(&["host"], &cache, &Silent)? {
                if ["libc6", "libgcc-s1"].contains(&package.name.as_str()) {
                    archive.package(&deb)?;
                }
            }
        }
        archive.finish()?;
    }
    File::create(file("first.img"))?.set_len(64 << 20)?;
    Ok(fs::write(file("second.img"), vec![1; DISK_BYTES])?)
}

fn slipway(kit: &Kit, initramfs: &str) -> Command {
    let disk = |path: &str, read_only| Disk { path: path.into(), read_only };
    let config = VmConfig {
        cpus: 1,
        memory_bytes: MEMORY_MIB << 20,
        kernel: "vmlinux".into(),
        initramfs: initramfs.into(),
        command_line: COMMAND_LINE.into(),
        disks: vec![disk("first.img", true), disk("second.img", false)],
        network: Some(slipway_net::Config::default()),
        vsock: Some(Vsock { socket: "agent.sock".into(), guest_port: 1024 }),
        shares: Vec::new(),
        save_directory: None,
    };
    let mut command = Command::new(kit.program("slipway"));
    command.args(["__vmm", &json!(config).to_string()]);
    command
}

fn qemu(options: &str) -> Command {
    let mut command = Command::new("qemu-system-x86_64");
    command.args(["-m", &MEMORY_MIB.to_string(), "-append", COMMAND_LINE]).args(
        "-accel kvm -cpu host -nodefaults -no-user-config -no-reboot -display none -serial stdio \
         -kernel vmlinux -drive if=none,id=a,format=raw,file=first.img,readonly=on \
         -drive if=none,id=b,format=raw,file=second.img,aio=io_uring"
            .split_whitespace()
            .chain(options.split_whitespace()),
    );
    command
}

struct Guest {
    vmm: Child,
    console: BufReader<ChildStdout>,
    started: Instant,
    /// Closing this socket would stop our VMM.
    _commands: UnixStream,
}

impl Guest {
    fn start(command: &mut Command, kit: &Kit) -> Result<Self> {
        let started = Instant::now();
        let (commands, input) = UnixStream::pair()?;
        command.current_dir(&kit.directory).stdin(OwnedFd::from(input)).stdout(Stdio::piped());
        let mut vmm = command.spawn()?;
        let console = BufReader::new(vmm.stdout.take().context("no console")?);
        Ok(Self { vmm, console, started, _commands: commands })
    }

    /// What follows `words` on the next line that has them.
    fn hear(&mut self, words: &str) -> Result<String> {
        let mut lines = (&mut self.console).lines().map_while(Result::ok);
        let rest = lines.find_map(|line| Some(line.split_once(words)?.1.to_owned()));
        rest.with_context(|| format!("the guest never said `{words}`"))
    }

    /// All resident pages, shared ones too, of every mapping but the guest's RAM.
    fn own_memory_mib(&self) -> Result<f64> {
        let mappings = fs::read_to_string(format!("/proc/{}/smaps", self.vmm.id()))?;
        let outside_ram = mappings
            .split("VmFlags:")
            .filter(|mapping| mib_after("Size:", mapping) < MEMORY_MIB as f64);
        Ok(outside_ram.map(|mapping| mib_after("Rss:", mapping)).sum())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.vmm.kill().and_then(|()| self.vmm.wait());
    }
}

/// For each contestant, the figures of each round.
fn by_turns<const N: usize>(
    kit: &Kit,
    mut contestants: [Command; N],
    measure: impl Fn(Guest) -> Result<Vec<f64>>,
) -> Result<[Vec<Vec<f64>>; N]> {
    let mut results = [(); N].map(|()| Vec::new());
    // The first round only warms the caches.
    for round in 0..=ROUNDS {
        for (command, rounds) in contestants.iter_mut().zip(&mut results) {
            let guest = Guest::start(command, kit)?;
            let vmm = Pid::from_raw(guest.vmm.id().try_into()?);
            let figures = ended_by(move || _ = kill(vmm, Signal::SIGKILL), || measure(guest))?;
            if round > 0 {
                rounds.push(figures);
            }
        }
    }
    Ok(results)
}

pub fn boot(kit: &Kit) -> Result<Vec<Row>> {
    let microvm =
        |extras: &str| qemu(&format!("-M microvm{extras} -initrd initramfs {MICROVMS_DEVICES}"));
    let contestants = [slipway(kit, "initramfs"), microvm(""), microvm(",pit=off,pic=off,rtc=off")];
    let [ours, plain, trimmed] = by_turns(kit, contestants, |mut guest| {
        guest.hear("init has started")?;
        let seconds = guest.started.elapsed().as_secs_f64();
        guest.hear("devices have started")?;
        Ok(vec![seconds, guest.own_memory_mib()?])
    })?;
    let [plain, trimmed] =
        [plain, trimmed].map(|rounds| Sample::column("QEMU microvm", &rounds, 0));
    let faster = if plain.median < trimmed.median { plain } else { trimmed };
    let published = Sample::new("Firecracker, as published", [5.0]);
    Ok(vec![
        Row::new(
            "VMM's start to init",
            "s",
            Sample::column("Slipway", &ours, 0),
            faster,
            Target::AtMost(0.8),
        ),
        Row::new(
            "VMM's own memory",
            "MiB",
            Sample::column("Slipway", &ours, 1),
            published,
            Target::AtMost(1.0),
        ),
    ])
}

pub fn block(kit: &Kit) -> Result<Vec<Row>> {
    let peer = qemu(
        "-M q35 -initrd with-probe -object iothread,id=io -device virtio-blk-pci,drive=a \
         -device virtio-blk-pci,drive=b,iothread=io",
    );
    let [ours, qemus] = by_turns(kit, [slipway(kit, "with-probe"), peer], |mut guest| {
        Ok(guest.hear("rates:")?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    })?;
    let measures = [
        ("4 KiB random reads", "MiB/s"),
        ("4 KiB random writes", "MiB/s"),
        ("1 MiB sequential reads", "MiB/s"),
        ("1 MiB sequential writes", "MiB/s"),
        ("4 KiB writes with fsync, beside a reader", "a second"),
    ];
    let row = |(index, (measure, unit))| {
        let peer = Sample::column("QEMU with io_uring", &qemus, index);
        Row::new(measure, unit, Sample::column("Slipway", &ours, index), peer, Target::AtLeast(1.2))
    };
    Ok(measures.into_iter().enumerate().map(row).collect())
}

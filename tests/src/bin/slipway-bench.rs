//! Boots one kernel to init on our VMM and on QEMU's `microvm`, by turns in one run.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use slipway_images::Silent;
use slipway_images::cpio::Initramfs;
use slipway_images::kernel::Kernel;
use slipway_tests::{EmulatedHost, Kit, Options, has_hardware_kvm};

const ROUNDS: usize = 7;
const CPUS: u8 = 1;
const MEMORY_MIB: u64 = 512;
const MARKER: &str = "init has started";
/// The same for every VMM: the part of Slipway's own that is about the kernel.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 8250.nr_uarts=1 pci=lastbus=0 no_timer_check \
    cryptomgr.notests audit=0 rcupdate.rcu_expedited=1";
const TIME_TARGET: f64 = 0.8;
const MEMORY_TARGET_MIB: f64 = 10.0;

/// Once the clock has stopped, this starts the devices, so that their memory is counted.
const INIT: &str = "#!/busybox sh
echo init has started
for module in /modules/*; do /busybox insmod $module; done
/busybox ip link set eth0 up
echo devices have started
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

fn prepare_guest(kit: &Kit) -> Result<()> {
    let (lock, cache) = slipway_tests::packages()?;
    let kernel = Kernel::fetch(&lock, &cache, &Silent)?;
    fs::write(kit.directory.join("vmlinux"), kernel.elf()?)?;
    let mut archive = Initramfs::new(File::create(kit.directory.join("initramfs"))?);
    archive.file("busybox", 0o755, &fs::read(kit.program("busybox"))?)?;
    archive.file("init", 0o755, INIT.as_bytes())?;
    archive.modules("modules", &kernel.modules(&DRIVERS)?)?;
    archive.finish()?;
    ["first.img", "second.img"]
        .iter()
        .try_for_each(|name| Ok(File::create(kit.directory.join(name))?.set_len(64 << 20)?))
}

fn slipway(kit: &Kit) -> Command {
    let config = json!({
        "cpus": CPUS, "memory_bytes": MEMORY_MIB << 20, "kernel": "vmlinux", "initramfs": "initramfs", "command_line": COMMAND_LINE,
        "disks": [{ "path": "first.img", "read_only": true }, { "path": "second.img", "read_only": false }],
        "network": { "name_servers": [] }, "vsock": { "socket": "agent.sock", "guest_port": 1024 },
    });
    let mut command = Command::new(kit.program("slipway"));
    command.args(["__vmm", &config.to_string()]);
    command
}

/// With the same devices, but for vsock, which QEMU has only through a helper.
fn qemu(machine: &str) -> Command {
    let mut command = Command::new("qemu-system-x86_64");
    command.args(["-M", machine, "-smp", &CPUS.to_string(), "-m", &MEMORY_MIB.to_string(), "-append", COMMAND_LINE]).args(
        "-accel kvm -cpu host -nodefaults -no-user-config -no-reboot -display none -serial stdio -kernel vmlinux -initrd initramfs \
         -drive if=none,id=a,format=raw,file=first.img,readonly=on -device virtio-blk-device,drive=a \
         -drive if=none,id=b,format=raw,file=second.img -device virtio-blk-device,drive=b \
         -netdev user,id=n,restrict=on -device virtio-net-device,netdev=n -device virtio-rng-device -device virtio-balloon-device"
            .split_whitespace(),
    );
    command
}

/// All resident pages, shared ones too, of every mapping but the guest's RAM.
fn own_memory_mib(pid: u32) -> Result<f64> {
    let (mut size_kib, mut total_kib) = (0, 0);
    for line in fs::read_to_string(format!("/proc/{pid}/smaps"))?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Size:", kib, _] => size_kib = kib.parse::<u64>()?,
            ["Rss:", kib, _] if size_kib < MEMORY_MIB << 10 => total_kib += kib.parse::<u64>()?,
            _ => {}
        }
    }
    Ok(total_kib as f64 / 1024.0)
}

/// Seconds from starting the process to init's first line, and the VMM's own memory.
fn boot(command: &mut Command, directory: &Path) -> Result<(f64, f64)> {
    let start = Instant::now();
    let mut vmm =
        command.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut console =
        BufReader::new(vmm.stdout.take().context("no console")?).lines().map_while(Result::ok);
    ensure!(console.any(|line| line.contains(MARKER)), "{command:?} did not reach init");
    let seconds = start.elapsed().as_secs_f64();
    ensure!(
        console.any(|line| line.contains("devices have started")),
        "{command:?} did not start its devices"
    );
    let memory = own_memory_mib(vmm.id());
    vmm.kill().and_then(|()| vmm.wait())?;
    Ok((seconds, memory?))
}

fn measure(kit: &Kit) -> Result<bool> {
    let mut contestants = [
        ("slipway", slipway(kit), Vec::new()),
        ("qemu microvm", qemu("microvm"), Vec::new()),
        ("qemu microvm, no PIT, PIC or RTC", qemu("microvm,pit=off,pic=off,rtc=off"), Vec::new()),
    ];
    // The first round only warms the caches.
    for round in 0..=ROUNDS {
        for (_, command, results) in &mut contestants {
            let result = boot(command, &kit.directory)?;
            results.extend((round > 0).then_some(result));
        }
    }
    println!(
        "{} host; {CPUS} vCPU, {MEMORY_MIB} MiB; median of {ROUNDS} (least-most)",
        if Kit::given().is_some() { "Emulated" } else { "Real" }
    );
    let [ours, plain, trimmed] = contestants.map(|(name, _, mut results)| {
        results.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (median, memory) = (results[ROUNDS / 2].0, results.iter().map(|result| result.1).fold(0.0, f64::max));
        println!("{name:34} start to init {median:.2} s ({:.2}-{:.2}), own memory at most {memory:.1} MiB", results[0].0, results[ROUNDS - 1].0);
        (median, memory)
    });
    let ratio = ours.0 / plain.0.min(trimmed.0);
    println!(
        "Time beside the faster QEMU: {ratio:.2} (target {TIME_TARGET}). Own memory: {:.1} MiB (target {MEMORY_TARGET_MIB}).",
        ours.1
    );
    Ok(ratio <= TIME_TARGET && ours.1 <= MEMORY_TARGET_MIB)
}

fn main() -> Result<ExitCode> {
    let kit = match Kit::given() {
        Some(kit) => kit,
        None => Kit::prepare(Options { images: &[], for_long_tests: false })
            .and_then(|kit| prepare_guest(&kit).map(|()| kit))?,
    };
    if has_hardware_kvm() {
        return Ok(if measure(&kit)? { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let host =
        EmulatedHost { kit: &kit, sets: &["host", "qemu"], time_limit: Duration::from_secs(1800) };
    Ok(host.run(&[kit.add_this_program()?.into()])?.into())
}

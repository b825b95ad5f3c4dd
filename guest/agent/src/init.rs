//! Boots from the initramfs to systemd. There is no udev and no network manager to wait for.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use nix::sys::reboot::{RebootMode, reboot};
use slipway_guest::boot::{self, ADDRESS_FOR_NODES, BootConfig, Network};

use crate::mounting::attach;
use crate::packages::{self, Packages};
use crate::relay::REMOTE_CLIENTS_IPV6;
use crate::{clusters, data_disk, emulators, kernel, shares};

/// The data disk's mount point in the initramfs.
const EARLY_DATA_DISK: &str = "/data";

pub fn run() -> Result<Infallible> {
    println!("slipway-agent: mounting the system disk");
    attach("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    load_early_modules()?;
    let has_data_disk = data_disk::mount_if_sound(EARLY_DATA_DISK);
    let packages =
        if has_data_disk { packages::choose(EARLY_DATA_DISK) } else { Packages::Withheld };
    enter_system_disk(&packages, has_data_disk)?;
    let config = crate::boot_config()?;
    if config.is_emulated
        && let Err(error) = switch_tasks_rarely()
    {
        println!("slipway-agent: cannot tune the scheduler: {error:#}");
    }

    std::thread::scope(|scope| {
        let network = scope.spawn(|| {
            kernel::prepare()?;
            start_network(&config).and_then(|()| emulators::register(&config))
        });
        data_disk::attach(config.data_disk_is_new, has_data_disk)?;
        packages.announce()?;
        shares::make_placeholders();
        shares::attach_all(&config)?;
        shares::cover(&config.covered)?;
        trust_certificates()?;
        network.join().unwrap_or_else(|_| Err(anyhow!("the network's set-up failed")))
    })?;

    if let Err(error) = clusters::block_recorded_ranges() {
        println!("slipway-agent: cannot block the clusters' ranges: {error:#}");
    }

    println!("slipway-agent: starting systemd");
    Err(Command::new("/usr/lib/systemd/systemd").exec()).context("cannot start systemd")
}

pub fn power_off() {
    nix::unistd::sync();
    // The console must not lose the last line.
    let _ = nix::sys::termios::tcdrain(std::io::stderr());
    let _ = reboot(RebootMode::RB_POWER_OFF);
}

fn load_early_modules() -> Result<()> {
    let mut modules: Vec<_> = fs::read_dir("/modules")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    modules.sort();
    for module in modules {
        finit_module(File::open(&module)?, c"", ModuleInitFlags::empty())
            .with_context(|| format!("cannot load {}", module.display()))?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Makes the root an overlay of the system disk, the user's packages, and the host's boot files in
/// memory.
fn enter_system_disk(packages: &Packages, has_data_disk: bool) -> Result<()> {
    attach("/dev/vda", "/system", "erofs", MsFlags::MS_RDONLY, "")
        .context("the system disk is damaged; delete the image from Slipway's cache")?;
    fs::create_dir("/work")?;
    let top = format!("/{}", boot::ROOT_OVERLAY);
    let middle = match packages {
        Packages::Layer(directory) => format!("{}:", directory.display()),
        _ => String::new(),
    };
    let layers = format!("lowerdir={middle}/system,upperdir={top},workdir=/work");
    attach("root", "/new", "overlay", MsFlags::empty(), &layers)?;
    attach(&top, &format!("/new{}", packages::CHANGES), "", MsFlags::MS_BIND, "")?;
    if has_data_disk {
        attach(EARLY_DATA_DISK, &format!("/new{}", boot::DATA_DISK), "", MsFlags::MS_MOVE, "")?;
    }
    attach("/dev", "/new/dev", "", MsFlags::MS_MOVE, "")?;
    let no_programs = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    attach("proc", "/new/proc", "proc", no_programs, "")?;
    attach("sysfs", "/new/sys", "sysfs", no_programs, "")?;
    make_runtime_directories("/new/run")?;
    std::env::set_current_dir("/new")?;
    attach(".", "/", "", MsFlags::MS_MOVE, "")?;
    nix::unistd::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

/// Replaces systemd-tmpfiles, which does not run.
fn make_runtime_directories(run: &str) -> Result<()> {
    attach("tmpfs", run, "tmpfs", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=755,size=20%")?;
    for (name, mode) in [("lock", 0o1777), ("sshd", 0o755)] {
        let path = format!("{run}/{name}");
        fs::create_dir(&path)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// An emulator discards its translations at each change of address space, so under load a context
/// switch costs more than the latency that it saves.
fn switch_tasks_rarely() -> Result<()> {
    // Every process inherits this.
    nix::sys::prctl::set_timerslack(4_000_000)?;
    attach("debugfs", "/sys/kernel/debug", "debugfs", MsFlags::MS_NOSUID, "")?;
    fs::write("/sys/kernel/debug/sched/features", "NO_WAKEUP_PREEMPTION")?;
    fs::write("/sys/kernel/debug/sched/base_slice_ns", "20000000")?;
    Ok(nix::mount::umount("/sys/kernel/debug")?)
}

fn start_network(config: &BootConfig) -> Result<()> {
    let mut script = format!(
        "link set lo up\n\
         link set eth0 up\n\
         route add local {ADDRESS_FOR_NODES}/32 dev lo\n\
         route add local {REMOTE_CLIENTS_IPV6}/128 dev lo\n"
    );
    for Network { address, prefix_length, gateway } in &config.networks {
        // Nothing else on the link can have the address, and duplicate address detection would
        // delay it by a second.
        let flags = if address.is_ipv6() { "nodad" } else { "" };
        script += &format!(
            "address add {address}/{prefix_length} dev eth0 {flags}\n\
             route add default via {gateway}\n"
        );
    }
    let mut ip =
        Command::new("/usr/sbin/ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    ip.stdin.take().context("no pipe to ip")?.write_all(script.as_bytes())?;
    ensure!(ip.wait()?.success(), "cannot configure eth0");
    Ok(())
}

/// `update-ca-certificates` would take seconds.
fn trust_certificates() -> Result<()> {
    let further = fs::read(format!("/{}", boot::CERTIFICATES_PATH))?;
    if !further.is_empty() {
        let bundle = File::options().append(true).open(boot::CERTIFICATE_BUNDLE);
        bundle?.write_all(&further)?;
    }
    Ok(())
}

//! QEMU's command line. It uses our disk, network, vsock and file devices by vhost-user.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use slipway_images::Architecture;
use slipway_vmm::virtio::{Device, vhost_user};
use slipway_vmm::{VmConfig, devices};

use super::version::{QemuVersion, qemu_program};
use crate::driver::process::Vm;

/// The board and the processor, without the features that make an emulated guest slower.
const MODELS: [&str; 2] = match Architecture::HOST {
    // The board has no timer but the processor's, so all keep to a slowed clock. With these features
    // the processor would copy memory a byte at a time, and walk five levels of page tables.
    Architecture::Amd64 => [
        "microvm,acpi=on,pcie=on,rtc=on,pit=off,pic=off",
        "max,erms=off,fsrm=off,la57=off,pku=off,svm=off",
    ],
    // This one neither signs its pointers nor has long vectors.
    Architecture::Arm64 => ["virt,gic-version=3", "neoverse-n1"],
};

/// Above any kernel, and below the end of the smallest machine.
const INITRAMFS_ADDRESS: u64 = 256 << 20;
/// QEMU 7.2 crashes if an emulated guest gives MSI-X vectors to a vhost-user network card: it takes
/// them for KVM's. This is the first release that has been seen not to.
const FIRST_WITH_NETWORK_VECTORS: QemuVersion = QemuVersion(10, 0);

/// A comma would end the value of one of QEMU's options.
fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// The devices that QEMU uses by vhost-user, each with its socket. Dropping this waits until they are closed.
#[derive(Default)]
struct VhostUserServers {
    backends: vhost_user::Backends,
    threads: Vec<(PathBuf, JoinHandle<()>)>,
}

impl VhostUserServers {
    /// Serves `device` at `path`, and returns the option by which QEMU connects to it.
    fn serve(&mut self, name: &str, device: Box<dyn Device>, path: &Path) -> Result<String> {
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        let backends = self.backends.clone();
        let serve = move || {
            if let Err(error) =
                listener.accept().and_then(|(socket, _)| backends.serve(device, socket))
            {
                let _ = writeln!(io::stderr(), "a vhost-user device has stopped: {error}");
            }
        };
        self.threads.push((path.into(), thread::spawn(serve)));
        Ok(format!("socket,id={name},path={}", option_value(path)))
    }
}

impl Drop for VhostUserServers {
    fn drop(&mut self) {
        for (socket, thread) in self.threads.drain(..) {
            // In case QEMU never came for it.
            let is_gone = UnixStream::connect(&socket).is_err() && !socket.exists();
            if !is_gone {
                let _ = thread.join();
            }
        }
    }
}

fn add_boot_files(qemu: &mut Command, config: &VmConfig) -> Result<()> {
    let initramfs = &config.initramfs;
    let command_line = &config.command_line;
    qemu.arg("-kernel").arg(&config.kernel);
    if Architecture::HOST == Architecture::Arm64 {
        qemu.args(["-append", command_line, "-initrd"]).arg(initramfs);
        return Ok(());
    }
    // `-initrd` would put it at the top of memory, over this board's ACPI tables.
    let size = fs::metadata(initramfs)
        .with_context(|| format!("cannot read {}", initramfs.display()))?
        .len();
    let loader =
        format!("loader,force-raw=on,addr={INITRAMFS_ADDRESS},file={}", option_value(initramfs));
    qemu.args(["-device", &loader]);
    // Linux reads `initrdmem` too late to keep those pages from other uses, and `memmap` does that.
    let reserved = size.next_multiple_of(2 << 20);
    let place =
        format!("initrdmem={INITRAMFS_ADDRESS},{size} memmap={reserved}${INITRAMFS_ADDRESS}");
    qemu.args(["-append", &format!("{command_line} {place}")]);
    Ok(())
}

pub fn start(config: &VmConfig, version: QemuVersion) -> Result<Vm> {
    let mut qemu = Command::new(qemu_program());
    let mut servers = VhostUserServers::default();
    qemu.args([
        "-nodefaults",
        "-no-user-config",
        "-no-reboot",
        "-display",
        "none",
        "-serial",
        "stdio",
    ])
    .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"])
    .args(["-machine", &format!("{},memory-backend=ram", MODELS[0]), "-cpu", MODELS[1]])
    // The most room that QEMU can have for translated code. Several nodes outgrow the usual 1 GiB.
    .args(["-accel", "tcg,thread=multi,tb-size=2047"])
    .args(["-smp", &config.cpus.to_string(), "-m", &format!("{}B", config.memory_bytes)])
    .args([
        "-object",
        &format!("memory-backend-memfd,id=ram,share=on,size={}", config.memory_bytes),
    ]);
    add_boot_files(&mut qemu, config)?;
    for (index, disk) in config.disks.iter().enumerate() {
        // A machine's own, which may have layers, and must outlast a full disk of the host's.
        if let Some(vsock) = config.vsock.as_ref().filter(|_| !disk.read_only) {
            let name = format!("disk{index}");
            let socket = vsock.socket.with_file_name(format!("{name}.sock"));
            qemu.args(["-chardev", &servers.serve(&name, devices::disk(disk)?, &socket)?]);
            qemu.args([
                "-device",
                &format!("vhost-user-blk-pci,chardev={name},num-queues=1,queue-size=256"),
            ]);
            continue;
        }
        let access = if disk.read_only { "readonly=on" } else { "discard=unmap,werror=report" };
        qemu.args([
            "-drive",
            &format!(
                "if=none,id=disk{index},format=raw,{access},file={}",
                option_value(&disk.path)
            ),
        ]);
        qemu.args(["-device", &format!("virtio-blk-pci,drive=disk{index}")]);
    }
    if let Some(vsock) = &config.vsock {
        let beside = |name: &str| vsock.socket.with_file_name(name);
        qemu.args([
            "-chardev",
            &servers.serve("vsock", devices::vsock(vsock)?, &beside("vsock.sock"))?,
        ]);
        qemu.args(["-device", "vhost-user-vsock-pci,chardev=vsock"]);
        if let Some(network) = &config.network {
            let mac = slipway_net::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
            qemu.args([
                "-chardev",
                &servers.serve("net", devices::network(network), &beside("net.sock"))?,
            ]);
            qemu.args(["-netdev", "vhost-user,id=net,chardev=net"]);
            let vectors = if version < FIRST_WITH_NETWORK_VECTORS { ",vectors=0" } else { "" };
            qemu.args([
                "-device",
                &format!("virtio-net-pci,netdev=net,mac={mac},romfile={vectors}"),
            ]);
        }
    }
    for share in &config.shares {
        let tag = &share.tag;
        let socket = share.changes_socket.with_extension("vu");
        qemu.args(["-chardev", &servers.serve(tag, devices::share(share)?, &socket)?]);
        qemu.args([
            "-device",
            &format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=512"),
        ]);
    }
    qemu.args([
        "-device",
        "virtio-rng-pci",
        "-device",
        "virtio-balloon-pci,free-page-reporting=on",
    ]);
    let vm = Vm::spawn(qemu).with_context(|| format!("cannot run {}", qemu_program()))?;
    Ok(vm.served_by(servers.backends.clone()).outlived_by(servers))
}

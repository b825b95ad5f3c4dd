//! QEMU's command line. It uses our disk, network, vsock and file devices by vhost-user.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use command_fds::CommandFdExt;
use slipway_images::Architecture;
use slipway_vmm::VmConfig;

use super::devices::{self, Served};
use super::version::{QemuVersion, qemu_program};
use super::vsock_slot;

/// The board and the processor, without the features that make an emulated guest slower.
const MODELS: [&str; 2] = match Architecture::HOST {
    // The board's only timer is the CPU's, so everything follows the slowed clock. With the
    // disabled features, the CPU would copy memory a byte at a time and walk five levels of page
    // tables.
    Architecture::Amd64 => [
        "microvm,acpi=on,pcie=on,rtc=on,pit=off,pic=off",
        "max,erms=off,fsrm=off,la57=off,pku=off,svm=off",
    ],
    // This CPU model has neither pointer authentication nor SVE.
    Architecture::Arm64 => ["virt,gic-version=3", "neoverse-n1"],
};

/// This address is above any kernel, and within the smallest machine's memory.
const INITRAMFS_ADDRESS: u64 = 256 << 20;
/// QEMU 7.2 crashes if an emulated guest gives MSI-X vectors to a vhost-user network card: it takes
/// them for KVM's. This is the first release that has been seen not to.
const FIRST_WITH_NETWORK_VECTORS: QemuVersion = QemuVersion(10, 0);

/// A comma would end the value of one of QEMU's options.
fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// QEMU eventually fills its translation cache, whatever the guest still runs. Several nodes
/// outgrow the default of 1 GiB, and the maximum is 2 GiB.
fn translation_cache_mib(config: &VmConfig) -> u64 {
    ((config.memory_bytes >> 20) / 2).clamp(512, 2047)
}

fn add_boot_files(qemu: &mut Command, config: &VmConfig, command_line: &str) -> Result<()> {
    let initramfs = &config.initramfs;
    qemu.arg("-kernel").arg(&config.kernel);
    if Architecture::HOST == Architecture::Arm64 {
        qemu.args(["-append", command_line, "-initrd"]).arg(initramfs);
        return Ok(());
    }
    // `-initrd` would put the initramfs at the top of memory, over this board's ACPI tables.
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

/// With room for only one CPU, QEMU emulates locked instructions without their memory barrier.
/// Linux's virtio drivers need that barrier, since our devices run beside the CPU. Without it a
/// notification is lost now and then, and the device hangs.
fn processors(cpus: u8) -> String {
    format!("{cpus},maxcpus={}", cpus.max(2))
}

/// A saved guest depends on the board, the devices and their order. With `is_saved`, QEMU waits for
/// the incoming state.
pub fn of(config: &VmConfig, version: QemuVersion, ram: &File, is_saved: bool) -> Result<Command> {
    let mut qemu = Command::new(qemu_program());
    let ram = ram.try_clone()?;
    let ram_path = format!("/proc/self/fd/{}", ram.as_raw_fd());
    qemu.preserved_fds(vec![ram.into()]);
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
    .args(["-accel", &format!("tcg,thread=multi,tb-size={}", translation_cache_mib(config))])
    .args(["-smp", &processors(config.cpus), "-m", &format!("{}B", config.memory_bytes)])
    .args([
        "-object",
        &format!(
            "memory-backend-file,id=ram,share=on,mem-path={ram_path},size={}",
            config.memory_bytes
        ),
    ]);
    if is_saved {
        qemu.args(["-S", "-incoming", "defer"]);
    }
    let served = devices::served(config);
    let has_slot = version.can_save() && !served.is_empty();
    let for_slot = if has_slot { vsock_slot::KERNEL_ARGUMENTS } else { "" };
    add_boot_files(&mut qemu, config, &format!("{}{for_slot}", config.command_line))?;
    let is_qemus = |(_, disk): &(_, &slipway_vmm::Disk)| disk.read_only || served.is_empty();
    for (index, disk) in config.disks.iter().enumerate().filter(is_qemus) {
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
    for (name, socket, device) in served {
        qemu.args(["-chardev", &format!("socket,id={name},path={}", option_value(&socket))]);
        let device = match device {
            Served::Disk(_) => {
                format!("vhost-user-blk-pci,chardev={name},num-queues=1,queue-size=256")
            }
            Served::Vsock(_) if has_slot => {
                qemu.args(["-device", &vsock_slot::port()]);
                if is_saved {
                    continue;
                }
                vsock_slot::device().to_string()
            }
            Served::Vsock(_) => format!("vhost-user-vsock-pci,chardev={name}"),
            Served::Share(_, queues) => {
                format!(
                    "vhost-user-fs-pci,chardev={name},tag={name},queue-size=512,num-request-queues={queues}"
                )
            }
            Served::Network(_) => {
                qemu.args(["-netdev", &format!("vhost-user,id={name},chardev={name}")]);
                let mac = slipway_net::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
                let vectors = if version < FIRST_WITH_NETWORK_VECTORS { ",vectors=0" } else { "" };
                format!("virtio-net-pci,netdev={name},mac={mac},romfile={vectors}")
            }
        };
        qemu.args(["-device", &device]);
    }
    qemu.args([
        "-device",
        "virtio-rng-pci",
        "-device",
        "virtio-balloon-pci,free-page-reporting=on",
    ]);
    Ok(qemu)
}

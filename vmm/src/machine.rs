//! Puts a machine together and runs it.

use std::io::Write;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Cap, Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::console::Console;
use crate::error::{During, Error, Result};
use crate::pci::Bus;
use crate::virtio::{Balloon, Block, Device, Entropy, Fs, Net, VirtioPci, Vsock};
use crate::wiring::KvmWiring;
use crate::{Memory, VmConfig, arch, vcpu};

const MAX_COMMAND_LINE: usize = 2047;

/// How the guest ended its own run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    PowerOff,
    /// Also a triple fault, and a panic if the kernel is told to reboot after one.
    Reboot,
}

/// Boots the machine, copies its console to `console`, and returns when it has stopped.
pub fn run(config: &VmConfig, console: impl Write + Send + 'static) -> Result<Exit> {
    if !(1..=arch::MAX_CPUS).contains(&config.cpus) {
        return Err(Error::new(
            "create the machine",
            format!("it needs 1 to {} CPUs", arch::MAX_CPUS),
        ));
    }
    if config.command_line.len() > MAX_COMMAND_LINE {
        let cause = format!("the kernel's command line is past {MAX_COMMAND_LINE} bytes");
        return Err(Error::new("create the machine", cause));
    }
    // Declared before the VM, so that it is unmapped after it.
    let memory = Memory::anonymous(&arch::ram_ranges(config.memory_bytes))
        .during(format_args!("reserve {} MiB of memory", config.memory_bytes >> 20))?;
    let kvm = open_kvm()?;
    let vm = Arc::new(kvm.create_vm().during("create a KVM machine")?);
    give_memory(&vm, &memory)?;
    let vcpus = arch::prepare(&kvm, &vm, config, &memory)?;

    let (wiring, mut bus) = (KvmWiring::new(Arc::clone(&vm))?, Bus::default());
    for (index, device) in devices(config)?.into_iter().enumerate() {
        let (address, wiring) = (arch::bar_address(index), wiring.for_slot(bus.next_slot()));
        bus.add(
            VirtioPci::new(device, address, memory.clone(), wiring).during("create a device")?,
        )?;
    }
    let platform =
        arch::Platform::new(&vm, bus, Console::new(console).during("start the console")?)?;
    vcpu::run_all(vcpus, Arc::new(platform))
}

fn open_kvm() -> Result<Kvm> {
    let kvm = Kvm::new().during("open /dev/kvm")?;
    for capability in [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::IrqRouting, Cap::UserMemory] {
        if !kvm.check_extension(capability) {
            return Err(Error::new(
                "use /dev/kvm",
                format!("it lacks the capability {capability:?}"),
            ));
        }
    }
    Ok(kvm)
}

fn give_memory(vm: &VmFd, memory: &Memory) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let description = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and `run` keeps them mapped until the VM is gone.
        unsafe { vm.set_user_memory_region(description) }.during("give the guest its memory")?;
    }
    Ok(())
}

fn devices(config: &VmConfig) -> Result<Vec<Box<dyn Device>>> {
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for disk in &config.disks {
        devices.push(Box::new(
            Block::open(disk).during(format_args!("open {}", disk.path.display()))?,
        ));
    }
    if let Some(network) = &config.network {
        devices.push(Box::new(Net::new(network.clone())));
    }
    if let Some(vsock) = &config.vsock {
        devices.push(Box::new(
            Vsock::listen(vsock).during(format_args!("listen at {}", vsock.socket.display()))?,
        ));
    }
    for share in &config.shares {
        devices.push(Box::new(
            Fs::open(share).during(format_args!("share {}", share.root.display()))?,
        ));
    }
    devices.push(Box::new(Entropy));
    devices.push(Box::new(Balloon));
    Ok(devices)
}

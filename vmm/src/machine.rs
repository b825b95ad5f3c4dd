//! Puts a machine together and runs it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::bus::Bus;
use crate::console::Console;
use crate::error::{During, Error, Result};
use crate::memory::image::{self, Chunks, PageMap};
use crate::saved::{self, Origin, RESTORING, State};
use crate::vcpu::{Observer, Threads};
use crate::virtio::VirtioPci;
use crate::wiring::KvmWiring;
use crate::{Exit, Memory, VmConfig, arch};

const MAX_COMMAND_LINE: usize = 2047;

/// A running machine. Dropping it stops the guest without a shutdown. The fields are dropped in
/// order, and each needs the later ones.
pub struct Machine {
    threads: Threads,
    /// The vCPUs, while they have no threads.
    paused: Vec<VcpuFd>,
    platform: Arc<arch::Platform>,
    processors: arch::Processors,
    vm: Arc<VmFd>,
    memory: Memory,
    mapped: Chunks,
    page_map: PageMap,
    origin: Origin,
    size: (u8, u64),
    observer: Observer,
}

impl Machine {
    /// Boots the machine, or loads the directory `saved` and stays paused. The disks must be
    /// unchanged since that save. `ended` is called when the guest stops. The calling thread is
    /// [confined](crate::confine).
    pub fn start(
        config: &VmConfig,
        saved: Option<&Path>,
        console: impl Write + Send + 'static,
        ended: impl Fn(Result<Exit>) + Send + Sync + 'static,
    ) -> Result<Self> {
        check(config)?;
        let size = (config.cpus, config.memory_bytes);
        let state = saved.map(State::read).transpose()?;
        if state.as_ref().is_some_and(|state| state.size != size) {
            return Err(Error::new(
                RESTORING,
                "it was saved with a different CPU count or memory size",
            ));
        }
        let memory = Memory::anonymous(&arch::ram_ranges(config.memory_bytes))
            .during(format_args!("reserve {} MiB of memory", config.memory_bytes >> 20))?;
        if let Some((directory, state)) = saved.zip(state.as_ref()) {
            let file = File::open(directory.join(saved::MEMORY)).during(RESTORING)?;
            // SAFETY: the memory has only just been made.
            unsafe { image::map(&memory, &state.chunks, &file) }.during(RESTORING)?;
        }
        let kvm = open_kvm()?;
        let vm = Arc::new(kvm.create_vm().during("create a KVM machine")?);
        give_memory(&vm, &memory)?;
        let (processors, paused) = match &state {
            Some(state) => arch::Processors::restore(&kvm, &vm, &state.processors),
            None => arch::Processors::boot(&kvm, &vm, config, &memory),
        }?;

        let bus = plug_devices(config, &vm, &memory)?;
        let page_map = PageMap::open();
        let origin = Origin::here()?;
        // All files are open by now, and no thread has been started.
        crate::confine(config)?;
        let console = Console::new(console).during("start the console")?;
        let platform =
            arch::Platform::new(&vm, bus, console, state.as_ref().map(|state| &state.platform))?;
        let mut mapped = Chunks::new();
        if let Some(state) = state {
            platform.pci.restore(state.devices).during(RESTORING)?;
            arch::announce_new_generation(&vm, &memory)?;
            mapped = state.chunks;
        }
        let threads = Threads::default();
        let platform = Arc::new(platform);
        let observer = Arc::new(ended);
        let mut machine = Self {
            threads,
            paused,
            platform,
            processors,
            vm,
            memory,
            mapped,
            page_map,
            origin,
            size,
            observer,
        };
        if saved.is_none() {
            machine.resume()?;
        }
        Ok(machine)
    }

    /// Pauses the machine and syncs its disks. The machine stays paused even if this fails.
    pub fn quiesce(&mut self) -> Result<()> {
        self.paused.extend(self.threads.stop());
        self.platform.pci.quiesce().during("sync the disk")
    }

    /// Gives a quiesced machine [other files](crate::disk::open_files) for the disk that it writes.
    pub fn replace_disk(&mut self, files: Vec<File>) -> Result<()> {
        self.platform.pci.replace_disk(files).during("change the disk's layers")
    }

    /// Writes everything but the disks into `directory`, which must be the configuration's
    /// `save_directory`. The machine stays paused, even if this fails.
    pub fn save(&mut self, directory: &Path) -> Result<()> {
        const SAVING: &str = "save the machine";
        self.quiesce()?;
        let devices = self.platform.pci.save();
        // Save the processors before the memory, because KVM writes part of their state there.
        let processors = self.processors.save(&self.vm, &self.paused)?;
        let file = File::create_new(directory.join(saved::MEMORY)).during(SAVING)?;
        // SAFETY: the vCPUs and the devices have just been paused.
        let chunks = unsafe { image::write(&self.memory, &self.page_map, &self.mapped, &file) }
            .during(SAVING)?;
        let origin = self.origin.clone();
        let size = self.size;
        let platform = self.platform.save();
        State { origin, size, chunks, processors, platform, devices }
            .write(directory)
            .during(SAVING)
    }

    pub fn resume(&mut self) -> Result<()> {
        if !self.paused.is_empty() {
            self.platform.pci.resume();
            self.threads =
                Threads::start(std::mem::take(&mut self.paused), &self.platform, &self.observer)?;
        }
        Ok(())
    }
}

fn check(config: &VmConfig) -> Result<()> {
    let refuse = |cause: String| Err(Error::new("create the machine", cause));
    if !(1..=arch::MAX_CPUS).contains(&config.cpus) {
        return refuse(format!("it needs 1 to {} CPUs", arch::MAX_CPUS));
    }
    if config.command_line.len() > MAX_COMMAND_LINE {
        return refuse(format!("the kernel's command line exceeds {MAX_COMMAND_LINE} bytes"));
    }
    Ok(())
}

fn plug_devices(config: &VmConfig, vm: &Arc<VmFd>, memory: &Memory) -> Result<Bus> {
    let wiring = KvmWiring::new(Arc::clone(vm))?;
    let mut bus = Bus::default();
    for (index, device) in crate::devices::all(config)?.into_iter().enumerate() {
        let address = arch::bar_address(index);
        let wiring = wiring.for_slot(bus.next_slot());
        bus.add(
            VirtioPci::new(device, address, memory.clone(), wiring).during("create a device")?,
        )?;
    }
    Ok(bus)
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
        // SAFETY: the regions do not overlap, and `Machine` keeps them mapped until the VM is gone.
        unsafe { vm.set_user_memory_region(description) }.during("give the guest its memory")?;
    }
    Ok(())
}

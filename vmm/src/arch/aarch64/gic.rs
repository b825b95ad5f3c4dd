//! KVM's GICv3, with the translation service (ITS) through which MSI-X messages reach it.
//!
//! The offsets and the order of a restore are those of `Documentation/virt/kvm/devices/arm-vgic-*`.

use kvm_bindings::{
    KVM_DEV_ARM_ITS_RESTORE_TABLES, KVM_DEV_ARM_ITS_SAVE_TABLES, KVM_DEV_ARM_VGIC_CTRL_INIT,
    KVM_DEV_ARM_VGIC_GRP_ADDR as ADDRESSES, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS as CPU_INTERFACE,
    KVM_DEV_ARM_VGIC_GRP_CTRL as CONTROL, KVM_DEV_ARM_VGIC_GRP_DIST_REGS as DISTRIBUTOR,
    KVM_DEV_ARM_VGIC_GRP_ITS_REGS as TRANSLATOR, KVM_DEV_ARM_VGIC_GRP_NR_IRQS,
    KVM_DEV_ARM_VGIC_GRP_REDIST_REGS as REDISTRIBUTOR, KVM_DEV_ARM_VGIC_SAVE_PENDING_TABLES,
    KVM_VGIC_ITS_ADDR_TYPE, KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST,
    kvm_create_device, kvm_device_attr, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS as ITS,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3 as GIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::{WIRED_INTERRUPTS, layout};
use crate::error::{During, Error, Result};

pub const PRIVATE_INTERRUPTS: u32 = 32;

/// Runs of registers: the first one's offset, and their number. The distributor's cover the 32
/// shared interrupts: identity, control, groups, triggers, priorities, routes, enabled, pending and
/// active.
const OF_THE_DISTRIBUTOR: [(u64, u64); 9] = [
    (0x8, 1),
    (0x0, 1),
    (0x84, 1),
    (0xc08, 2),
    (0x420, 8),
    (0x6100, 64),
    (0x104, 1),
    (0x204, 1),
    (0x304, 1),
];
/// The tables' addresses and control, and then the same as above for the private interrupts.
const OF_A_REDISTRIBUTOR: [(u64, u64); 8] = [
    (0x70, 4),
    (0x0, 1),
    (0x1_0080, 1),
    (0x1_0c00, 2),
    (0x1_0400, 8),
    (0x1_0100, 1),
    (0x1_0200, 1),
    (0x1_0300, 1),
];
/// By their encodings: SRE, CTLR, IGRPEN0 and 1, PMR, BPR0 and 1, and the first active priorities.
const OF_A_CPU: [u64; 9] = [0xc665, 0xc664, 0xc666, 0xc667, 0xc230, 0xc643, 0xc663, 0xc644, 0xc648];
/// The further active priorities, which only some processors have.
const OF_SOME_CPUS: [u64; 6] = [0xc645, 0xc646, 0xc647, 0xc649, 0xc64a, 0xc64b];
/// CBASER, IIDR, CREADR, CWRITER, two BASERs, and last the control.
const OF_THE_TRANSLATOR: [u64; 7] = [0x80, 0x4, 0x90, 0x88, 0x100, 0x108, TRANSLATOR_CONTROL];
const TRANSLATOR_CONTROL: u64 = 0;

/// Each register's group, attribute and value, in the order of a restore.
pub type GicState = Vec<(u32, u64, u64)>;

pub struct Gic {
    main: DeviceFd,
    translator: DeviceFd,
}

/// Where KVM wants only 32 bits, they are the value's first four bytes.
fn set(device: &DeviceFd, group: u32, attribute: impl Into<u64>, value: u64) -> Result<()> {
    let attr = attribute.into();
    let addr = (&raw const value).expose_provenance() as u64;
    device
        .set_device_attr(&kvm_device_attr { flags: 0, group, attr, addr })
        .during(format_args!("set up the interrupt controller, at {group}:{attr:#x}"))
}

impl Gic {
    pub fn create(vm: &VmFd) -> Result<Self> {
        let create = |type_: u32| {
            vm.create_device(&mut kvm_create_device { type_, fd: 0, flags: 0 }).map_err(|error| {
                let hint = "A host with an older interrupt controller, such as a Raspberry Pi, can \
                            only emulate; use `--backend qemu`";
                Error::new("create a GICv3", format!("{error}. {hint}"))
            })
        };
        let main = create(GIC_V3)?;
        let translator = create(ITS)?;
        set(&main, ADDRESSES, KVM_VGIC_V3_ADDR_TYPE_DIST, layout::GIC_DISTRIBUTOR.start)?;
        set(&main, ADDRESSES, KVM_VGIC_V3_ADDR_TYPE_REDIST, layout::GIC_REDISTRIBUTORS.start)?;
        set(&translator, ADDRESSES, KVM_VGIC_ITS_ADDR_TYPE, layout::GIC_TRANSLATOR.start)?;
        set(
            &main,
            KVM_DEV_ARM_VGIC_GRP_NR_IRQS,
            0_u32,
            (PRIVATE_INTERRUPTS + WIRED_INTERRUPTS.1).into(),
        )?;
        set(&translator, CONTROL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0)?;
        set(&main, CONTROL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0)?;
        Ok(Self { main, translator })
    }

    fn part(&self, group: u32) -> &DeviceFd {
        if group == TRANSLATOR { &self.translator } else { &self.main }
    }

    fn read(&self, group: u32, attr: u64) -> Result<(u32, u64, u64)> {
        let mut value = 0_u64;
        let addr = (&raw mut value).expose_provenance() as u64;
        // SAFETY: KVM writes at most eight bytes, to `value`.
        unsafe {
            self.part(group).get_device_attr(&mut kvm_device_attr { flags: 0, group, attr, addr })
        }
        .during(format_args!("read the interrupt controller, at {group}:{attr:#x}"))?;
        Ok((group, attr, value))
    }

    /// Returns the registers. KVM writes the pending and translation tables into guest memory.
    pub fn save(&self, affinities: &[u64]) -> Result<GicState> {
        set(&self.main, CONTROL, KVM_DEV_ARM_VGIC_SAVE_PENDING_TABLES, 0)?;
        set(&self.translator, CONTROL, KVM_DEV_ARM_ITS_SAVE_TABLES, 0)?;
        let offsets = |(first, count): (u64, u64)| (0..count).map(move |index| first + 4 * index);
        let mut state = Vec::from_iter(
            OF_THE_DISTRIBUTOR.into_iter().flat_map(offsets).map(|at| self.read(DISTRIBUTOR, at)),
        );
        // KVM's affinities have no fourth level.
        for cpu in affinities.iter().map(|affinity| affinity << 32) {
            let redistributor = OF_A_REDISTRIBUTOR.into_iter().flat_map(offsets);
            state.extend(redistributor.map(|at| self.read(REDISTRIBUTOR, cpu | at)));
            state.extend(OF_A_CPU.map(|at| self.read(CPU_INTERFACE, cpu | at)));
            state.extend(
                OF_SOME_CPUS
                    .map(|at| self.read(CPU_INTERFACE, cpu | at))
                    .into_iter()
                    .filter(Result::is_ok),
            );
        }
        state.extend(OF_THE_TRANSLATOR.map(|at| self.read(TRANSLATOR, at)));
        state.into_iter().collect()
    }

    pub fn restore(&self, state: &GicState) -> Result<()> {
        state.iter().try_for_each(|&(group, attribute, value)| {
            if (group, attribute) == (TRANSLATOR, TRANSLATOR_CONTROL) {
                set(&self.translator, CONTROL, KVM_DEV_ARM_ITS_RESTORE_TABLES, 0)?;
            }
            set(self.part(group), group, attribute, value)
        })
    }
}

//! KVM's GICv3, with the translation service (ITS) through which MSI-X messages reach it.

use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_DEV_ARM_VGIC_GRP_CTRL,
    KVM_DEV_ARM_VGIC_GRP_NR_IRQS, KVM_VGIC_ITS_ADDR_TYPE, KVM_VGIC_V3_ADDR_TYPE_DIST,
    KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS as ITS,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3 as GIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::{WIRED_INTERRUPTS, layout};
use crate::error::{During, Error, Result};

const PRIVATE_INTERRUPTS: u32 = 32;

fn set<T>(device: &DeviceFd, group: u32, attribute: u32, value: T) -> Result<()> {
    let addr = (&raw const value).expose_provenance() as u64;
    device
        .set_device_attr(&kvm_device_attr { flags: 0, group, attr: attribute.into(), addr })
        .during("set up the interrupt controller")
}

/// Both parts last as long as the machine does.
pub fn create(vm: &VmFd) -> Result<()> {
    let create = |type_: u32| {
        vm.create_device(&mut kvm_create_device { type_, fd: 0, flags: 0 }).map_err(|error| {
            Error::new(
                "create a GICv3",
                format!(
                    "{error}. A host with an older interrupt controller, such as a Raspberry Pi, \
                     can only emulate; use `--backend qemu`"
                ),
            )
        })
    };
    let (gic, translator) = (create(GIC_V3)?, create(ITS)?);
    for (device, part, place) in [
        (&gic, KVM_VGIC_V3_ADDR_TYPE_DIST, layout::GIC_DISTRIBUTOR),
        (&gic, KVM_VGIC_V3_ADDR_TYPE_REDIST, layout::GIC_REDISTRIBUTORS),
        (&translator, KVM_VGIC_ITS_ADDR_TYPE, layout::GIC_TRANSLATOR),
    ] {
        set(device, KVM_DEV_ARM_VGIC_GRP_ADDR, part, place.start)?;
    }
    set(&gic, KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, PRIVATE_INTERRUPTS + WIRED_INTERRUPTS.1)?;
    [translator, gic]
        .iter()
        .try_for_each(|part| set(part, KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, ()))
}

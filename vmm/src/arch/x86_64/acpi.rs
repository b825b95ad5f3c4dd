//! The tables of a hardware-reduced ACPI machine.

use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpaceCacheable};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::layout;

const OEM: [u8; 6] = *b"SLPWAY";
const TABLE: [u8; 8] = *b"SLIPWAY ";
const HEADER_BYTES: u32 = 36;
/// The sleep type that `_S5_` announces for power-off.
pub const SLEEP_TYPE_OFF: u8 = 5;
pub const RESET_VALUE: u8 = 1;

/// All tables, laid out for `layout::ACPI_TABLES` with the root pointer first.
pub fn tables(cpus: u8) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&dsdt());
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(cpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;
    let port =
        |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    // With the 8042 bit clear too, the guest probes for no legacy device.
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = RESET_VALUE;
    fadt.finalize()
}

fn madt(cpus: u8) -> Sdt {
    let mut madt = Sdt::new(*b"APIC", HEADER_BYTES, 5, OEM, TABLE, 1);
    madt.append(layout::LOCAL_APIC);
    // No flags: there is no 8259.
    madt.append(0_u32);
    for cpu in 0..cpus {
        // A local APIC: type, length, processor, APIC identifier, enabled.
        madt.append_slice(&[0, 8, cpu, cpu, 1, 0, 0, 0]);
    }
    // The I/O APIC: type, length, identifier; then its address and first line.
    madt.append_slice(&[1, 12, 0, 0]);
    madt.append(layout::IO_APIC);
    madt.append(0_u32);
    madt
}

fn dsdt() -> Sdt {
    let name = |path: &str, value: &dyn Aml| aml::Name::new(path.into(), value);
    let first = layout::PCI_WINDOW as u32;
    let last = (layout::PCI_WINDOW + layout::PCI_WINDOW_BYTES - 1) as u32;
    let pci_resources = name(
        "_CRS",
        &aml::ResourceTemplate::new(vec![
            &aml::AddressSpace::new_bus_number(0_u16, 0),
            &aml::IO::new(layout::PCI_ADDRESS_PORT, layout::PCI_ADDRESS_PORT, 1, 8),
            &aml::AddressSpace::new_memory(
                AddressSpaceCacheable::NotCacheable,
                true,
                first,
                last,
                None,
            ),
        ]),
    );
    let serial_resources = name(
        "_CRS",
        &aml::ResourceTemplate::new(vec![
            &aml::Interrupt::new(true, true, false, false, layout::SERIAL_INTERRUPT),
            &aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8),
        ]),
    );
    let kind = |id: &str| name("_HID", &aml::EISAName::new(id));
    let mut code = Vec::new();
    aml::Device::new("_SB_.PCI0".into(), vec![&kind("PNP0A03"), &pci_resources])
        .to_aml_bytes(&mut code);
    aml::Device::new("_SB_.COM1".into(), vec![&kind("PNP0501"), &serial_resources])
        .to_aml_bytes(&mut code);
    describe_generation(&mut code);
    name("_S5_", &aml::Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut code);

    let mut dsdt = Sdt::new(*b"DSDT", HEADER_BYTES, 6, OEM, TABLE, 1);
    dsdt.append_slice(&code);
    dsdt
}

/// The identifier's place, and an event device whose interrupt says that it has changed.
fn describe_generation(code: &mut Vec<u8>) {
    const DEVICE: &str = "\\_SB_.VGEN";
    const CHANGED: u8 = 0x80;
    let name = |path: &str, value: &dyn Aml| aml::Name::new(path.into(), value);
    let halves = [layout::GENERATION_ID as u32, 0];
    let address = name("ADDR", &aml::Package::new(vec![&halves[0], &halves[1]]));
    let kinds = [name("_HID", &"SLPW0001"), name("_CID", &"VM_Gen_Counter")];
    aml::Device::new(DEVICE.into(), vec![&kinds[0], &kinds[1], &address]).to_aml_bytes(code);

    let device = aml::Path::new(DEVICE);
    let line = aml::Interrupt::new(true, true, false, false, layout::GENERATION_LINE);
    let resources = name("_CRS", &aml::ResourceTemplate::new(vec![&line]));
    let notify = aml::Notify::new(&device, &CHANGED);
    let event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    aml::Device::new("_SB_.GED_".into(), vec![&name("_HID", &"ACPI0013"), &resources, &event])
        .to_aml_bytes(code);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_table_is_reachable_and_sums_to_zero() {
        let bytes = tables(3);
        let pointer = |from: &[u8]| {
            (u64::from_le_bytes(*from.first_chunk().unwrap()) - layout::ACPI_TABLES) as usize
        };
        let sum = |table: &[u8]| table.iter().fold(0_u8, |sum, byte| sum.wrapping_add(*byte));
        let table = |at: usize, signature: &[u8]| {
            let table = &bytes[at..]
                [..u32::from_le_bytes(*bytes[at + 4..].first_chunk().unwrap()) as usize];
            assert_eq!((&table[..4], sum(table)), (signature, 0));
            table
        };
        assert_eq!((&bytes[..8], sum(&bytes[..36])), (&b"RSD PTR "[..], 0));
        let xsdt = table(pointer(&bytes[24..]), b"XSDT");
        let fadt = table(pointer(&xsdt[36..]), b"FACP");
        table(pointer(&fadt[140..]), b"DSDT");
        assert_eq!(table(pointer(&xsdt[44..]), b"APIC").len(), 44 + 3 * 8 + 12);
    }
}

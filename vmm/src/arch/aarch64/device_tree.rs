//! Describes the machine to the guest, by the bindings in Linux's `Documentation/devicetree`.

use std::ops::Range;

use vm_fdt::{FdtWriter, FdtWriterResult};

use super::layout;
use crate::VmConfig;

/// The phandles by which one node refers to another.
const GIC: u32 = 1;
const TRANSLATOR: u32 = 2;
const BUS_CLOCK: u32 = 3;

const SHARED: u32 = 0;
const PRIVATE: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;
const PCI_MEMORY: u32 = 0x0200_0000;

enum Property<'a> {
    Flag,
    /// A string, or several separated by zero bytes.
    Text(&'a str),
    Cells(&'a [u32]),
    Wide(&'a [u64]),
}
use Property::{Cells, Flag, Text, Wide};

fn region(range: Range<u64>) -> [u64; 2] {
    [range.start, range.end - range.start]
}

/// The nodes that `children` writes go inside it.
fn parent(
    tree: &mut FdtWriter,
    name: &str,
    properties: &[(&str, Property)],
    children: impl FnOnce(&mut FdtWriter) -> FdtWriterResult<()>,
) -> FdtWriterResult<()> {
    let node = tree.begin_node(name)?;
    for (key, value) in properties {
        match value {
            Flag => tree.property_null(key),
            Text(text) => tree.property(key, &[text.as_bytes(), &[0]].concat()),
            Cells(cells) => tree.property_array_u32(key, cells),
            Wide(cells) => tree.property_array_u64(key, cells),
        }?;
    }
    children(tree)?;
    tree.end_node(node)
}

fn leaf(tree: &mut FdtWriter, name: &str, properties: &[(&str, Property)]) -> FdtWriterResult<()> {
    parent(tree, name, properties, |_| Ok(()))
}

pub fn write(
    config: &VmConfig,
    affinities: &[u64],
    has_pmu: bool,
    initramfs: Range<u64>,
) -> FdtWriterResult<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    let root = [
        ("compatible", Text("linux,dummy-virt")),
        ("#address-cells", Cells(&[2])),
        ("#size-cells", Cells(&[2])),
        ("interrupt-parent", Cells(&[GIC])),
    ];
    parent(&mut tree, "", &root, |tree| {
        let chosen = [
            ("bootargs", Text(&config.command_line)),
            ("linux,initrd-start", Wide(&[initramfs.start])),
            ("linux,initrd-end", Wide(&[initramfs.end])),
            // The devices have their addresses already.
            ("linux,pci-probe-only", Cells(&[1])),
        ];
        leaf(tree, "chosen", &chosen)?;
        let memory =
            [("device_type", Text("memory")), ("reg", Wide(&[layout::RAM, config.memory_bytes]))];
        leaf(tree, &format!("memory@{:x}", layout::RAM), &memory)?;
        processors(tree, affinities)?;
        if has_pmu {
            let interrupt = Cells(&[PRIVATE, layout::PMU_INTERRUPT, HIGH_LEVEL]);
            leaf(
                tree,
                "pmu",
                &[("compatible", Text("arm,armv8-pmuv3")), ("interrupts", interrupt)],
            )?;
        }
        interrupt_controller(tree)?;
        console_and_clock(tree)?;
        let generation = [
            ("compatible", Text("microsoft,vmgenid")),
            ("reg", Wide(&[layout::GENERATION_ID, 16])),
            ("interrupts", Cells(&[SHARED, layout::GENERATION_INTERRUPT, RISING_EDGE])),
        ];
        leaf(tree, &format!("vmgenid@{:x}", layout::GENERATION_ID), &generation)?;
        pci_bus(tree)
    })?;
    tree.finish()
}

fn processors(tree: &mut FdtWriter, affinities: &[u64]) -> FdtWriterResult<()> {
    let cells = [("#address-cells", Cells(&[2])), ("#size-cells", Cells(&[0]))];
    parent(tree, "cpus", &cells, |tree| {
        affinities.iter().try_for_each(|affinity| {
            let cpu = [
                ("device_type", Text("cpu")),
                ("compatible", Text("arm,armv8")),
                ("enable-method", Text("psci")),
                ("reg", Wide(&[*affinity])),
            ];
            leaf(tree, &format!("cpu@{affinity:x}"), &cpu)
        })
    })?;
    leaf(tree, "psci", &[("compatible", Text("arm,psci-0.2")), ("method", Text("hvc"))])?;
    // The secure, physical, virtual and hypervisor timers, at KVM's interrupt numbers.
    let interrupts = [13, 14, 11, 10].map(|number| [PRIVATE, number, HIGH_LEVEL]);
    let timer = [
        ("compatible", Text("arm,armv8-timer")),
        ("interrupts", Cells(interrupts.as_flattened())),
        ("always-on", Flag),
    ];
    leaf(tree, "timer", &timer)
}

fn interrupt_controller(tree: &mut FdtWriter) -> FdtWriterResult<()> {
    let regions = [layout::GIC_DISTRIBUTOR, layout::GIC_REDISTRIBUTORS].map(region);
    let gic = [
        ("compatible", Text("arm,gic-v3")),
        ("reg", Wide(regions.as_flattened())),
        ("interrupt-controller", Flag),
        ("#interrupt-cells", Cells(&[3])),
        ("#address-cells", Cells(&[2])),
        ("#size-cells", Cells(&[2])),
        ("ranges", Flag),
        ("phandle", Cells(&[GIC])),
    ];
    let translator = [
        ("compatible", Text("arm,gic-v3-its")),
        ("reg", Wide(&region(layout::GIC_TRANSLATOR))),
        ("msi-controller", Flag),
        ("#msi-cells", Cells(&[1])),
        ("phandle", Cells(&[TRANSLATOR])),
    ];
    parent(tree, &format!("intc@{:x}", layout::GIC_DISTRIBUTOR.start), &gic, |tree| {
        leaf(tree, &format!("its@{:x}", layout::GIC_TRANSLATOR.start), &translator)
    })
}

fn console_and_clock(tree: &mut FdtWriter) -> FdtWriterResult<()> {
    let uart = [
        ("compatible", Text("ns16550a")),
        ("reg", Wide(&region(layout::UART))),
        ("clock-frequency", Cells(&[1_843_200])),
        ("interrupts", Cells(&[SHARED, layout::UART_INTERRUPT, RISING_EDGE])),
    ];
    leaf(tree, &format!("serial@{:x}", layout::UART.start), &uart)?;
    // Linux probes no PrimeCell that lacks a clock for its bus.
    let bus_clock = [
        ("compatible", Text("fixed-clock")),
        ("#clock-cells", Cells(&[0])),
        ("clock-frequency", Cells(&[24_000_000])),
        ("phandle", Cells(&[BUS_CLOCK])),
    ];
    leaf(tree, "bus-clock", &bus_clock)?;
    let clock = [
        ("compatible", Text("arm,pl031\0arm,primecell")),
        ("reg", Wide(&region(layout::CLOCK))),
        ("clocks", Cells(&[BUS_CLOCK])),
        ("clock-names", Text("apb_pclk")),
    ];
    leaf(tree, &format!("rtc@{:x}", layout::CLOCK.start), &clock)
}

fn pci_bus(tree: &mut FdtWriter) -> FdtWriterResult<()> {
    let [start, length] = region(layout::PCI_WINDOW).map(|number| number as u32);
    let bus = [
        ("compatible", Text("pci-host-ecam-generic")),
        ("device_type", Text("pci")),
        ("reg", Wide(&region(layout::PCI_CONFIGURATION))),
        ("bus-range", Cells(&[0, 0])),
        ("#address-cells", Cells(&[3])),
        ("#size-cells", Cells(&[2])),
        ("ranges", Cells(&[PCI_MEMORY, 0, start, 0, start, 0, length])),
        // To the GIC, a device is its PCI address.
        ("msi-map", Cells(&[0, TRANSLATOR, 0, 256])),
        ("dma-coherent", Flag),
    ];
    leaf(tree, &format!("pci@{:x}", layout::PCI_CONFIGURATION.start), &bus)
}

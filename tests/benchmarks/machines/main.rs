//! `slipway-bench [PART...]` measures Slipway beside its peers, by turns, and writes `bench.json`,
//! `bench.md` and `bench.svg`. Without hardware virtualization some parts run in the emulated host.

mod chart;
mod clusters;
mod egress;
mod first;
mod machines;
mod names;
#[cfg(target_os = "linux")]
mod native;
mod network;
mod peers;
mod ports;
mod rebuild;
mod report;
mod sandboxes;
mod shares;
mod table;
mod turns;
mod usage;
mod vmm;

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use slipway_tests::{EmulatedHost, Kit, Options, System, has_hardware_kvm};

use crate::report::{Measured, Report, Row};

const ROUNDS: usize = 5;
/// Begins each line by which a part's rows leave the emulated host.
const ROWS: &str = "rows: ";

type Part = (&'static str, fn(&Kit) -> Result<Vec<Row>>);

const PARTS: &[Part] = &[
    #[cfg(target_os = "linux")]
    ("native-block", |kit| native::with_devices(kit, native::block::rows)),
    #[cfg(target_os = "linux")]
    ("native-files", |kit| native::with_devices(kit, native::files::rows)),
    #[cfg(target_os = "linux")]
    ("native-tcp", |kit| native::with_devices(kit, native::tcp::rows)),
    ("up", machines::beside_stock),
    ("kubernetes", clusters::beside_stock),
    ("first-up", first::up_beside_a_release),
    ("network", network::beside_passt),
    ("data", shares::data),
    ("files", shares::files),
    ("npm", shares::npm),
    ("relay", shares::relay),
    ("burst", shares::burst),
    ("save", machines::saved_by_size),
    ("ports", ports::range_beside_none),
    ("names", names::beside_a_published_port),
    ("rebuild", rebuild::beside_kind_load),
    ("egress", egress::proxied_beside_direct),
    ("boot", vmm::boot),
    ("block", vmm::block),
    ("restore", machines::restored),
    ("wake", machines::woken),
    ("idle", machines::idle),
    ("forks", sandboxes::forks),
    ("fork", |kit| sandboxes::fork_beside_restore(kit, "kvm")),
    ("qemu-fork", |kit| sandboxes::fork_beside_restore(kit, "qemu")),
    ("container", sandboxes::with_a_container),
    ("cluster", |kit| sandboxes::with_a_cluster(kit, "kvm", 0.02)),
    ("qemu-cluster", |kit| sandboxes::with_a_cluster(kit, "qemu", 0.1)),
];
/// These parts need KVM, and so may need the emulated host.
const OF_OUR_VMM: [&str; 9] =
    ["boot", "block", "restore", "wake", "idle", "forks", "fork", "container", "cluster"];

fn prepare(wants: impl Fn(&str) -> bool) -> Result<Kit> {
    let has_cluster = ["kubernetes", "cluster", "qemu-cluster"].into_iter().any(wants);
    let flags: &[&str] = if has_cluster { &["--node-image", "assembled"] } else { &[] };
    let kit = Kit::prepare(Options { images: &[flags], for_long_tests: has_cluster })?;
    vmm::prepare(&kit)?;
    Ok(kit)
}

fn in_the_emulated_host(kit: &Kit, part: &str) -> Result<Vec<Row>> {
    let silence_limit = Duration::from_secs(3 * 3600);
    let argv = [kit.add_this_program()?, part].map(String::from);
    let host = EmulatedHost { kit, system: System::Debian(&["host", "qemu"]), silence_limit };
    let (_, console) = host.transcribe(&argv)?;
    let rows = console.lines().find_map(|line| line.strip_prefix(ROWS));
    serde_json::from_str(rows.context("it gave no figures")?)
        .context("the console has damaged them")
}

fn write(report: &Report, directory: &Path) -> Result<()> {
    fs::write(directory.join("bench.json"), report.to_json()?)?;
    fs::write(directory.join("bench.md"), table::write(report))?;
    Ok(fs::write(directory.join("bench.svg"), chart::draw(report))?)
}

fn main() -> Result<ExitCode> {
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = PARTS.iter().map(|(name, _)| *name).collect();
    ensure!(chosen.iter().all(|part| names.contains(&part.as_str())), "the parts are {names:?}");
    let wants = |name: &str| chosen.is_empty() || chosen.iter().any(|part| part == name);
    let parts = PARTS.iter().filter(|(name, _)| wants(name));
    if let Some(kit) = Kit::given() {
        for (_, measure) in parts {
            println!("{ROWS}{}", serde_json::to_string(&measure(&kit)?)?);
        }
        return Ok(ExitCode::SUCCESS);
    }

    let kit = prepare(wants)?;
    let directory = kit.directory.with_file_name("").with_file_name("");
    let mut report = Report::open(&directory.join("bench.json"))?;
    let mut has_passed = true;
    for &(name, measure) in parts {
        let is_nested = !has_hardware_kvm() && OF_OUR_VMM.contains(&name);
        // A part that fails must not cost the hours of those after it.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if is_nested { in_the_emulated_host(&kit, name) } else { measure(&kit) }
        }));
        match outcome.unwrap_or_else(|_| Err(anyhow!("see above"))) {
            Ok(rows) => {
                rows.iter().for_each(|row| println!("{row}"));
                has_passed &= rows.iter().all(Row::reaches_its_target);
                report.replace(Measured::here(name, rows, !has_hardware_kvm()), &names);
                write(&report, &directory)?;
            }
            Err(error) => {
                eprintln!("The part {name} has failed: {error:#}");
                has_passed = false;
            }
        }
    }
    println!("The figures are in bench.json, bench.md and bench.svg, in {}.", directory.display());
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

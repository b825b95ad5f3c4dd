//! `emulated-host [COMMAND...]` runs a command, or a shell, where Slipway can use KVM. With
//! `KUBERNETES=1` the host has kubectl and the assembled node image too.

use std::process::ExitCode;
use std::time::Duration;

use slipway_tests::{EmulatedHost, Kit, Options, System};

fn main() -> anyhow::Result<ExitCode> {
    let for_long_tests = std::env::var_os("KUBERNETES").is_some();
    let flags: &[&str] = if for_long_tests { &["--node-image", "assembled"] } else { &[] };
    let kit = Kit::prepare(Options { images: &[flags], for_long_tests })?;
    let mut argv: Vec<String> = std::env::args().skip(1).collect();
    if argv.is_empty() {
        argv.push("sh".into());
    }
    argv.splice(..0, ["env".into(), "SLIPWAY_CACHE=/work/cache".into()]);
    let host = EmulatedHost {
        kit: &kit,
        system: System::Debian(&["host"]),
        silence_limit: Duration::from_secs(3 * 3600),
    };
    Ok(host.run(&argv)?.into())
}

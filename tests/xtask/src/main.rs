//! `cargo xtask`: runs Slipway's tests, checks and benchmarks.

mod check_macos;
mod fuzz;
mod hosts;
mod listing;
mod macos;
mod measure;
mod process;
mod promises;
mod setup;
mod suite;
mod with_tool;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::process::Exit;

/// Runs Slipway's tests, checks and benchmarks. docs/contributing.md describes them.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test but the long ones
    Test {
        /// Arguments for `cargo test`, such as a filter. They must select at least one test
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the long end-to-end tests, after installing the tools that they need
    Long {
        /// The backend to test
        #[arg(default_value = "kvm", value_parser = ["kvm", "qemu"])]
        backend: String,
        /// A file of tests/e2e, such as `forks`, or the start of a test's name [default: all]
        group: Option<String>,
    },
    /// Inject 500 faults into processes with a mock guest, or 30 with a real guest
    Faults {
        /// Which tests to run
        #[arg(default_value = "processes", value_parser = ["processes", "guest"])]
        level: String,
    },
    /// Run the `fuzz_` tests under libFuzzer, keeping corpora, logs and failures in target/fuzz
    Fuzz {
        /// The CPU time for each test
        #[arg(default_value_t = 600)]
        seconds: u64,
        /// The tests to run, without `fuzz_` [default: all]
        names: Vec<String>,
    },
    /// Try Slipway on an emulated host
    Hosts {
        /// The host to emulate
        #[arg(value_enum)]
        host: hosts::Host,
        /// A command to run there in place of the usual checks; `intel` ignores it
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run the five scenarios and print a table
    Scenarios {
        /// The scenarios to run [default: all]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        names: Vec<String>,
    },
    /// Measure a release build beside its peers
    Bench {
        /// The parts to measure, which docs/figures.md names
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        parts: Vec<String>,
    },
    /// Run the tests on a Mac with Homebrew and rustup; exit with 77 if it cannot run a guest
    Macos {
        /// Arguments for the end-to-end suite, whose output is also kept in target/macos.log
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Check on Linux what a Mac builds
    CheckMacos {
        /// A processor to run clippy for, or `agent` to link the guest agent as a Mac does
        #[arg(value_parser = check_macos::PARTS, default_values = check_macos::PARTS)]
        parts: Vec<String>,
    },
    /// Check that each promise in the manual names tests, and that those tests exist
    CheckPromises,
    /// Install the programs that the tests need, on Debian and its relatives
    Setup {
        /// More programs to install. A file's path may stand for the program
        #[arg(value_name = "PROGRAM:PACKAGE")]
        extras: Vec<String>,
    },
    /// Run a program from PATH, or install it from conda-forge first
    WithTool {
        /// The conda-forge package, which has the program's name
        #[arg(value_name = "NAME=VERSION")]
        package: String,
        /// Arguments for the program
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn run(task: Task) -> Result<()> {
    // Read at run time, because cargo does not rebuild xtask when a checkout is moved or copied.
    let package = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
    let workspace = Path::new(&package).join("../..");
    env::set_current_dir(workspace).context("cannot enter the workspace")?;
    match task {
        Task::Test { mut arguments } => {
            // Clap drops a leading `--`, but `cargo test` needs it.
            if env::args().nth(2).as_deref() == Some("--") {
                arguments.insert(0, "--".to_owned());
            }
            suite::test(&arguments)
        }
        Task::Long { backend, group } => suite::long(&backend, &group.unwrap_or_default()),
        Task::Faults { level } => suite::faults(&level),
        Task::Fuzz { seconds, names } => fuzz::run(seconds, &names),
        Task::Hosts { host, command } => hosts::run(host, &command),
        Task::Scenarios { names } => measure::scenarios(&names),
        Task::Bench { parts } => measure::bench(&parts),
        Task::Macos { arguments } => macos::run(arguments),
        Task::CheckMacos { parts } => check_macos::run(&parts),
        Task::CheckPromises => promises::check(),
        Task::Setup { extras } => {
            let extras: Vec<&str> = extras.iter().map(String::as_str).collect();
            setup::install(&extras)
        }
        Task::WithTool { package, arguments } => with_tool::run(&package, &arguments),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else {
        return ExitCode::SUCCESS;
    };
    if let Some(Exit(code)) = error.downcast_ref::<Exit>() {
        return ExitCode::from(*code);
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Task::command().debug_assert();
    }

    #[test]
    fn cargos_flags_and_separator_are_passed_on() {
        let task = Task::parse_from(["xtask", "test", "--test", "e2e", "--", "--ignored"]);
        let Task::Test { arguments } = task else { panic!("another task was parsed") };
        assert_eq!(arguments, ["--test", "e2e", "--", "--ignored"]);
    }
}

//! The `slipway` command.

// These panic when the disk of a log is full.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod activity;
mod agent;
mod autostart;
mod backend;
mod binds;
mod certificates;
mod cli;
mod cluster;
mod commands;
mod config;
mod contexts;
mod copies;
mod engine;
mod environment;
mod error;
mod files;
#[cfg(test)]
mod fuzzing;
mod host;
mod import;
mod machine;
mod paths;
mod patience;
mod pins;
mod provision;
mod registry;
mod sandbox;
mod shares;
mod slot;
mod ssh;
mod supervisor;
mod text;
mod ui;
mod yaml;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    host::prepare_process();
    // The VMM's process starts before the parser and the runtime, which it would only carry around.
    if std::env::args_os().nth(1).is_some_and(|word| word == backend::VMM_ARGUMENT) {
        return backend::run_vmm_process();
    }
    let cli = cli::Cli::parse();
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(commands::run(cli));
            // A read of standard input cannot be cancelled, and must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| error::report(&error))
}

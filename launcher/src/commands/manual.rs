//! `completions` and `man`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::cli::Cli;
use crate::ui;

/// Without the internal commands, which the generators would offer or trip over.
fn public_commands() -> clap::Command {
    let all = Cli::command();
    clap::Command::new("slipway")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .args(all.get_arguments().cloned())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "slipway", &mut script);
    ui::print(String::from_utf8(script)?)
}

pub fn pages(directory: Option<&Path>) -> Result<()> {
    if let Some(directory) = directory {
        return std::fs::create_dir_all(directory)
            .and_then(|()| clap_mangen::generate_to(public_commands(), directory))
            .with_context(|| format!("cannot write to {}", directory.display()));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(public_commands()).render(&mut page)?;
    ui::print(String::from_utf8(page)?)
}

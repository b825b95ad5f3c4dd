//! `completions` and `man`.

use std::path::Path;

use anyhow::{Context, Result};

use super::help;
use super::output::print;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut help::command(), "slipway", &mut script);
    print(String::from_utf8(script)?)
}

pub fn pages(directory: Option<&Path>) -> Result<()> {
    if let Some(directory) = directory {
        return std::fs::create_dir_all(directory)
            .and_then(|()| clap_mangen::generate_to(help::command(), directory))
            .with_context(|| format!("cannot write to {}", directory.display()));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(help::command()).render(&mut page)?;
    print(String::from_utf8(page)?)
}

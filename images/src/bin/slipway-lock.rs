//! The maintainers' tool that brings lock files up to date with Debian's archive.

use std::env;
use std::path::Path;

use anyhow::{Result, ensure};
use slipway_images::{Architecture, Mirrors, debian};

const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

fn main() -> Result<()> {
    let recipes: Vec<String> = env::args().skip(1).collect();
    ensure!(!recipes.is_empty(), "usage: [DEBIAN_KEYRING=FILE] slipway-lock RECIPE.toml...");
    let keyring = env::var("DEBIAN_KEYRING").unwrap_or_else(|_| DEBIAN_KEYRING.into());
    let mirrors = Mirrors::default();
    for architecture in Architecture::ALL.map(|architecture| architecture.to_string()) {
        for recipe in &recipes {
            debian::update_lock(Path::new(recipe), &architecture, &mirrors, Path::new(&keyring))?;
        }
    }
    Ok(())
}

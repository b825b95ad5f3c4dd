//! `image list` and `image prune`: what Slipway keeps only to save time.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use slipway_images::{Cache, Mirrors};

use crate::cli::Format;
use crate::config::Size;
use crate::config::values::Name;
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::sandbox::Prepared;
use crate::ui::{self, Ui};

/// The JSON form is stable: it only ever gains keys.
#[derive(Serialize)]
struct Listed {
    name: String,
    stored_bytes: u64,
    /// The machines that last booted it.
    used_by: Vec<Name>,
}

fn users_of(image: &Path, paths: &Paths) -> Vec<Name> {
    let uses = |machine: &Machine| {
        Record::load(machine).is_ok_and(|own| own.is_some_and(|own| own.image == image))
    };
    Machine::all(paths).into_iter().filter(uses).map(|machine| machine.profile).collect()
}

pub fn list(paths: &Paths, format: &Format) -> Result<()> {
    let images = Cache::new(&paths.cache, Mirrors::default()).entries().into_iter().map(|image| {
        let files =
            fs::read_dir(&image).into_iter().flatten().flatten().flat_map(|file| file.metadata());
        Listed {
            name: image.file_name().unwrap_or_default().to_string_lossy().into(),
            stored_bytes: files.map(|file| file.blocks() * 512).sum(),
            used_by: users_of(&image, paths),
        }
    });
    let prepared = Prepared::keys(paths).map(|key| Listed {
        stored_bytes: Prepared::peek(paths, &key).stored_bytes(),
        name: format!("sandbox-{key}"),
        used_by: Vec::new(),
    });
    let mut all: Vec<Listed> = images.chain(prepared).collect();
    all.sort_by(|one, other| one.name.cmp(&other.name));
    if format.json {
        return ui::print_json(&all);
    }
    let row = |listed: &Listed| {
        let users: Vec<String> = listed.used_by.iter().map(Name::to_string).collect();
        [listed.name.clone(), Size(listed.stored_bytes).roughly(), users.join(",")]
    };
    let head = ["NAME", "SIZE", "USED BY"].map(String::from);
    ui::print_table(&[head].into_iter().chain(all.iter().map(row)).collect::<Vec<_>>())
}

pub async fn prune(paths: &Paths, ui: &Ui) -> Result<()> {
    for key in Prepared::keys(paths) {
        Prepared::hold(paths, &key, ui).await?.snapshot.0.clear()?;
    }
    // A running machine on a Mac starts its helper again when its guest reboots.
    let runs_any = Machine::all(paths).iter().any(|machine| machine.control_socket().exists());
    let is_helper = |image: &Path| {
        image.file_name().is_some_and(|name| name.to_string_lossy().starts_with("vz-"))
    };
    let is_wanted =
        |image: &Path| runs_any && is_helper(image) || !users_of(image, paths).is_empty();
    Cache::new(&paths.cache, Mirrors::default()).prune(is_wanted, ui)?;
    ui.say("Only what the machines need is left.");
    Ok(())
}

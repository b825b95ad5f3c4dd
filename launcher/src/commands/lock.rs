//! `lock`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::run::with_sandbox;
use super::up::{self, Occasion};
use super::wishes::Wishes;
use crate::cli::MachineFlags;
use crate::config::values::{ImageName, Name};
use crate::engine::EngineApi;
use crate::machine::Machine;
use crate::paths::Paths;
use crate::pins::{self, Pins};
use crate::ui::Ui;

pub async fn run(profile: &Name, paths: &Paths, flags: &MachineFlags) -> Result<()> {
    let (mut wishes, ui) = (Wishes::of_a_sandbox(profile, paths, flags)?, &Ui::new());
    let (settings, plans) = (wishes.settings.clone(), std::mem::take(&mut wishes.clusters));
    let (loose, mut images) = (pins::loose_images(&settings, &plans), BTreeMap::new());
    if !loose.is_empty() {
        // The engine is asked, since it knows the mirrors, the proxy and the authorities.
        wishes.settings.load = None;
        let resolve = async |machine: &Machine| {
            let api = EngineApi::of(
                machine,
                &up::bring_up(machine, paths, &wishes, Occasion::Up, ui).await?,
            );
            for name in loose {
                let pinned = digest_of(&api, &name, ui)
                    .await
                    .with_context(|| format!("cannot pin {name}"))?;
                images.insert(name, pinned);
            }
            Ok(0)
        };
        with_sandbox(paths, None, ui, resolve).await?;
    }
    let path = pins::path_for(wishes.file.as_deref())?;
    Pins::new(&settings, &plans, images, &path)?.write(&path)?;
    ui.say(&format!("{} is written.", path.display()));
    Ok(())
}

async fn digest_of(api: &EngineApi, name: &str, ui: &Ui) -> Result<ImageName> {
    if !api.has_image(name).await? {
        api.pull(name, ui).await?;
    }
    let inspect =
        ["image", "inspect", "--format", "{{range .RepoDigests}}{{println .}}{{end}}", name];
    let answer = api.agent.run(api.engine.client_command(&inspect)).await?;
    let digest =
        answer.lines().find_map(|line| line.trim().rsplit_once('@')).map(|(_, digest)| digest);
    let digest = digest.context("it is from no registry; save it as an archive, and name that")?;
    format!("{name}@{digest}").parse().map_err(anyhow::Error::msg)
}

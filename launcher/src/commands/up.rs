//! `up` and `restart`.

use anyhow::{Context, Result, bail};
use slipway_vz::Mac;

use super::config::Wishes;
use super::{down, image, start};
use crate::backend::BackendChoice;
use crate::cli::MachineFlags;
use crate::cluster::{self, Clusters};
use crate::contexts::docker::DockerConfig;
use crate::engine::{Engine, EngineApi, tools};
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::supervisor::control::{self, Request};
use crate::ui::Ui;
use crate::{provision, registry};

fn check_running_matches(machine: &Machine, record: &Record, wishes: &Wishes) -> Result<()> {
    let mut differences = record.spec.differences(&wishes.spec);
    let backend = wishes.spec.backend;
    if backend != BackendChoice::Auto && backend.to_string() != record.backend.to_string() {
        differences.push("backend");
    }
    if !differences.is_empty() {
        bail!(
            "the machine is running with another setting of {}; run `{}` with the same flags",
            differences.join(", "),
            machine.command("restart")
        );
    }
    Ok(())
}

pub async fn up(
    machine: &Machine,
    paths: &Paths,
    flags: &MachineFlags,
    restart: bool,
) -> Result<()> {
    // Once before the lock, which is the first thing written, and again for what changed meanwhile.
    Wishes::gather(machine, paths, flags)?;
    machine.check_socket_paths()?;
    let ui = &Ui::new();
    let _lock = machine.lock(ui).await?;
    let wishes = Wishes::gather(machine, paths, flags)?;
    let is_running =
        control::ask(machine, Request::Status).await.is_ok_and(|status| !status.is_stopping);

    let (mut record, supervisor) = match Record::load(machine)? {
        Some(record) if is_running && !restart => {
            check_running_matches(machine, &record, &wishes)?;
            (record, None)
        }
        old => {
            let backend = wishes.choose_backend(ui)?;
            let (image, _) = image::ensure(&wishes, old.as_ref(), backend, ui)?;
            down::stop(machine, false, ui).await?;
            let mut record = old.unwrap_or_else(|| Record::new(backend, wishes.spec.clone()));
            if record.spec.engine != wishes.spec.engine && !record.clusters.is_empty() {
                cluster::remove_contexts(machine, None)?;
            }
            record.set_spec(wishes.spec.clone());
            (record.backend, record.shares) = (backend, wishes.shares.clone());
            record.remember(&wishes.settings, false);
            let supervisor = start::launch(machine, paths, &record, &image, &wishes.cache, ui)?;
            (record, Some(supervisor))
        }
    };
    let (is_new_boot, backend, engine) = (supervisor.is_some(), record.backend, record.spec.engine);
    start::wait_for_engine(machine, &mut record, supervisor, ui).await?;

    if engine.has_docker_api() {
        DockerConfig::of_user()?.add(machine).with_context(|| {
            format!(
                "the machine is running, but docker does not point to it; `{}` reaches it another way",
                machine.command("env")
            )
        })?;
    } else {
        DockerConfig::of_user()?.remove(machine)?;
    }
    let api = EngineApi::of(machine, &record);
    if let Some(scripts) = &wishes.settings.provision {
        start::while_alive(machine, backend, provision::run(&api, scripts, ui)).await?;
        // A script may have restarted it.
        start::wait_for_engine(machine, &mut record, None, ui).await?;
    }
    let furnish = async {
        tools::install(&api, &tools::wanted(&wishes.settings)?, &wishes.cache, ui).await?;
        registry::wait(machine, &record).await?;
        let mut clusters = Clusters::new(machine, &mut record, ui);
        if is_new_boot && engine != Engine::Docker {
            clusters.wake_nodes().await?;
        }
        clusters.bring_up(&wishes.clusters, &wishes.cache).await
    };
    start::while_alive(machine, backend, furnish).await?;
    if record.remember(&wishes.settings, true) {
        record.save(machine)?;
    }
    announce(machine, &record, ui);
    Ok(())
}

fn announce(machine: &Machine, record: &Record, ui: &Ui) {
    let engine = record.spec.engine;
    let clients = match (engine.has_docker_api(), record.clusters.is_empty()) {
        (true, true) => ", and docker points to it",
        (true, false) => ", and docker and kubectl point to it",
        (false, true) => "",
        (false, false) => ", and kubectl points to it",
    };
    ui.say(&format!("{} is running on {}{clients}.", machine.name(), record.backend));
    if engine != Engine::Docker {
        ui.say(&format!(
            "For {} and kind, run `eval \"$({})\"`.",
            engine.client(),
            machine.command("env")
        ));
    }
    if let Some(port) = record.spec.registry {
        ui.say(&format!("The registry is {}.", registry::name(port)));
    }
    if record.spec.rosetta
        && Mac::this().is_some_and(|mac| mac.is_apple_silicon && !mac.has_rosetta)
    {
        ui.say(
            "note: amd64 images run faster after `softwareupdate --install-rosetta` and a restart \
             of the machine.",
        );
    }
    if record.spec.forward_agent && std::env::var_os("SSH_AUTH_SOCK").is_none() {
        ui.say("warning: SSH_AUTH_SOCK is not set, so there is no SSH agent to forward.");
    }
    for variable in ["DOCKER_HOST", "DOCKER_CONTEXT"] {
        if std::env::var(variable).is_ok_and(|value| {
            ![String::new(), machine.docker_host(), machine.name()].contains(&value)
        }) {
            ui.say(&format!(
                "warning: {variable} overrides that in this shell; run `eval \"$({})\"`.",
                machine.command("env")
            ));
        }
    }
}

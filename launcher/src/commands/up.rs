//! `up` and `restart`.

use std::process::Child;

use anyhow::{Context, Result, bail};
use slipway_vz::Mac;

use super::wishes::Wishes;
use super::{down, image, start};
use crate::backend::BackendChoice;
use crate::cli::MachineFlags;
use crate::cluster::{self, Clusters};
use crate::config::Loadable;
use crate::contexts::Switch;
use crate::contexts::docker::DockerConfig;
use crate::contexts::kube::Kubeconfig;
use crate::engine::{Engine, EngineApi, tools};
use crate::machine::{Machine, Record};
use crate::paths::Paths;
use crate::supervisor::control::{self, Request};
use crate::ui::Ui;
use crate::{provision, registry};

fn check_matches(machine: &Machine, state: &str, record: &Record, wishes: &Wishes) -> Result<()> {
    let mut differences = record.spec.differences(&wishes.spec);
    let backend = wishes.spec.backend;
    if backend != BackendChoice::Auto && backend.to_string() != record.backend.to_string() {
        differences.push("backend");
    }
    if !differences.is_empty() {
        bail!(
            "the machine is {state} with another setting of {}; run `{}` with the same flags",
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
    let gather = if restart { Wishes::gather } else { Wishes::to_go_on };
    // Once before the lock, which is the first thing written, and again for what changed meanwhile.
    gather(machine, paths, flags)?;
    machine.check_socket_paths()?;
    let ui = &Ui::new();
    let _lock = machine.lock(ui).await?;
    let wishes = gather(machine, paths, flags)?;
    wishes.name_the_file(ui);
    if restart && machine.suspension().exists() {
        wake_to_stop(machine, paths, ui).await?;
    }
    let occasion = if restart { Occasion::Restart } else { Occasion::Up };
    announce(machine, &bring_up(machine, paths, &wishes, occasion, ui).await?, ui);
    Ok(())
}

/// Resumes a suspended machine, so that its containers can be stopped and not just dropped. One whose
/// memory cannot be used is left as it is.
pub async fn wake_to_stop(machine: &Machine, paths: &Paths, ui: &Ui) -> Result<()> {
    let mut record = super::existing(machine)?;
    let wake = async {
        machine.suspension().check_memory()?;
        down::stop(machine, true, ui).await?;
        let supervisor =
            start::resume(machine, paths, &record, &Wishes::as_recorded(&record, paths)?, ui)?;
        start::wait_for_engine(machine, &mut record, Some(supervisor), ui).await
    };
    if let Err(cause) = wake.await {
        ui.say(&format!("warning: the suspended containers cannot be asked to stop: {cause:#}"));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Up,
    Restart,
    /// In place of a machine that was running, and so with the contexts as the user has them.
    Replacement,
}

/// Returns when all that is wished for answers. The caller holds the machine's lock.
pub async fn bring_up(
    machine: &Machine,
    paths: &Paths,
    wishes: &Wishes,
    occasion: Occasion,
    ui: &Ui,
) -> Result<Record> {
    let restart = occasion == Occasion::Restart;
    ui.note_machine_start();
    let is_running =
        control::ask(machine, Request::Status).await.is_ok_and(|status| !status.is_stopping);
    let is_suspended = machine.suspension().exists();
    let (mut record, supervisor) = match Record::load(machine)? {
        Some(record) if is_suspended && !restart => {
            check_matches(machine, "suspended", &record, wishes)?;
            machine.suspension().check_memory().with_context(|| {
                format!(
                    "`{}` boots the machine from its disk, since it cannot be resumed",
                    machine.command("restart")
                )
            })?;
            down::stop(machine, true, ui).await?;
            let supervisor = start::resume(machine, paths, &record, wishes, ui)?;
            (record, Some(supervisor))
        }
        Some(mut record) if is_running && !restart => {
            check_matches(machine, "running", &record, wishes)?;
            match start::wait_for_engine(machine, &mut record, None, ui).await {
                // It was dying when it was found.
                Err(cause) if machine.try_supervisor_lock()?.is_some() => {
                    ui.say(&format!("warning: {cause:#}"));
                    boot(machine, paths, Some(record), wishes, ui).await?
                }
                outcome => outcome.map(|()| (record, None))?,
            }
        }
        old => boot(machine, paths, old, wishes, ui).await?,
    };
    let is_new_boot = supervisor.is_some() && (restart || !is_suspended);
    let switch = match occasion {
        Occasion::Replacement => Switch::Never,
        _ if supervisor.is_some() => Switch::Always,
        _ => Switch::IfNew,
    };
    if supervisor.is_some() {
        start::wait_for_engine(machine, &mut record, supervisor, ui).await?;
    }
    if is_suspended && !restart {
        start::while_alive(machine, record.patience(), control::demand(machine, Request::CatchUp))
            .await?;
    }
    if !machine.is_sandbox() {
        point_docker(machine, record.spec.engine, switch)?;
    }
    furnish(machine, &mut record, wishes, is_new_boot, switch, ui).await?;
    Ok(record)
}

async fn boot(
    machine: &Machine,
    paths: &Paths,
    old: Option<Record>,
    wishes: &Wishes,
    ui: &Ui,
) -> Result<(Record, Option<Child>)> {
    let backend = wishes.choose_backend(ui)?;
    let (image, _) = image::ensure(wishes, old.as_ref(), backend, ui)?;
    down::stop(machine, false, ui).await?;
    let mut record = old.unwrap_or_else(|| Record::new(backend, wishes.spec.clone()));
    if record.spec.engine != wishes.spec.engine && !record.clusters.is_empty() {
        cluster::remove_contexts(machine, |_| true, ui)?;
    }
    record.set_spec(wishes.spec.clone());
    (record.backend, record.shares) = (backend, wishes.shares.clone());
    record.clock_slowdown = wishes.clock_slowdown(backend, &record);
    record.image = image.directory().into();
    record.project.clone_from(&wishes.project);
    record.remember(&wishes.to_remember, false);
    let supervisor = start::boot(machine, paths, &record, wishes, &image, ui)?;
    Ok((record, Some(supervisor)))
}

fn point_docker(machine: &Machine, engine: Engine, switch: Switch) -> Result<()> {
    if !engine.has_docker_api() {
        return DockerConfig::of_user()?.remove(machine).map(drop);
    }
    DockerConfig::of_user()?.add(machine, switch).with_context(|| {
        format!(
            "the machine is running, but docker does not point to it; `{}` reaches it another way",
            machine.command("env")
        )
    })
}

async fn furnish(
    machine: &Machine,
    record: &mut Record,
    wishes: &Wishes,
    is_new_boot: bool,
    switch: Switch,
    ui: &Ui,
) -> Result<()> {
    let (api, patience) = (EngineApi::of(machine, record), record.patience());
    // A fork's snapshot was made with these very scripts.
    let is_fork = machine.is_sandbox() && !is_new_boot;
    if let Some(scripts) = wishes.settings.provision.as_ref().filter(|_| !is_fork) {
        start::while_alive(machine, patience, provision::run(&api, scripts, ui)).await?;
        // A script may have restarted it.
        start::wait_for_engine(machine, record, None, ui).await?;
    }
    let work = async {
        tools::install(&api, &tools::wanted(&wishes.settings)?, &wishes.cache, ui).await?;
        registry::wait(machine, record).await?;
        for (name, pinned) in &wishes.pinned_images {
            let item = Loadable::Image(pinned.clone());
            if record.loaded.provide(&api, &item, ui).await? {
                api.agent.run(api.engine.client_command(&["tag", &pinned.0, name])).await?;
                record.save(machine)?;
            }
        }
        for item in wishes.settings.load.iter().flat_map(|list| &list.0) {
            if record.loaded.provide(&api, item, ui).await? {
                record.save(machine)?;
            }
        }
        let mut clusters = Clusters::new(machine, record, ui);
        if is_new_boot && api.engine != Engine::Docker {
            clusters.wake_nodes().await?;
        }
        clusters.bring_up(&wishes.clusters, &wishes.cache, switch).await
    };
    start::while_alive(machine, patience, work).await?;
    if record.remember(&wishes.to_remember, true) || record.project != wishes.project {
        record.project.clone_from(&wishes.project);
        record.save(machine)?;
    }
    Ok(())
}

pub fn announce(machine: &Machine, record: &Record, ui: &Ui) {
    let engine = record.spec.engine;
    let is_ours = |context: &String| {
        record.clusters.keys().any(|name| cluster::context_name(machine, name) == *context)
    };
    let docker = DockerConfig::of_user()
        .and_then(|config| config.current())
        .ok()
        .filter(|_| engine.has_docker_api());
    let kubectl = Kubeconfig::of_user()
        .ok()
        .filter(|_| !record.clusters.is_empty())
        .map(|config| config.current().unwrap_or_default());
    let clients = match (docker == Some(machine.name()), kubectl.as_ref().is_some_and(is_ours)) {
        (true, false) => ", and docker points to it",
        (true, true) => ", and docker and kubectl point to it",
        (false, false) => "",
        (false, true) => ", and kubectl points to it",
    };
    ui.say(&format!("{} is running on {}{clients}.", machine.name(), record.backend));
    if let Some(other) = docker.filter(|own| *own != machine.name()) {
        ui.say(&format!(
            "docker stays on the context {other}; `docker context use {}` changes that.",
            machine.name()
        ));
    }
    if let Some((other, name)) =
        kubectl.filter(|own| !is_ours(own)).zip(record.clusters.keys().next())
    {
        let state = if other.is_empty() {
            "has no context".into()
        } else {
            format!("stays on the context {other}")
        };
        ui.say(&format!(
            "kubectl {state}; `kubectl config use-context {}` changes that.",
            cluster::context_name(machine, name)
        ));
    }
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

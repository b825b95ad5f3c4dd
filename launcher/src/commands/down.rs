//! `down` and `delete`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_images::Progress;
use tokio::time::timeout;

use super::snapshot;
use crate::cluster;
use crate::contexts::docker::DockerConfig;
use crate::engine::EngineApi;
use crate::machine::{Machine, Record};
use crate::supervisor::control::{self, Request, Stop};
use crate::ui::{self, Ui};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns once no supervisor is left, and whether there was one.
pub async fn stop(machine: &Machine, force: bool, ui: &Ui) -> Result<bool> {
    if machine.try_supervisor_lock()?.is_some() {
        return Ok(false);
    }
    ui.step("Stopping the machine");
    halt(machine, force).await?;
    if let Ok(failure) = fs::read_to_string(machine.failure_file()) {
        ui.say(&format!("warning: {failure}"));
        fs::remove_file(machine.failure_file())?;
    }
    Ok(true)
}

/// The same, without a word.
pub async fn halt(machine: &Machine, force: bool) -> Result<()> {
    let (how, mut has_asked) = (if force { Stop::AtOnce } else { Stop::Cleanly }, false);
    // The supervisor cuts the power if the guest stalls, so this wait has an end.
    while machine.try_supervisor_lock()?.is_none() {
        has_asked = has_asked || control::ask(machine, Request::Stop(how)).await.is_ok();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Comes before the guest's power is cut, since what they write outlasts the machine.
pub async fn stop_writers_of_shares(machine: &Machine, ui: &Ui) {
    // That cut is also the way out of a guest that hangs.
    if let Ok(Some(record)) = Record::load(machine)
        && let Ok(Ok(_)) = timeout(ANSWER_TIMEOUT, machine.agent().health()).await
    {
        let api = EngineApi::of(machine, &record);
        if !matches!(
            timeout(record.patience().limit, api.stop_writers_of_shares()).await,
            Ok(Ok(()))
        ) {
            ui.say(
                "warning: not all containers that write to shared directories could be stopped.",
            );
        }
    }
}

/// Also says which contexts are current, where ours were.
fn remove_contexts(machine: &Machine, ui: &Ui) -> Result<()> {
    let docker = DockerConfig::of_user().and_then(|config| {
        if config.remove(machine)? {
            ui.say(&format!("docker's context is now {}.", config.current()?));
        }
        Ok(())
    });
    // A machine that never had a cluster has no business in the user's kubeconfig.
    let kube = if machine.kubeconfig().exists() {
        cluster::remove_users_contexts(machine, |_| true, ui)
    } else {
        Ok(())
    };
    docker.and(kube).context("the machine has stopped, but its contexts are still in place")
}

pub async fn down(machine: &Machine, force: bool) -> Result<()> {
    let ui = Ui::new();
    if force {
        // Ahead of the lock, which a command that waits for this very guest may hold.
        let _ = control::ask(machine, Request::Stop(Stop::AtOnce)).await;
    }
    let _lock = machine.lock(&ui).await?;
    let was_running = stop(machine, force, &ui).await?;
    if force {
        machine.suspension().0.clear()?;
    }
    remove_contexts(machine, &ui)?;
    let state = match machine.suspension().exists() {
        true => format!("is suspended; `{}` discards its memory", machine.command("down --force")),
        false if was_running || force => "has stopped".into(),
        false => "is not running".into(),
    };
    ui.say(&format!("{} {state}.", machine.name()));
    Ok(())
}

pub async fn suspend(machine: &Machine) -> Result<()> {
    let ui = Ui::new();
    let _lock = machine.lock(&ui).await?;
    if !machine.suspension().exists() {
        let record = super::running(machine).await?;
        ui.step("Saving the machine");
        snapshot::ask_to_save(machine, &record, Request::Suspend).await?;
    }
    stop(machine, true, &ui).await?;
    remove_contexts(machine, &ui)?;
    ui.say(&format!(
        "{} is suspended, and `{}` goes on from here.",
        machine.name(),
        machine.command("up")
    ));
    Ok(())
}

pub async fn delete(machine: &Machine, force: bool) -> Result<()> {
    let question = format!(
        "Delete {} with all its images, containers, volumes, clusters and snapshots?",
        machine.name()
    );
    ensure!(
        force || !machine.directory.exists() || ui::confirm(&question)?,
        "nothing was deleted; answer yes, or run `{}`",
        machine.command("delete --force")
    );
    let ui = Ui::new();
    let _lock = machine.lock(&ui).await?;
    stop_writers_of_shares(machine, &ui).await;
    stop(machine, true, &ui).await?;
    remove_contexts(machine, &ui)?;
    if machine.directory.exists() {
        fs::remove_dir_all(&machine.directory)
            .with_context(|| format!("cannot remove {}", machine.directory.display()))?;
        ui.say(&format!("{} is deleted.", machine.name()));
    } else {
        ui.say(&format!("There is no machine {}.", machine.profile));
    }
    Ok(())
}

//! `down` and `delete`.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_images::Progress;

use super::snapshot;
use crate::contexts::docker::DockerConfig;
use crate::contexts::kube::Kubeconfig;
use crate::machine::Machine;
use crate::supervisor::control::{self, Request, Stop};
use crate::ui::Ui;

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

pub fn restore_contexts(machine: &Machine) -> Result<()> {
    let docker = DockerConfig::of_user().and_then(|config| config.remove(machine));
    // A machine that never had a cluster has no business in the user's kubeconfig.
    let kube = if machine.kubeconfig().exists() {
        Kubeconfig::of_user().and_then(|config| config.remove(machine, None))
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
    restore_contexts(machine)?;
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
    restore_contexts(machine)?;
    ui.say(&format!(
        "{} is suspended, and `{}` goes on from here.",
        machine.name(),
        machine.command("up")
    ));
    Ok(())
}

pub async fn delete(machine: &Machine, force: bool) -> Result<()> {
    if !force
        && machine.directory.exists()
        && io::stdin().is_terminal()
        && io::stderr().is_terminal()
    {
        write!(
            io::stderr(),
            "Delete {} with all its images, containers, volumes, clusters and snapshots? [y/N] ",
            machine.name()
        )?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(
            ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
            "nothing was deleted"
        );
    }
    let ui = Ui::new();
    let _lock = machine.lock(&ui).await?;
    stop(machine, true, &ui).await?;
    restore_contexts(machine)?;
    if machine.directory.exists() {
        fs::remove_dir_all(&machine.directory)
            .with_context(|| format!("cannot remove {}", machine.directory.display()))?;
        ui.say(&format!("{} is deleted.", machine.name()));
    } else {
        ui.say(&format!("There is no machine {}.", machine.profile));
    }
    Ok(())
}

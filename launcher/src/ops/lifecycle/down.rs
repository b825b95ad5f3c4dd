//! `down` and `delete`.

use anyhow::{Context, Result, bail, ensure};
use slipway_images::Progress;

use crate::integrations::contexts::docker::DockerConfig;
use crate::model::error::{ErrorCode, Failure};
use crate::ops::Slipway;
use crate::ops::lifecycle::{save, stop};
use crate::platform::reporter::Reporter;
use crate::store::Machine;
use crate::supervisor::control::{self, Request, Stop};
use crate::{cluster, driver};

/// Also reports the new current contexts, if the machine's were current.
fn remove_contexts(machine: &Machine, reporter: &Reporter) -> Result<()> {
    let docker = DockerConfig::of_user().and_then(|config| {
        if config.remove(machine)? {
            reporter.say(&format!("docker's context is now {}.", config.current()?));
        }
        Ok(())
    });
    let remove = || cluster::remove_users_contexts(machine, |_| true, reporter);
    let kube = match machine.kubeconfig().exists() {
        true => remove(),
        // The machine's directory is gone, so it is unknown whether it had a cluster.
        false if !machine.record_file().exists() => remove().or(Ok(())),
        // The machine never had a cluster, so the user's kubeconfig is left alone.
        false => Ok(()),
    };
    docker.and(kube).context("the machine has stopped, but its contexts are still in place")
}

impl Slipway {
    /// Shuts the machine down and removes its contexts. With `force`, it kills the guest instead of
    /// shutting it down.
    pub async fn down(&self, force: bool) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        if force {
            // The stop is sent before taking the lock, whose holder may be waiting for this guest.
            let _ = control::ask(machine, Request::Stop(Stop::AtOnce)).await;
        }
        let _lock = machine.lock(reporter).await?;
        let _awake = if force { None } else { Some(control::keep_awake(machine).await) };
        let was_running = stop::stop(machine, force, reporter).await?;
        // A killed supervisor leaves its sockets behind.
        if let Some(_lock) = machine.try_supervisor_lock()? {
            machine.remove_sockets();
        }
        if force {
            machine.suspension().0.clear()?;
        }
        remove_contexts(machine, reporter)?;
        let state = match machine.suspension().exists() {
            true => {
                format!("is suspended; `{}` discards its memory", machine.command("down --force"))
            }
            false if was_running || force => "has stopped".into(),
            false => "is not running".into(),
        };
        reporter.say(&format!("{} {state}.", machine.name()));
        machine.typo_hint().inspect(|hint| reporter.say(hint));
        Ok(())
    }

    /// Saves the guest's memory and stops the machine. The next `up` resumes it.
    pub async fn suspend(&self) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let _lock = self.lock_awake().await?;
        if !machine.suspension().exists() {
            let record = crate::ops::existing(machine)?;
            if let Some(blocker) = driver::of(record.backend).why_cannot_save() {
                bail!(Failure::new(
                    ErrorCode::Unsupported,
                    blocker,
                    format!("stop it with `{}`", machine.command("down"))
                ));
            }
            save::wait_until_settled(machine, &record).await?;
            crate::ops::running(machine).await?;
            reporter.step("Saving the machine");
            save::ask_to_save(machine, &record, Request::Suspend).await?;
        }
        stop::stop(machine, true, reporter).await?;
        remove_contexts(machine, reporter)?;
        reporter.say(&format!(
            "{} is suspended, and `{}` resumes it.",
            machine.name(),
            machine.command("up")
        ));
        Ok(())
    }

    /// Removes the machine and all its data. Without `force`, the observer must confirm.
    pub async fn delete(&self, force: bool) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let question = format!(
            "Delete {} with all its images, containers, volumes, clusters and snapshots?",
            machine.name()
        );
        ensure!(
            force || !machine.directory.exists() || reporter.confirm(&question)?,
            Failure::new(
                ErrorCode::NeedsConfirmation,
                "nothing was deleted",
                format!("answer yes, or run `{}`", machine.command("delete --force"))
            )
        );
        let _lock = self.lock_awake().await?;
        stop::stop_writers_of_shares(machine, reporter).await;
        stop::stop(machine, true, reporter).await?;
        remove_contexts(machine, reporter)?;
        if machine.directory.exists() {
            machine
                .remove_directory()
                .with_context(|| format!("cannot remove {}", machine.directory.display()))?;
            reporter.say(&format!("{} is deleted.", machine.name()));
        } else {
            reporter.say(&format!("There is no machine {}.", machine.profile));
            machine.typo_hint().inspect(|hint| reporter.say(hint));
        }
        Ok(())
    }
}

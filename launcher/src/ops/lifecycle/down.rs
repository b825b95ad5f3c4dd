//! `down` and `delete`.

use anyhow::{Context, Result, bail, ensure};
use slipway_images::Progress;

use crate::integrations::contexts::docker::DockerConfig;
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
        // Whether it had a cluster is not known once its directory has been deleted.
        false if !machine.record_file().exists() => remove().or(Ok(())),
        // A machine that never had one has no business in the user's kubeconfig.
        false => Ok(()),
    };
    docker.and(kube).context("the machine has stopped, but its contexts are still in place")
}

impl Slipway {
    /// Shuts the machine down, or with `force` cuts its power, and removes its contexts.
    pub async fn down(&self, force: bool) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        if force {
            // This comes before the lock, which a command that waits for this very guest may hold.
            let _ = control::ask(machine, Request::Stop(Stop::AtOnce)).await;
        }
        let _lock = machine.lock(reporter).await?;
        let _awake = if force { None } else { Some(control::keep_awake(machine).await) };
        let was_running = stop::stop(machine, force, reporter).await?;
        // A supervisor that was killed has left its sockets.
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

    /// Saves the memory and stops, so that the next `up` goes on from here.
    pub async fn suspend(&self) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let _lock = self.lock_awake().await?;
        if !machine.suspension().exists() {
            let record = crate::ops::existing(machine)?;
            if let Some(blocker) = driver::of(record.backend).why_cannot_save() {
                bail!("{blocker}; stop it with `{}`", machine.command("down"));
            }
            save::wait_until_settled(machine, &record).await?;
            crate::ops::running(machine).await?;
            reporter.step("Saving the machine");
            save::ask_to_save(machine, &record, Request::Suspend).await?;
        }
        stop::stop(machine, true, reporter).await?;
        remove_contexts(machine, reporter)?;
        reporter.say(&format!(
            "{} is suspended, and `{}` goes on from here.",
            machine.name(),
            machine.command("up")
        ));
        Ok(())
    }

    /// Removes the machine with all its data. Without `force` it needs the observer's yes.
    pub async fn delete(&self, force: bool) -> Result<()> {
        let Self { machine, reporter, .. } = self;
        let question = format!(
            "Delete {} with all its images, containers, volumes, clusters and snapshots?",
            machine.name()
        );
        ensure!(
            force || !machine.directory.exists() || reporter.confirm(&question)?,
            "nothing was deleted; answer yes, or run `{}`",
            machine.command("delete --force")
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

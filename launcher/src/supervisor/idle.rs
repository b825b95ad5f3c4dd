//! Puts an idle machine to sleep, and wakes it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::runtime;
use tokio::sync::watch;
use tokio::time::timeout;

use super::control::Stop;
use super::docker_proxy::DockerProxy;
use super::saving::Saver;
use super::sleep::Sleep;
use super::sync::Clock;
use super::{Ended, blocking};
use crate::driver::{self, Handle};
use crate::engine::EngineApi;
use crate::model::backend::Features;
use crate::store::{Machine, Record};

const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(30);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// How a sleep has ended.
pub enum Waking {
    /// The same VMM goes on.
    InPlace,
    /// The guest is in the machine's suspension, and is wanted.
    FromSuspension,
    /// It is there, and the supervisor is to end.
    Never,
}

#[derive(Clone)]
pub struct Sleeper {
    pub machine: Machine,
    pub record: Arc<Record>,
    pub sleep: Sleep,
    pub docker: Option<Arc<DockerProxy>>,
    pub saver: Arc<Saver>,
    pub clock: Arc<Clock>,
    pub stop: watch::Receiver<Option<Stop>>,
}

impl Sleeper {
    fn api(&self) -> EngineApi {
        EngineApi::of(&self.machine, &self.record)
    }

    fn features(&self) -> Features {
        driver::of(self.record.backend).features()
    }

    /// The first `up` is at work without a lease.
    async fn is_at_work(&self) -> Result<bool> {
        let clusters_sleep = self.record.spec.clusters_sleep;
        Ok(self.machine.try_command_lock()?.is_none()
            || self.api().runs_any(|own| clusters_sleep && own.role().is_some()).await?)
    }

    async fn prepare(&self) -> Result<()> {
        if let Some(docker) = &self.docker {
            docker.record_polls().await;
        }
        // Its memory may be lost while it sleeps.
        let api = self.api();
        api.agent.run(api.engine.command(&["sync"])).await?;
        Ok(timeout(ANSWER_TIMEOUT, self.sleep.until_unwanted()).await?)
    }

    /// Returns once clients are held back.
    pub async fn until_idle(&self) {
        let Some(limit) = self.sleep.idle_limit else { return std::future::pending().await };
        loop {
            tokio::time::sleep(LONGEST_CHECK_INTERVAL.min(limit / 5)).await;
            if self.sleep.is_asleep() || self.is_at_work().await.unwrap_or(true) {
                self.sleep.note_use();
            } else if self.sleep.is_unused() && self.prepare().await.is_ok() && self.sleep.begin() {
                return;
            }
            // Not at every check, for as long as one client stays.
            if self.sleep.is_unused() {
                self.sleep.note_use();
            }
        }
    }

    /// Returns whether it is a client that wants the machine.
    async fn until_wanted(&self) -> bool {
        tracing::info!("the machine is asleep");
        let mut stop = self.stop.clone();
        tokio::select! {
            biased;
            _ = stop.wait_for(Option::is_some) => false,
            () = self.sleep.until_wanted() => true,
        }
    }

    async fn pause_until_wanted(&self, guest: &Handle) -> Result<()> {
        let (this, guest, runtime) = (self.clone(), guest.clone(), runtime::Handle::current());
        let pause = move || {
            guest.pause_during(|| {
                runtime.block_on(this.until_wanted());
            })
        };
        let outcome = blocking::on_a_thread(pause).await.context("no thread can be started")?;
        let up = self.machine.command("up");
        outcome.context(format!("the machine cannot be woken; run `{up}` to start it again"))
    }

    /// A guest that cannot be saved stands still.
    pub async fn sleep(&self, guest: &Handle, ended: &mut Ended) -> Result<Waking> {
        if driver::of(self.record.backend).why_cannot_save().is_some() {
            return self.pause_until_wanted(guest).await.map(|()| Waking::InPlace);
        }
        if let Err(cause) = self.saver.suspend().await {
            tracing::warn!("the machine stays awake, since it cannot be saved: {cause:#}");
            return Ok(Waking::InPlace);
        }
        let guest = guest.clone();
        blocking::on_a_thread(move || guest.kill()).await;
        let _ = ended.await;
        Ok(if self.until_wanted().await { Waking::FromSuspension } else { Waking::Never })
    }

    async fn catch_up(&self) -> Result<()> {
        let agent = self.api().agent;
        let mut timer = driver::stall_timer(&self.record);
        // A restored guest first resets its streams.
        while !matches!(timeout(ANSWER_TIMEOUT, agent.clock(0)).await, Ok(Ok(_))) {
            if timer.has_expired(()) {
                bail!("it {}", timer.complaint());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        if self.features().needs_reseeding {
            agent.reseed().await?;
        }
        self.clock.set().await.map(drop)
    }

    /// For a guest that runs again. Lets the clients in.
    pub async fn finish_waking(self) {
        match self.catch_up().await {
            Ok(()) => tracing::info!("the machine is awake"),
            Err(cause) => tracing::warn!("the guest has not woken properly: {cause:#}"),
        }
        self.sleep.end();
    }
}

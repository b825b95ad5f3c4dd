//! The state machine that `docs/architecture.md` draws.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tokio::time::timeout;

use super::mailbox::{Job, Mailbox, Reply};
use super::saving::{Contents, Saver};
use super::shutdown;
use super::vmm::{HUNG_SHARE_HINT, KILL_TIMEOUT, Vmm};
use crate::agent::Agent;
use crate::driver::{self, Ending, Handle, Launch, VmCommand};
use crate::model::error::{ErrorCode, Failure};
use crate::store::{Machine, Record, console};
use crate::supervisor::blocking;
use crate::supervisor::phase::{Phase, Stop};
use crate::supervisor::retry::Backoff;
use crate::supervisor::sleep::Sleep;
use crate::supervisor::sync::Clock;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const WAKING_PAUSE: Duration = Duration::from_millis(10);

pub struct Task<'a> {
    pub machine: &'a Machine,
    pub record: &'a Record,
    /// `launch.saved` is set for as long as the saved memory matches the disk.
    pub launch: &'a mut Launch,
    pub mailbox: &'a mut Mailbox,
    pub sleep: Sleep,
    pub clock: Arc<Clock>,
}

/// What follows when a VMM has exited.
enum Next {
    StartAgain,
    Exit,
}

impl Task<'_> {
    /// Returns when the machine has stopped.
    pub async fn run(mut self) -> Result<()> {
        loop {
            let vmm = self.start_vmm().await?;
            if let Next::Exit = self.keep_running(vmm).await? {
                return Ok(());
            }
        }
    }

    async fn start_vmm(&mut self) -> Result<Vmm> {
        let until_overdue = async {
            self.mailbox.until_stop(Stop::Cleanly).await;
            tokio::time::sleep(KILL_TIMEOUT).await;
        };
        let vmm = tokio::select! {
            started = Vmm::start(self.machine.clone(), self.launch.clone()) => started?,
            () = until_overdue => bail!("the VMM has not started; {HUNG_SHARE_HINT}"),
        };
        if self.launch.saved.take().is_some() {
            let guest = vmm.guest.clone();
            let resume = spawn_blocking(move || guest.send(&VmCommand::Resume));
            self.mailbox.meanwhile(resume).await??;
        }
        Ok(vmm)
    }

    async fn keep_running(&mut self, mut vmm: Vmm) -> Result<Next> {
        let mut first_answer = self.await_first_answer();
        // The job that was still running when a stop was requested.
        let mut unfinished_job = None;
        while self.mailbox.phase() != Phase::Stopping {
            match self.mailbox.next_job() {
                Some((Job::Sleep, reply)) => {
                    let has_begun = self.mailbox.phase() == Phase::Running && self.sleep.begin();
                    let _ = reply.send(Ok(()));
                    if has_begun {
                        if let Some(next) = self.sleep_until_wanted(&mut vmm).await? {
                            return Ok(next);
                        }
                        first_answer = self.await_first_answer();
                    }
                }
                Some((job, reply)) => unfinished_job = self.run_job(job, reply, &vmm.guest).await,
                None => tokio::select! {
                    ending = &mut vmm.ended => return self.after(ending??),
                    () = self.mailbox.receive() => {}
                    Some(_) = first_answer.join_next() => self.note_answer(),
                },
            }
        }
        // Clients that have waited for the waking are served during a clean shutdown.
        self.sleep.end();
        let timer = driver::stall_timer(self.record);
        let forced = self.mailbox.until_stop(Stop::AtOnce);
        shutdown::shut_down(self.machine, vmm, timer, unfinished_job, forced).await?;
        Ok(Next::Exit)
    }

    /// Returns a set with one task, which finishes when the guest is ready for clients.
    fn await_first_answer(&self) -> JoinSet<()> {
        let mut task = JoinSet::new();
        let agent = Agent::of(self.machine);
        if self.mailbox.phase() == Phase::Starting {
            task.spawn(until_answer(agent));
            return task;
        }
        let (record, clock) = (self.record.clone(), Arc::clone(&self.clock));
        task.spawn(async move {
            match catch_up(&agent, &record, &clock).await {
                Ok(()) => tracing::info!("the machine is awake"),
                Err(cause) => tracing::warn!("the guest has not woken properly: {cause:#}"),
            }
        });
        task
    }

    fn note_answer(&mut self) {
        if self.mailbox.phase() != Phase::Suspended {
            self.mailbox.enter(Phase::Running);
        }
        if self.sleep.is_asleep() {
            self.sleep.end();
        }
    }

    fn saver(&self) -> Saver {
        Saver::new(self.machine.clone(), self.record.backend, self.launch.config.clone())
    }

    /// Returns the job's task if a stop is requested before the job finishes.
    async fn run_job(
        &mut self,
        job: Job,
        reply: Reply,
        guest: &Handle,
    ) -> Option<JoinHandle<bool>> {
        let earlier_phase = self.mailbox.phase();
        self.mailbox.enter(Phase::Saving);
        let (saver, guest) = (self.saver(), guest.clone());
        let mut task = tokio::spawn(async move {
            let suspends = matches!(job, Job::Suspend);
            let outcome = match job {
                Job::Snapshot(directory) => saver.snapshot(guest, directory, Contents::All).await,
                Job::SnapshotDisk(directory) => {
                    saver.snapshot(guest, directory, Contents::Disk).await
                }
                Job::Suspend | Job::Sleep => saver.suspend(guest).await,
                Job::Merge(change) => blocking::run(move || change(&guest)).await,
            };
            let has_suspended = suspends && outcome.is_ok();
            let _ = reply.send(outcome);
            has_suspended
        });
        let has_suspended = tokio::select! {
            finished = &mut task => finished.unwrap_or(false),
            () = self.mailbox.until_stop(Stop::Cleanly) => return Some(task),
        };
        self.mailbox.enter(if has_suspended { Phase::Suspended } else { earlier_phase });
        None
    }

    /// Returns `None` if the same VMM keeps running.
    async fn sleep_until_wanted(&mut self, vmm: &mut Vmm) -> Result<Option<Next>> {
        self.mailbox.enter(Phase::Asleep);
        let mut next = None;
        if driver::of(self.record.backend).why_cannot_save().is_some() {
            self.pause_until_wanted(vmm.guest.clone()).await?;
        } else {
            let saver = self.saver();
            match self.mailbox.meanwhile(saver.suspend(vmm.guest.clone())).await {
                Ok(()) => next = Some(self.stay_suspended(vmm).await?),
                Err(cause) => {
                    tracing::warn!("the machine stays awake, since it cannot be saved: {cause:#}")
                }
            }
        }
        self.mailbox.enter(Phase::Waking);
        Ok(next)
    }

    /// Returns when a client needs the machine, or when it is to stop.
    async fn until_wanted(&mut self) {
        tokio::select! {
            biased;
            () = self.mailbox.until_stop(Stop::Cleanly) => {}
            () = self.sleep.until_wanted() => {}
        }
    }

    async fn stay_suspended(&mut self, vmm: &mut Vmm) -> Result<Next> {
        self.mailbox.meanwhile(vmm.kill()).await;
        tracing::info!("the machine is asleep");
        self.until_wanted().await;
        if self.mailbox.phase() == Phase::Stopping {
            return Ok(Next::Exit);
        }
        let machine = self.machine.clone();
        blocking::run(move || machine.suspension().0.take(&machine.resumed())).await?;
        self.launch.saved = Some(self.machine.resumed());
        Ok(Next::StartAgain)
    }

    /// Puts a guest that cannot be saved to sleep by pausing it.
    async fn pause_until_wanted(&mut self, guest: Handle) -> Result<()> {
        let (wake, woken) = oneshot::channel::<()>();
        let mut pause = pin!(blocking::run(move || {
            guest.pause_during(|| {
                tracing::info!("the machine is asleep");
                let _ = woken.blocking_recv();
            })
        }));
        let outcome = tokio::select! {
            outcome = &mut pause => outcome,
            () = self.until_wanted() => {
                drop(wake);
                self.mailbox.meanwhile(pause).await
            }
        };
        let up = self.machine.command("up");
        outcome.context(format!("the machine cannot be woken; run `{up}` to start it again"))
    }

    /// Decides what follows a VMM that has exited by itself.
    fn after(&mut self, ending: Ending) -> Result<Next> {
        tracing::info!("the guest has ended: {ending:?}");
        let machine = self.machine;
        match ending {
            Ending::Rebooted if self.mailbox.phase() == Phase::Waking => Ok(Next::StartAgain),
            Ending::Rebooted => {
                self.mailbox.enter(Phase::Starting);
                Ok(Next::StartAgain)
            }
            Ending::PoweredOff | Ending::Stalled => Ok(Next::Exit),
            Ending::Failed(cause) => {
                let cause = console::explain(machine, &machine.qualify_commands(&cause));
                bail!(Failure::new(ErrorCode::GuestCrashed, cause, ""))
            }
            Ending::NoRelay => {
                let cause = console::explain(machine, slipway_guest::file_relay::NO_HOST);
                let hint = "try again, or share nothing with `--mount none`";
                bail!(Failure::new(ErrorCode::SharesFailed, cause, hint))
            }
            Ending::EmulatorRace => {
                let up = machine.command("up");
                let hint = format!("run `{up}` to start it again. With `cpus: 1` it cannot happen");
                let cause = console::explain(machine, driver::EMULATOR_RACE);
                bail!(Failure::new(ErrorCode::EmulatorCrashed, cause, hint))
            }
        }
    }
}

async fn answers(agent: &Agent) -> bool {
    matches!(timeout(ANSWER_TIMEOUT, agent.clock(0)).await, Ok(Ok(_)))
}

async fn until_answer(agent: Agent) {
    let mut backoff = Backoff::default();
    while !answers(&agent).await {
        backoff.pause().await;
    }
}

/// Gives a guest that has slept a new random seed and the right time.
async fn catch_up(agent: &Agent, record: &Record, clock: &Clock) -> Result<()> {
    let mut timer = driver::stall_timer(record);
    // A restored guest first resets its streams.
    while !answers(agent).await {
        if timer.has_expired(()) {
            bail!("it {}", timer.complaint());
        }
        tokio::time::sleep(WAKING_PAUSE).await;
    }
    if driver::of(record.backend).features().needs_reseeding {
        agent.reseed().await?;
    }
    clock.set().await.map(drop)
}

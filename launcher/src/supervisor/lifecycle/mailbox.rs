//! The messages to the lifecycle task, and the state that they change.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot, watch};

use crate::driver::Handle;
use crate::model::error::{ErrorCode, Failure};
use crate::supervisor::phase::{Phase, Stop};

pub type LayerChange = Box<dyn FnOnce(&Handle) -> Result<()> + Send>;
pub type Reply = oneshot::Sender<Result<()>>;

/// Work that needs exclusive use of the guest and its disk. Jobs run one at a time, in order.
pub enum Job {
    Snapshot(PathBuf),
    SnapshotDisk(PathBuf),
    Suspend,
    Merge(LayerChange),
    Sleep,
}

enum Message {
    Job(Job, Reply),
    Stop(Stop),
    /// A sandbox has expired. The file is its command lock.
    Expire(Stop, Option<File>),
}

/// The sending side, which any task may hold.
#[derive(Clone)]
pub struct Lifecycle {
    messages: mpsc::UnboundedSender<Message>,
    phase: watch::Receiver<Phase>,
}

fn refusal(phase: Phase) -> Failure {
    let state = match phase {
        Phase::Asleep => "asleep",
        Phase::Suspended => "being suspended",
        _ => "stopping",
    };
    Failure::new(ErrorCode::NotRunning, format!("the machine is {state}"), "run the command again")
}

impl Lifecycle {
    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    /// The receiver reports each change from now on.
    pub fn subscribe(&self) -> watch::Receiver<Phase> {
        let mut phase = self.phase.clone();
        phase.mark_unchanged();
        phase
    }

    pub fn stop(&self, how: Stop) {
        let _ = self.messages.send(Message::Stop(how));
    }

    /// The supervisor holds `command_lock` until it has removed the sandbox.
    pub(super) fn expire(&self, how: Stop, command_lock: Option<File>) {
        let _ = self.messages.send(Message::Expire(how, command_lock));
    }

    async fn run(&self, job: Job) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.messages.send(Message::Job(job, reply));
        outcome.await.map_err(|_| refusal(Phase::Stopping))?
    }

    /// The guest keeps running afterwards.
    pub async fn snapshot(&self, directory: PathBuf) -> Result<()> {
        self.run(Job::Snapshot(directory)).await
    }

    pub async fn snapshot_disk(&self, directory: PathBuf) -> Result<()> {
        self.run(Job::SnapshotDisk(directory)).await
    }

    /// Unless this fails, the caller must stop the machine next.
    pub async fn suspend(&self) -> Result<()> {
        self.run(Job::Suspend).await
    }

    /// Returns when the sleep has begun, or when a client has prevented it.
    pub(super) async fn sleep(&self) -> Result<()> {
        self.run(Job::Sleep).await
    }

    /// Runs `step` on a thread, while no save, start or shutdown uses the disk's layers.
    pub(super) async fn merge<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Handle) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, value) = oneshot::channel();
        let change = move |guest: &Handle| {
            let _ = sender.send(step(guest)?);
            Ok(())
        };
        self.run(Job::Merge(Box::new(change))).await?;
        value.await.context("a step of the merge was skipped")
    }
}

/// The receiving side, which only the lifecycle task holds.
pub struct Mailbox {
    messages: mpsc::UnboundedReceiver<Message>,
    phase: watch::Sender<Phase>,
    jobs: VecDeque<(Job, Reply)>,
    stop: Option<Stop>,
    /// The command lock of a sandbox that has expired.
    command_lock: Option<File>,
}

impl Mailbox {
    pub fn new() -> (Self, Lifecycle) {
        let (sender, messages) = mpsc::unbounded_channel();
        let phase = watch::Sender::new(Phase::Starting);
        let lifecycle = Lifecycle { messages: sender, phase: phase.subscribe() };
        (Self { messages, phase, jobs: VecDeque::new(), stop: None, command_lock: None }, lifecycle)
    }

    /// Returns the command lock of a sandbox that has expired, even if its message was not read.
    pub fn into_command_lock(mut self) -> Option<File> {
        while let Ok(message) = self.messages.try_recv() {
            if let Message::Expire(_, command_lock) = message {
                return command_lock;
            }
        }
        self.command_lock
    }

    pub(super) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    /// No phase follows [`Phase::Stopping`].
    pub(super) fn enter(&mut self, phase: Phase) {
        if ![phase, Phase::Stopping].contains(&self.phase()) {
            self.phase.send_replace(phase);
        }
        self.refuse_impossible_jobs();
    }

    fn refuse_impossible_jobs(&mut self) {
        let phase = self.phase();
        if phase == Phase::Asleep || phase.is_stopping() {
            for (_, reply) in self.jobs.drain(..) {
                let _ = reply.send(Err(refusal(phase).into()));
            }
        }
    }

    /// Waits for one message, and applies it. It is safe to cancel.
    pub(super) async fn receive(&mut self) {
        match self.messages.recv().await {
            Some(Message::Job(job, reply)) => {
                self.jobs.push_back((job, reply));
                self.refuse_impossible_jobs();
            }
            Some(Message::Stop(how)) => self.want_stop(how),
            Some(Message::Expire(how, command_lock)) => {
                self.command_lock = command_lock;
                self.want_stop(how);
            }
            None => std::future::pending().await,
        }
    }

    /// A firmer request is never softened by a later one.
    fn want_stop(&mut self, how: Stop) {
        self.stop = self.stop.max(Some(how));
        self.enter(Phase::Stopping);
    }

    /// Jobs wait while the machine wakes.
    pub(super) fn next_job(&mut self) -> Option<(Job, Reply)> {
        if self.phase() == Phase::Waking { None } else { self.jobs.pop_front() }
    }

    /// Receives messages until a stop is wanted that is at least as firm as `how`.
    pub(super) async fn until_stop(&mut self, how: Stop) {
        while self.stop < Some(how) {
            self.receive().await;
        }
    }

    /// Receives messages while `work` runs, so that the phase shows a stop at once.
    pub(super) async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                outcome = &mut work => return outcome,
                () = self.receive() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_stop_is_never_softened_and_no_phase_follows_it() {
        let (mut mailbox, lifecycle) = Mailbox::new();
        lifecycle.stop(Stop::Cleanly);
        assert!(mailbox.until_stop(Stop::AtOnce).now_or_never().is_none());
        lifecycle.stop(Stop::AtOnce);
        lifecycle.stop(Stop::Cleanly);
        mailbox.receive().await;
        mailbox.receive().await;
        assert!(mailbox.until_stop(Stop::AtOnce).now_or_never().is_some());
        mailbox.enter(Phase::Running);
        assert_eq!(lifecycle.phase(), Phase::Stopping);
    }

    #[tokio::test]
    async fn a_job_waits_for_the_waking_and_is_refused_once_the_guest_cannot_run() {
        for phase in [Phase::Asleep, Phase::Suspended, Phase::Stopping] {
            let (mut mailbox, lifecycle) = Mailbox::new();
            mailbox.enter(Phase::Waking);
            let mut queued = Box::pin(lifecycle.suspend());
            assert!((&mut queued).now_or_never().is_none());
            mailbox.receive().await;
            assert!(mailbox.next_job().is_none() && mailbox.jobs.len() == 1);

            mailbox.enter(phase);
            let later = mailbox.meanwhile(lifecycle.suspend()).await;
            for outcome in [queued.await, later] {
                assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&refusal(phase)));
            }
        }
    }
}

//! Saves the running guest. That is the supervisor's work, so no interrupted command leaves it paused.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::DATA_DISK;
use slipway_guest::protocol::Command;
use slipway_vmm::VmConfig;
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::spawn_blocking;

use crate::agent::Agent;
use crate::driver::{self, Handle, VmCommand};
use crate::model::backend::Backend;
use crate::store::snapshot::{Snapshot, parts};
use crate::store::{Machine, check_free_space};

pub struct Saver {
    machine: Machine,
    backend: Backend,
    config: VmConfig,
    /// Locked for the time of a save.
    guest: Mutex<watch::Receiver<Option<Handle>>>,
}

impl Saver {
    pub fn new(
        machine: Machine,
        backend: Backend,
        config: VmConfig,
        guest: watch::Receiver<Option<Handle>>,
    ) -> Self {
        Self { machine, backend, config, guest: Mutex::new(guest) }
    }

    /// Keeps all others from saving the guest, changing its layers, shutting it down or starting it again.
    pub async fn turn(&self) -> MutexGuard<'_, watch::Receiver<Option<Handle>>> {
        self.guest.lock().await
    }

    /// One that has been suspended may still be there for a moment, and must not be resumed.
    pub fn guest(&self, turn: &watch::Receiver<Option<Handle>>) -> Result<Handle> {
        ensure!(
            !self.machine.suspension().exists(),
            "the machine is being suspended; run the command again"
        );
        turn.borrow().clone().context("the guest has not started yet")
    }

    /// The guest goes on afterwards.
    pub async fn snapshot(&self, target: PathBuf) -> Result<()> {
        let turn = self.turn().await;
        let guest = self.guest(&turn)?;
        let target = Snapshot::at(target).0;
        let machine = self.machine.clone();
        check_free_space(&machine.directory)?;
        let staged = target.stage()?;
        let directory = staged.path().to_owned();
        let driver = driver::of(self.backend);
        let takes_layers = driver.features().takes_layers;
        let save_disk = move |guest: &Handle, directory: &Path| match takes_layers {
            true => parts::shared_disk(&machine, directory, &|files| switch_disk(guest, files)),
            false => parts::copied_disk(&machine, directory),
        };
        let outcome = if driver.why_cannot_save().is_some() {
            parts::settings(&self.machine, None, &directory)?;
            self.freeze_disk("--freeze").await?;
            let save = move || match takes_layers {
                true => while_quiesced(&guest, || save_disk(&guest, &directory)),
                false => save_disk(&guest, &directory),
            };
            let saved = spawn_blocking(save).await?;
            self.freeze_disk("--unfreeze").await.and(saved)
        } else {
            let save_memory = self.saving_memory();
            let save = move || {
                let saved =
                    save_memory(&guest, &directory).and_then(|()| save_disk(&guest, &directory));
                guest.send(&VmCommand::Resume).and(saved)
            };
            spawn_blocking(save).await?
        };
        outcome.or_else(|failure| check_free_space(&self.machine.directory).and(Err(failure)))?;
        spawn_blocking(move || target.commit(staged)).await?
    }

    /// Unless this fails, the guest stays paused and must never run again.
    pub async fn suspend(&self) -> Result<()> {
        let turn = self.turn().await;
        let guest = self.guest(&turn)?;
        let target = self.machine.suspension().0;
        let save = self.saving_memory();
        check_free_space(&self.machine.directory)?;
        let suspend = move || {
            let staged = target.stage()?;
            let outcome = save(&guest, staged.path()).and_then(|()| target.commit(staged));
            outcome.or_else(|failure| {
                target.clear().and_then(|()| guest.send(&VmCommand::Resume)).and(Err(failure))
            })
        };
        spawn_blocking(suspend).await?
    }

    fn saving_memory(&self) -> impl Fn(&Handle, &Path) -> Result<()> + use<> {
        let machine = self.machine.clone();
        let backend = self.backend;
        let config = self.config.clone();
        move |guest, directory| {
            parts::settings(&machine, Some(backend), directory)?;
            parts::boot_files(&machine, &config, directory)?;
            let saved = guest.send(&VmCommand::Save(machine.saving()));
            // Also after a failure, so that the room is given back.
            parts::memory(&machine, directory).and(saved)
        }
    }

    async fn freeze_disk(&self, flag: &str) -> Result<()> {
        let argv = ["fsfreeze", flag, DATA_DISK].map(String::from).into();
        Agent::of(&self.machine).run(Command { argv, ..Command::default() }).await.map(drop)
    }
}

/// For a guest that is quiesced, or saved.
pub fn switch_disk(guest: &Handle, files: Vec<File>) -> Result<()> {
    // It would go on writing a layer that is now a snapshot's.
    guest.send_to_devices(&VmCommand::ReplaceDisk { files }).inspect_err(|_| guest.kill())
}

pub fn while_quiesced(guest: &Handle, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let outcome = guest.send_to_devices(&VmCommand::Quiesce).and_then(|()| work());
    outcome.and(guest.send_to_devices(&VmCommand::Resume))
}

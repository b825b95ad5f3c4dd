//! Saves the running guest. That is the supervisor's work, so no interrupted command leaves it paused.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use slipway_guest::boot::DATA_DISK;
use slipway_guest::protocol::Command;
use slipway_vmm::VmConfig;
use tokio::sync::{Mutex, watch};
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

    /// The guest goes on afterwards.
    pub async fn snapshot(&self, target: PathBuf) -> Result<()> {
        let guest = self.guest.lock().await;
        let target = Snapshot::at(target).0;
        let machine = self.machine.clone();
        check_free_space(&machine.directory)?;
        let staged = target.stage()?;
        let directory = staged.path().to_owned();
        let outcome = if driver::of(self.backend).why_cannot_save().is_some() {
            parts::settings(&machine, None, &directory)?;
            self.freeze_disk("--freeze").await?;
            let copied = spawn_blocking(move || parts::disk(&machine, &directory)).await?;
            self.freeze_disk("--unfreeze").await.and(copied)
        } else {
            let guest = current(&guest)?;
            let save = self.saving_memory();
            let copy = move || {
                let copied =
                    save(&guest, &directory).and_then(|()| parts::disk(&machine, &directory));
                guest.send(&VmCommand::Resume).and(copied)
            };
            spawn_blocking(copy).await?
        };
        outcome.or_else(|failure| check_free_space(&self.machine.directory).and(Err(failure)))?;
        spawn_blocking(move || target.commit(staged)).await?
    }

    /// Unless this fails, the guest stays paused and must never run again.
    pub async fn suspend(&self) -> Result<()> {
        let turn = self.guest.lock().await;
        let guest = current(&turn)?;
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
            parts::boot_files(&config, directory)?;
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

fn current(guest: &watch::Receiver<Option<Handle>>) -> Result<Handle> {
    guest.borrow().clone().context("the guest has not started yet")
}

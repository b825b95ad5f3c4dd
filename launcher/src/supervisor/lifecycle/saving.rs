//! Saves the running guest. The supervisor does this, so that an interrupted command cannot leave
//! the guest paused.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use slipway_guest::boot::DATA_DISK;
use slipway_guest::protocol::Command;
use slipway_vmm::VmConfig;
use tokio::task::spawn_blocking;

use crate::agent::Agent;
use crate::driver::{self, Handle, VmCommand};
use crate::model::backend::Backend;
use crate::store::snapshot::{Snapshot, parts};
use crate::store::{Machine, check_free_space};

#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    All,
    Disk,
}

pub struct Saver {
    machine: Machine,
    backend: Backend,
    config: VmConfig,
}

impl Saver {
    pub fn new(machine: Machine, backend: Backend, config: VmConfig) -> Self {
        Self { machine, backend, config }
    }

    /// The guest keeps running afterwards.
    pub async fn snapshot(&self, guest: Handle, target: PathBuf, contents: Contents) -> Result<()> {
        let target = Snapshot::at(target).0;
        let machine = self.machine.clone();
        self.check_free_space().await?;
        let (staged, target) = spawn_blocking(move || (target.stage(), target)).await?;
        let staged = staged?;
        let directory = staged.path().to_owned();
        let driver = driver::of(self.backend);
        // Layers that another machine shares could never be merged.
        let takes_layers = driver.features().takes_layers && contents == Contents::All;
        let save_disk = move |guest: &Handle, directory: &Path| match takes_layers {
            true => parts::shared_disk(&machine, directory, &|files| switch_disk(guest, files)),
            false => parts::copied_disk(&machine, directory),
        };
        let outcome = if contents == Contents::Disk || driver.why_cannot_save().is_some() {
            if contents == Contents::All {
                let (machine, staging) = (self.machine.clone(), directory.clone());
                spawn_blocking(move || parts::settings(&machine, None, &staging)).await??;
            }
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
        if outcome.is_err() {
            // A full disk is the better explanation.
            self.check_free_space().await?;
        }
        outcome?;
        spawn_blocking(move || target.commit(staged)).await?
    }

    /// Unless this fails, the guest stays paused and must never run again.
    pub async fn suspend(&self, guest: Handle) -> Result<()> {
        let target = self.machine.suspension().0;
        let save = self.saving_memory();
        self.check_free_space().await?;
        let suspend = move || {
            let staged = target.stage()?;
            let outcome = save(&guest, staged.path()).and_then(|()| target.commit(staged));
            if outcome.is_err() {
                target.clear()?;
                guest.send(&VmCommand::Resume)?;
            }
            outcome
        };
        spawn_blocking(suspend).await?
    }

    async fn check_free_space(&self) -> Result<()> {
        let directory = self.machine.directory.clone();
        spawn_blocking(move || check_free_space(&directory)).await?
    }

    fn saving_memory(&self) -> impl Fn(&Handle, &Path) -> Result<()> + use<> {
        let machine = self.machine.clone();
        let backend = self.backend;
        let config = self.config.clone();
        move |guest, directory| {
            parts::settings(&machine, Some(backend), directory)?;
            parts::boot_files(&machine, &config, directory)?;
            let saved = guest.send(&VmCommand::Save(machine.saving()));
            // The memory is moved after a failure too, so that its space is freed with the staged
            // snapshot.
            parts::memory(&machine, directory).and(saved)
        }
    }

    async fn freeze_disk(&self, flag: &str) -> Result<()> {
        let argv = ["fsfreeze", flag, DATA_DISK].map(String::from).into();
        Agent::of(&self.machine).run(Command { argv, ..Command::default() }).await.map(drop)
    }
}

/// The guest must be quiesced or saved.
pub fn switch_disk(guest: &Handle, files: Vec<File>) -> Result<()> {
    // After a failure the guest would keep writing to a layer that now belongs to a snapshot.
    guest.send_to_devices(&VmCommand::ReplaceDisk { files }).inspect_err(|_| guest.kill())
}

pub fn while_quiesced(guest: &Handle, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let outcome = guest.send_to_devices(&VmCommand::Quiesce).and_then(|()| work());
    outcome.and(guest.send_to_devices(&VmCommand::Resume))
}

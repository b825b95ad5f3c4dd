//! Merges, while the guest runs, the layers that no snapshot needs apart any longer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use slipway_vmm::disk;
use tokio::sync::Notify;

use super::blocking;
use super::saving::{self, Saver};
use super::sleep::Sleep;
use crate::store::Machine;
use crate::store::layers::Switch;

/// The guest is paused for the last step of making its disk a raw file, but only if that copies so little.
const MAX_BYTES_WHILE_PAUSED: u64 = 256 << 20;
/// A guest may write faster than its layers are merged.
const MAX_ROUNDS: usize = 4;
const LOCK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Merger {
    pub machine: Machine,
    pub saver: Arc<Saver>,
    pub sleep: Sleep,
    /// Told when a snapshot is gone.
    pub wanted: Arc<Notify>,
}

/// Not on Tokio's pool, which the supervisor's end would wait for. Each step may be cut short.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking::on_a_thread(work).await.context("no thread can be started")?
}

impl Merger {
    /// Begins with what an earlier supervisor has left.
    pub async fn run(self) {
        loop {
            if let Err(cause) = self.merge_all().await {
                tracing::warn!(
                    "cannot merge the disk's layers until the next start or snapshot: {cause:#}"
                );
            }
            self.wanted.notified().await;
        }
    }

    /// Waits until no command uses a snapshot.
    async fn command_lock(&self) -> Result<std::fs::File> {
        loop {
            match self.machine.try_command_lock()? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(LOCK_INTERVAL).await,
            }
        }
    }

    /// Does `work` while no command, save or start reads the layers.
    async fn exclusively<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Machine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _locks = (self.command_lock().await?, self.saver.turn().await);
        let machine = self.machine.clone();
        on_a_thread(move || work(&machine)).await
    }

    /// The same, while the guest's disk stands still.
    async fn change_disk(&self, change: fn(&Machine, Switch) -> Result<()>) -> Result<()> {
        let (_lock, turn) = (self.command_lock().await?, self.saver.turn().await);
        let (machine, guest) = (self.machine.clone(), self.saver.guest(&turn)?);
        let work = move || {
            saving::while_quiesced(&guest, || {
                change(&machine, &|own| saving::switch_disk(&guest, own))
            })
        };
        on_a_thread(work).await
    }

    /// Returns whether there were any.
    async fn merge_read_only_layers(&self) -> Result<bool> {
        let mut has_merged = false;
        while let Some((merge, pair)) = self.exclusively(|own| Ok(own.begin_merge()?)).await? {
            let machine = self.machine.clone();
            on_a_thread(move || Ok(machine.run_merge(merge)?)).await?;
            self.exclusively(move |own| Ok(own.finish_merge(pair)?)).await?;
            has_merged = true;
        }
        Ok(has_merged)
    }

    async fn merge_all(&self) -> Result<()> {
        if !self.machine.has_layers_to_merge() {
            return Ok(());
        }
        let _awake = self.sleep.lease().await;
        for round in 1..=MAX_ROUNDS {
            let has_merged = self.merge_read_only_layers().await?;
            match self.machine.bytes_to_flatten() {
                Some(..=MAX_BYTES_WHILE_PAUSED) => {
                    return self.change_disk(Machine::flatten_disk).await;
                }
                Some(_) if round < MAX_ROUNDS => self.change_disk(Machine::seal_disk).await?,
                _ if has_merged => return self.change_disk(reopen).await,
                _ => break,
            }
        }
        Ok(())
    }
}

/// A layer that has been removed takes its room for as long as it is open.
fn reopen(machine: &Machine, switch: Switch) -> Result<()> {
    switch(disk::open_files(&machine.data_disk(), true)?)
}

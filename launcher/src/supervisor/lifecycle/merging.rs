//! Merges the disk layers that no snapshot needs any more, while the guest runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use slipway_vmm::disk;
use tokio::sync::Notify;

use super::mailbox::Lifecycle;
use super::saving;
use crate::driver::Handle;
use crate::model::error::ErrorCode;
use crate::store::Machine;
use crate::store::layers::Switch;
use crate::supervisor::blocking;
use crate::supervisor::sleep::Sleep;

/// The last step of flattening the disk to a raw file pauses the guest, so it runs only if it
/// copies at most this much.
const MAX_BYTES_WHILE_PAUSED: u64 = 256 << 20;
/// A guest may write faster than its layers are merged.
const MAX_ROUNDS: usize = 4;
const LOCK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Merger {
    pub machine: Machine,
    pub lifecycle: Lifecycle,
    pub sleep: Sleep,
    /// Notified when a snapshot is deleted or replaced.
    pub wanted: Arc<Notify>,
}

impl Merger {
    /// Starts with any layers that an earlier supervisor left unmerged.
    pub async fn run(self) {
        loop {
            if let Err(cause) = self.merge_all().await
                && ErrorCode::of(&cause) != ErrorCode::NotRunning
            {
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
            match blocking::with_machine(&self.machine, Machine::try_command_lock).await?? {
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
        let _lock = self.command_lock().await?;
        let machine = self.machine.clone();
        self.lifecycle.merge(move |_| work(&machine)).await
    }

    /// Like [`Self::exclusively`], and also quiesces the guest's disk.
    async fn change_disk(&self, change: fn(&Machine, Switch) -> Result<()>) -> Result<()> {
        let _lock = self.command_lock().await?;
        let machine = self.machine.clone();
        let step = move |guest: &Handle| {
            saving::while_quiesced(guest, || {
                change(&machine, &|files| saving::switch_disk(guest, files))
            })
        };
        self.lifecycle.merge(step).await
    }

    /// Returns whether any layers were merged.
    async fn merge_read_only_layers(&self) -> Result<bool> {
        let mut has_merged = false;
        while let Some((merge, pair)) =
            self.exclusively(|machine| Ok(machine.begin_merge()?)).await?
        {
            let machine = self.machine.clone();
            blocking::run(move || Ok(machine.run_merge(merge)?)).await?;
            self.exclusively(move |machine| Ok(machine.finish_merge(pair)?)).await?;
            has_merged = true;
        }
        Ok(has_merged)
    }

    async fn merge_all(&self) -> Result<()> {
        if !blocking::with_machine(&self.machine, Machine::has_layers_to_merge).await? {
            return Ok(());
        }
        let _awake = self.sleep.lease().await;
        for round in 1..=MAX_ROUNDS {
            let has_merged = self.merge_read_only_layers().await?;
            match blocking::with_machine(&self.machine, Machine::bytes_to_flatten).await? {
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

/// Reopens the disk, since a deleted layer uses space for as long as it is open.
fn reopen(machine: &Machine, switch: Switch) -> Result<()> {
    switch(disk::open_files(&machine.data_disk(), true)?)
}

//! Decides when a machine is idle enough to sleep.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

use super::mailbox::Lifecycle;
use crate::engine::EngineApi;
use crate::store::Machine;
use crate::supervisor::blocking;
use crate::supervisor::proxies::docker::DockerProxy;
use crate::supervisor::sleep::Sleep;

const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(30);
const LAST_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct IdleWatch {
    pub machine: Machine,
    pub api: EngineApi,
    /// Running nodes do not keep the machine awake.
    pub clusters_sleep: bool,
    pub sleep: Sleep,
    pub docker: Option<Arc<DockerProxy>>,
    pub lifecycle: Lifecycle,
}

impl IdleWatch {
    /// A held command lock counts as busy, because the first `up` works without a lease.
    async fn is_busy(&self) -> Result<bool> {
        let is_locked = |machine: &Machine| machine.try_command_lock().map(|lock| lock.is_none());
        if blocking::with_machine(&self.machine, is_locked).await?? {
            return Ok(true);
        }
        self.api.runs_any(|container| self.clusters_sleep && container.role().is_some()).await
    }

    async fn try_to_sleep(&self) -> Result<()> {
        if let Some(docker) = &self.docker {
            docker.record_polls().await;
        }
        // The guest's memory may be lost while it sleeps.
        self.api.agent.run(self.api.engine.command(&["sync"])).await?;
        timeout(LAST_CLIENT_TIMEOUT, self.sleep.until_unwanted()).await?;
        self.lifecycle.sleep().await
    }

    pub async fn run(self) {
        let Some(limit) = self.sleep.idle_limit else { return };
        loop {
            self.sleep.until_awake().await;
            tokio::time::sleep(LONGEST_CHECK_INTERVAL.min(limit / 5)).await;
            if self.is_busy().await.unwrap_or(true) {
                self.sleep.note_use();
            } else if self.sleep.is_unused() {
                let _ = self.try_to_sleep().await;
                // A client that prevents the sleep should not cause an attempt at every check.
                self.sleep.note_use();
            }
        }
    }
}

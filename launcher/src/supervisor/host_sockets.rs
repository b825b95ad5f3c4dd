//! Carries into the guest each Unix socket of the host that a container mounts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::host_socket_in_guest;
use slipway_guest::protocol::Request;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::retry::{FailureLog, RETRY_PAUSE};
use super::sleep::Sleep;
use super::sync;
use crate::engine::EngineApi;
use crate::store::{Machine, socket_grants};

const MAX_SOCKETS: usize = 64;
/// The guest loses a socket when no container has mounted it at two checks in a row.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

struct Carried {
    task: JoinHandle<()>,
    was_unused: bool,
}

impl Drop for Carried {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct HostSockets {
    machine: Machine,
    api: EngineApi,
    sleep: Sleep,
    /// By the path on the host.
    carried: Mutex<BTreeMap<PathBuf, Carried>>,
}

impl HostSockets {
    pub fn new(machine: Machine, api: EngineApi, sleep: Sleep) -> Arc<Self> {
        Arc::new(Self { machine, api, sleep, carried: Mutex::default() })
    }

    /// Makes `paths` the sockets that the guest has.
    async fn set(
        self: &Arc<Self>,
        carried: &mut BTreeMap<PathBuf, Carried>,
        paths: Vec<PathBuf>,
    ) -> Result<()> {
        carried.retain(|path, _| paths.contains(path));
        self.api.agent.listen_for_host_sockets(paths.clone()).await?;
        socket_grants::write(&self.machine, &paths)?;
        for path in paths {
            carried.entry(path.clone()).or_insert_with(|| Carried {
                task: tokio::spawn(Arc::clone(self).carry(path)),
                was_unused: false,
            });
        }
        Ok(())
    }

    async fn carry(self: Arc<Self>, path: PathBuf) {
        let request = Request::AwaitSocketClient(path.clone());
        sync::serve_guests_clients(self.api.agent.clone(), request, Some(path)).await;
    }

    /// For a socket that the user's own client has named. Returns its path in the guest.
    pub async fn grant(self: &Arc<Self>, path: &Path) -> Result<PathBuf> {
        let mut carried = self.carried.lock().await;
        match carried.get_mut(path) {
            Some(known) => known.was_unused = false,
            None => {
                ensure!(
                    carried.len() < MAX_SOCKETS,
                    "containers mount {MAX_SOCKETS} sockets of the host already; remove some of them"
                );
                let paths = carried.keys().cloned().chain([path.into()]).collect();
                self.set(&mut carried, paths)
                    .await
                    .with_context(|| format!("cannot carry the socket {}", path.display()))?;
            }
        }
        Ok(host_socket_in_guest(path))
    }

    async fn revoke_unused(self: &Arc<Self>) -> Result<()> {
        let mut carried = self.carried.lock().await;
        if carried.is_empty() || self.sleep.is_asleep() {
            return Ok(());
        }
        let _lease = self.sleep.lease_for_a_poll().await;
        let containers = self.api.containers().await?;
        let mut kept = Vec::new();
        for (path, socket) in carried.iter_mut() {
            let in_guest = host_socket_in_guest(path);
            let is_unused =
                !containers.iter().any(|container| container.mount_sources.contains(&in_guest));
            if !(is_unused && socket.was_unused) {
                kept.push(path.clone());
            }
            socket.was_unused = is_unused;
        }
        if kept.len() == carried.len() { Ok(()) } else { self.set(&mut carried, kept).await }
    }

    /// Goes on with the sockets of an earlier start, and takes back those that are no longer mounted.
    pub async fn keep(self: Arc<Self>, is_allowed: impl Fn(&Path) -> bool) {
        let mut failures = FailureLog::new("carry the host's sockets");
        let mut stored = socket_grants::read(&self.machine);
        if !stored.is_empty() {
            stored.retain(|path| is_allowed(path));
            let mut carried = self.carried.lock().await;
            while failures.note(self.set(&mut carried, stored.clone()).await) {
                // An agent from an older snapshot never learns this, and `grant` must be able to say so.
                drop(carried);
                tokio::time::sleep(RETRY_PAUSE).await;
                carried = self.carried.lock().await;
                stored.extend(
                    carried
                        .keys()
                        .filter(|path| !stored.contains(path))
                        .cloned()
                        .collect::<Vec<_>>(),
                );
            }
        }
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            failures.note(self.revoke_unused().await);
        }
    }
}

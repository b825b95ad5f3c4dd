//! Forwards into the guest each Unix socket of the host that a container mounts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slipway_guest::boot::host_socket_in_guest;
use slipway_guest::protocol::Request;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::engine::EngineApi;
use crate::platform::sockets::connect_without_links;
use crate::store::{Machine, socket_grants};
use crate::supervisor::retry::{FailureLog, RETRY_PAUSE};
use crate::supervisor::sleep::Sleep;
use crate::supervisor::{blocking, sync};

const MAX_SOCKETS: usize = 64;
/// A socket is revoked when no container mounts it at two consecutive checks.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

struct Carried {
    real: PathBuf,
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

async fn dial(real: PathBuf) -> Option<UnixStream> {
    let stream = blocking::look_up(move || connect_without_links(&real)).await?.ok()?;
    stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).ok()
}

impl HostSockets {
    pub fn new(machine: Machine, api: EngineApi, sleep: Sleep) -> Arc<Self> {
        Arc::new(Self { machine, api, sleep, carried: Mutex::default() })
    }

    fn carry(&self, path: &Path, real: PathBuf) -> Carried {
        let (request, target) = (Request::AwaitSocketClient(path.into()), real.clone());
        let serve = sync::serve_guests_clients(self.api.agent.clone(), request, move || {
            dial(target.clone())
        });
        Carried { real, task: tokio::spawn(serve), was_unused: false }
    }

    /// Stores the grants, and makes the guest listen on exactly those sockets.
    async fn announce(&self, carried: &BTreeMap<PathBuf, Carried>) -> Result<()> {
        let grants = carried.iter().map(|(path, socket)| (path.clone(), socket.real.clone()));
        let (machine, grants) = (self.machine.clone(), grants.collect());
        blocking::run(move || socket_grants::write(&machine, grants)).await?;
        self.api.agent.listen_for_host_sockets(carried.keys().cloned().collect()).await
    }

    /// Grants a socket that the user's own client has named as `path`. Returns its path in the
    /// guest.
    pub async fn grant(&self, path: &Path, real: PathBuf) -> Result<PathBuf> {
        let mut carried = self.carried.lock().await;
        ensure!(
            carried.len() < MAX_SOCKETS || carried.contains_key(path),
            "containers mount {MAX_SOCKETS} sockets of the host already; remove some of them"
        );
        match carried.get_mut(path).filter(|known| known.real == real) {
            Some(known) => known.was_unused = false,
            None => drop(carried.insert(path.into(), self.carry(path, real))),
        }
        self.announce(&carried)
            .await
            .with_context(|| format!("cannot carry the socket {}", path.display()))?;
        Ok(host_socket_in_guest(path))
    }

    async fn revoke_unused(&self) -> Result<()> {
        if self.carried.lock().await.is_empty() || self.sleep.is_asleep() {
            return Ok(());
        }
        let _lease = self.sleep.lease_for_a_poll().await;
        let containers = self.api.containers().await?;
        let mut carried = self.carried.lock().await;
        let count = carried.len();
        carried.retain(|path, socket| {
            let in_guest = host_socket_in_guest(path);
            let is_unused =
                !containers.iter().any(|container| container.mount_sources.contains(&in_guest));
            let was_unused = std::mem::replace(&mut socket.was_unused, is_unused);
            !(is_unused && was_unused)
        });
        if carried.len() == count { Ok(()) } else { self.announce(&carried).await }
    }

    /// Restores the grants of an earlier start, and then keeps revoking those that are no longer
    /// mounted.
    pub async fn keep(self: Arc<Self>, is_allowed: impl Fn(&Path) -> bool) {
        let mut failures = FailureLog::new("carry the host's sockets");
        let stored = socket_grants::read(&self.machine).into_iter();
        let allowed = stored.filter(|(_, real)| is_allowed(real));
        self.carried
            .lock()
            .await
            .extend(allowed.map(|(path, real)| (path.clone(), self.carry(&path, real))));
        while self.api.agent.clock(0).await.is_err() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        // A restored guest may listen on other sockets, whose clients would wait forever. An older
        // agent has none, so errors are ignored.
        let _ = self.announce(&*self.carried.lock().await).await;
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            failures.note(self.revoke_unused().await);
        }
    }
}

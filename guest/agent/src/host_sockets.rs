//! The guest's end of each Unix socket of the host that a container mounts.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use slipway_guest::boot::{DATA_DISK, host_socket_in_guest};

use crate::relay;

/// The listeners, by the socket's path on the host.
#[derive(Default)]
pub struct HostSockets(Mutex<BTreeMap<PathBuf, Arc<UnixListener>>>);

fn list_path() -> PathBuf {
    Path::new(DATA_DISK).join("host-sockets.json")
}

impl HostSockets {
    fn listeners(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Arc<UnixListener>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs at boot. If a container's socket were missing, the engine would create a directory
    /// there.
    pub fn restore(&self) -> Result<()> {
        let Ok(stored) = fs::read(list_path()) else { return Ok(()) };
        self.listen(&serde_json::from_slice::<Vec<PathBuf>>(&stored)?)
    }

    pub fn set(&self, paths: &[PathBuf]) -> Result<()> {
        if self.listeners().keys().eq(paths) {
            return Ok(());
        }
        self.listen(paths)?;
        // If the disk is full, the sockets still work until the next boot.
        let _ = fs::write(list_path(), serde_json::to_vec(paths)?);
        Ok(())
    }

    fn listen(&self, paths: &[PathBuf]) -> Result<()> {
        let mut listeners = self.listeners();
        listeners.retain(|path, _| paths.contains(path));
        for path in paths {
            if !listeners.contains_key(path) {
                let listener = relay::listen_for_everyone(host_socket_in_guest(path))
                    .with_context(|| format!("cannot create a socket for {}", path.display()))?;
                listeners.insert(path.clone(), listener.into());
            }
        }
        Ok(())
    }

    pub fn listener(&self, path: &Path) -> Result<Arc<UnixListener>> {
        self.listeners().get(path).cloned().context("the guest has no such socket")
    }
}

//! Serves shares over streams to the guest's relay. See [`slipway_guest::file_relay`].

mod server;

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::server::{Server, answer};
use crate::{Config, Transport};

/// Among the files of a saved guest.
const STATE: &str = "shares.json";
const FORMAT: u32 = 1;
/// The guest's boot waits for the first connection.
const CONNECT_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Serialize, Deserialize)]
struct Saved<T> {
    format: u32,
    shares: T,
}

/// The relayed shares of one guest.
pub struct Servers(Vec<Arc<Server>>);

impl Servers {
    /// Opens those of `shares` that are relayed. `saved` is the directory of a saved guest.
    pub fn open(shares: &[Config], saved: Option<&Path>) -> io::Result<Self> {
        let open = |config: &Config| {
            let root = config.root.display();
            Server::open(config)
                .map_err(|error| io::Error::other(format!("cannot share {root}: {error}")))
        };
        let relayed = shares.iter().filter(|config| config.transport == Transport::Relay);
        let servers = Self(relayed.map(open).collect::<io::Result<_>>()?);
        if let Some(directory) = saved.filter(|_| !servers.is_empty()) {
            servers.restore(&fs::read(directory.join(STATE))?)?;
        }
        Ok(servers)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn restore(&self, text: &[u8]) -> io::Result<()> {
        let saved: Saved<serde::de::IgnoredAny> = serde_json::from_slice(text)?;
        if saved.format > FORMAT {
            return Err(io::Error::other(
                "its shares were saved by a newer Slipway; upgrade Slipway",
            ));
        }
        let saved: Saved<Vec<server::Saved>> = serde_json::from_slice(text)?;
        if saved.shares.len() != self.0.len() {
            return Err(io::Error::other("it was saved with different shares"));
        }
        self.0.iter().zip(saved.shares).for_each(|(server, saved)| server.restore(saved));
        Ok(())
    }

    /// Keeps each share connected for the life of the process. `connect` opens a stream to the
    /// relay's port, which stays open until its value is dropped.
    pub fn connect_with<C: AsFd>(
        &self,
        connect: impl Fn() -> Option<C> + Send + Sync + 'static,
    ) -> io::Result<()> {
        let connect = Arc::new(connect);
        for server in &self.0 {
            let (server, connect) = (Arc::clone(server), Arc::clone(&connect));
            let serve = move |connection: C| {
                let stream = UnixStream::from(connection.as_fd().try_clone_to_owned()?);
                stream.set_nonblocking(false)?;
                server.serve(stream)
            };
            thread::Builder::new().name("fs-relay".into()).spawn(move || {
                loop {
                    let _ = connect().map(&serve);
                    thread::sleep(CONNECT_INTERVAL);
                }
            })?;
        }
        Ok(())
    }

    /// Call while the guest is paused. The shares then serve nothing until [`Servers::resume`].
    pub fn save(&self, directory: &Path) -> io::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let shares: Vec<_> = self.0.iter().map(|server| server.save()).collect();
        fs::write(directory.join(STATE), serde_json::to_vec(&Saved { format: FORMAT, shares })?)
    }

    pub fn resume(&self) {
        self.0.iter().for_each(|server| server.resume());
    }
}

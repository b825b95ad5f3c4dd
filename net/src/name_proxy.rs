//! Passes the guest's clients to the names proxy, which must not take them for clients on the host.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::Config;
use crate::egress::connect_with_message;

/// A TCP connection as it leaves the guest, after any masquerading there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestConnection {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub(crate) struct NameProxy {
    steady_port: Option<u16>,
    sockets: BTreeMap<u16, PathBuf>,
}

impl NameProxy {
    pub fn new(config: &Config) -> Self {
        Self { steady_port: config.name_proxy_port, sockets: config.name_proxy_sockets.clone() }
    }

    /// Connects to the names proxy, or returns `None` if it does not listen at `on_host`. The guest
    /// has several addresses for the host's loopback, so the one that it dialled does not matter.
    pub fn connect(
        &self,
        on_host: SocketAddr,
        connection: GuestConnection,
    ) -> Option<io::Result<Socket>> {
        let path = self.sockets.get(&on_host.port()).filter(|_| on_host.ip().is_loopback())?;
        let may_be_vacated = self.steady_port != Some(on_host.port());
        match connect_with_message(path, &connection) {
            // The proxy removes the socket of a port that it gives up. A refusal would prove
            // nothing, because macOS also refuses when the backlog is full.
            Err(error) if may_be_vacated && error.kind() == ErrorKind::NotFound => None,
            outcome => Some(outcome),
        }
    }
}

//! What the stack tells the egress proxy, which reads the names in TLS and HTTP and keeps the log.
//!
//! Each connection to the proxy begins with one message: a little-endian `u32` length, and JSON.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::Destination;

/// Each is reported once, and further ones not at all.
pub const MAX_EVENTS: usize = 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ProxyMessage {
    /// The guest's bytes follow.
    Connect(Connection),
    Event(Event),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    /// As the host dials it.
    pub address: SocketAddr,
    /// The only sites that may be asked for there, unless the address itself is allowed.
    pub names: Option<Vec<String>>,
    /// It is the user's own HTTP proxy, so each request names where it goes.
    pub is_proxy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Event {
    pub destination: Destination,
    pub verdict: Verdict,
}

/// All but the first are refusals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Used,
    NotListed,
    /// It was asked for on a connection that only another name allows.
    OtherSite,
    Private,
    LinkLocal,
    Host,
}

pub(crate) fn connect(proxy: &Path, message: &impl Serialize) -> io::Result<Socket> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    crate::enlarge_buffers(&socket);
    socket.connect(&SockAddr::unix(proxy)?)?;
    let body = serde_json::to_vec(message)?;
    // It is far shorter than the socket's buffer.
    socket.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())?;
    Ok(socket)
}

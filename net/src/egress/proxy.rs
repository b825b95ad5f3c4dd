//! What the stack tells the egress proxy, which reads the names in TLS and HTTP and keeps the log.
//!
//! Each connection to the proxy begins with one message: a little-endian `u32` length, and JSON.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::Destination;

/// Each distinct event is reported once. Events beyond this limit are not reported.
pub const MAX_EVENTS: usize = 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ProxyMessage {
    /// The guest's bytes follow.
    Connect(Connection),
    Event(Event),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    /// The destination, as the host must dial it.
    pub address: SocketAddr,
    /// The only names that may be requested at that address. `None` if the address itself is
    /// allowed.
    pub names: Option<Vec<String>>,
    /// The destination is the user's HTTP proxy, so each request names its target.
    pub is_proxy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Event {
    pub destination: Destination,
    pub verdict: Verdict,
}

/// Every verdict but `Used` is a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Used,
    NotListed,
    /// The site was requested on a connection that was allowed only for another name.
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
    // The write cannot block, because the message is far shorter than the socket's buffer.
    socket.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())?;
    Ok(socket)
}

//! Listening sockets on the host.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use super::host;
use crate::model::ports::Protocol;

pub const TAKEN: &str =
    "another program on the host has this port; stop it, or choose another port";

/// Takes an address on the host, or gives the cause and a hint.
pub fn bind(address: SocketAddr, protocol: Protocol) -> Result<Socket, String> {
    let attempt = || -> io::Result<Socket> {
        let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_reuse_address(protocol == Protocol::Tcp)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        if protocol == Protocol::Tcp {
            socket.listen(4096)?;
        }
        Ok(socket)
    };
    attempt().map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => TAKEN.into(),
        ErrorKind::AddrNotAvailable => {
            "the host has no such address; choose one that it has".into()
        }
        ErrorKind::PermissionDenied => format!(
            "only root may bind this port; choose a higher one, or {}",
            host::privileged_port_hint(address.port())
        ),
        _ => error.to_string(),
    })
}
